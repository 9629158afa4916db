import pytest

from evenstream.errors import Overloaded
from evenstream_backend.engine.engine import EngineConfig
from evenstream_backend.engine.sequence import Caller, FinishReason
from evenstream_backend.request import Priority
from tests.support.fake_engine import Rig, continuation, prose


@pytest.mark.parametrize("phase", ["queued", "reading", "writing"])
def test_a_cancel_stops_the_work_and_the_next_request_is_right(phase):
    rig = Rig(num_slots=1)
    leaver = rig.submit(prose(1000 if phase == "reading" else 10, 0), max_tokens=500)
    for _ in range(0 if phase == "queued" else 2):
        rig.engine.step()
    assert bool(leaver.tokens) == (phase == "writing")
    rig.cancel(leaver)
    assert rig.run() == 0
    assert leaver.outcomes == [FinishReason.CANCELLED]
    assert rig.ask(prose(10, 1)).tokens == continuation(prose(10, 1), 8)


def cancel_during_next_pass(rig, recorder):
    def cancel():
        recorder.job.cancelled = True
        rig.engine.aborter.check()

    rig.model.during_pass = cancel
    num_before = len(rig.model.passes)
    rig.engine.step()
    rig.model.during_pass = lambda: None
    rig.cancel(recorder)
    return len(rig.model.passes) - num_before


def test_a_pass_for_cancelled_work_is_aborted_and_a_retry_resumes_from_what_was_read():
    rig = Rig()
    leaver = rig.submit(prose(1000, 0))
    rig.engine.step()
    num_read = rig.totals.prompt_tokens
    assert cancel_during_next_pass(rig, leaver) == 0
    retry = rig.ask(prose(1000, 0))
    assert retry.job.num_cached == num_read > 0
    assert retry.tokens == continuation(prose(1000, 0), 8)


def test_a_pass_that_also_serves_a_live_request_is_not_aborted():
    rig = Rig()
    leaver, stayer = rig.submit(prose(5, 0)), rig.submit(prose(5, 1))
    rig.run(lambda: stayer.tokens)
    assert cancel_during_next_pass(rig, leaver) == 1


def test_a_queued_request_times_out_while_the_running_one_goes_on():
    rig = Rig(EngineConfig(queue_timeout_s=5), num_slots=1)
    running, queued = rig.submit(prose(5, 0)), rig.submit(prose(5, 1))
    rig.engine.step()
    rig.clock.now += 6
    rig.run()
    [error] = queued.outcomes
    assert (type(error), error.code) == (Overloaded, "queue_timeout")
    assert running.outcomes == [FinishReason.LENGTH]


@pytest.mark.parametrize(
    ("floods", "other"),
    [
        ([Caller("a")], Caller("b")),
        ([Caller("a", "x")], Caller("a", "y")),
        ([Caller("a", f"invented {number}") for number in range(200)], Caller("b")),
    ],
    ids=["by key", "by user", "by key despite invented users"],
)
def test_one_callers_flood_does_not_starve_another(floods, other):
    rig = Rig(num_slots=2)
    flood = [rig.submit(prose(5, seed), caller=floods[seed % len(floods)]) for seed in range(200)]
    rig.run(lambda: flood[10].outcomes)
    num_done = sum(bool(each.outcomes) for each in flood)
    rig.ask(prose(5, 999), caller=other)
    assert sum(bool(each.outcomes) for each in flood) - num_done <= 4


def test_callers_share_by_tokens_not_by_requests():
    rig = Rig(num_slots=1)
    long = [rig.submit(prose(5, seed), max_tokens=95, caller=Caller("a")) for seed in range(10)]
    short = [rig.submit(prose(5, seed), max_tokens=5, caller=Caller("b")) for seed in range(10, 110)]
    rig.run(lambda: long[3].outcomes)
    assert 25 <= sum(bool(each.outcomes) for each in short) <= 45


@pytest.mark.parametrize("cache_ram_bytes", [0, 10**6])
def test_a_higher_priority_parks_a_lower_one_which_loses_nothing(cache_ram_bytes):
    rig = Rig(EngineConfig(cache_ram_bytes=cache_ram_bytes), num_slots=1)
    low = rig.submit(prose(200, 0), max_tokens=50, priority=Priority.LOW)
    rig.run(lambda: len(low.tokens) == 10)
    assert rig.ask(prose(5, 1)).tokens == continuation(prose(5, 1), 8)
    assert len(low.tokens) == 10
    rig.run()
    assert low.tokens == continuation(prose(200, 0), 50)
    assert rig.totals.parks == 1
    assert rig.totals.prompt_tokens == (205 if cache_ram_bytes else 405)


def test_a_slow_reader_is_paused_gives_up_its_slot_and_goes_on_later():
    rig = Rig(num_slots=1)
    slow = rig.submit(prose(5, 0), max_tokens=20)
    rig.run(lambda: len(slow.tokens) == 3)
    slow.is_behind = True
    assert rig.run() == 0
    assert rig.ask(prose(5, 1)).outcomes == [FinishReason.LENGTH]
    assert len(slow.tokens) == 3
    slow.is_behind = False
    rig.run()
    assert slow.tokens == continuation(prose(5, 0), 20)
