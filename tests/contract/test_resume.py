import pytest

from evenstream.errors import DRAINING, QUARANTINED, BadRequest, Internal, Overloaded, Unavailable
from evenstream.resume import Resumption
from evenstream.v1 import inference_pb2 as pb
from tests.support.fake_engine import FakeClock

ACCEPTED = pb.GenerateResponse(accepted={"seed": 7, "model_fingerprint": "abc"})
LOST = Unavailable("lost")


def delta(index, *token_ids):
    return pb.GenerateResponse(delta={"index": index, "token_ids": token_ids})


def started(clock=None, n=1):
    resumption = Resumption(pb.GenerateRequest(prompt="Hi", n=n), wait_s=10, clock=clock or FakeClock())
    assert resumption.record(ACCEPTED)
    return resumption


def test_the_next_request_carries_all_that_was_received_and_a_second_accepted_is_hidden():
    resumption = started(n=2)
    for event in (delta(1, 5), delta(0, 6), delta(1, 8, 9), pb.GenerateResponse(finished={"index": 0})):
        assert resumption.record(event)
    choices = [{"token_ids": [6], "finished": True}, {"token_ids": [5, 8, 9]}]
    assert resumption.next_request().resume == pb.Resume(seed=7, model_fingerprint="abc", choices=choices)
    assert not resumption.record(ACCEPTED)
    assert not resumption.complete


def test_a_request_that_keeps_killing_its_backend_fails_after_two_resumes():
    resumption = started()
    for _ in range(2):
        resumption.interrupted(LOST, reached_backend=True)
        resumption.record(ACCEPTED)
    with pytest.raises(Unavailable, match="3 times"):
        resumption.interrupted(LOST, reached_backend=True)


def test_a_stream_that_makes_progress_survives_any_number_of_losses_and_handovers():
    resumption = started()
    for token in range(20):
        resumption.interrupted(LOST, reached_backend=True)
        for error in [Unavailable("stopping", code=DRAINING), Overloaded("full")] * 3:
            resumption.interrupted(error, reached_backend=True)
        resumption.record(delta(0, token))
    assert resumption.next_request().resume.choices[0].token_ids == list(range(20))


def test_waiting_for_a_backend_is_bounded_from_the_loss():
    clock = FakeClock()
    resumption = started(clock)
    clock.now += 1000
    for _ in range(10):
        resumption.interrupted(LOST, reached_backend=False)
        clock.now += 1
    with pytest.raises(Unavailable, match="lost"):
        resumption.interrupted(LOST, reached_backend=False)


@pytest.mark.parametrize("error", [BadRequest("bad"), Internal("bug"), Overloaded("full")], ids=repr)
def test_the_backends_own_answer_is_final(error):
    with pytest.raises(type(error)):
        Resumption(pb.GenerateRequest(), wait_s=10).interrupted(error, reached_backend=True)


def test_a_resume_carries_the_time_that_the_template_was_told():
    resumption = Resumption(pb.GenerateRequest(), wait_s=10)
    resumption.record(pb.GenerateResponse(accepted={"prompt_time": "2026-01-01T23:59:59+01:00"}))
    assert resumption.next_request().resume.prompt_time == "2026-01-01T23:59:59+01:00"


def test_the_second_loss_makes_a_suspect_whose_wait_for_its_turn_is_no_loss_and_no_outage():
    clock, suspects = FakeClock(), []
    resumption = started(clock)
    for token in range(2):
        resumption.record(delta(0, token))
        resumption.interrupted(LOST, reached_backend=True)
        suspects.append(resumption.next_request().suspect)
    for error in [Unavailable("wait", code=QUARANTINED), LOST] * 10:
        clock.now += 9
        resumption.interrupted(error, reached_backend=False)
    assert suspects == [False, True]
