"""The restart policy and the supervisor, on scripted backends and a fake clock."""

import signal
from dataclasses import dataclass

import pytest

from evenstream.errors import StartupError
from evenstream_cli.backend_process import REPORTED_EXIT_CODE
from evenstream_cli.serve.supervisor import MAX_QUICK_FAILURES, AlreadyReported, RestartPolicy, Supervisor


@dataclass
class Life:
    serves_s: float | None
    """None if it never becomes healthy."""
    frozen: bool = False
    exit_code: int = 1


NEVER_HEALTHY = Life(None)
CRASH_LOOP = [NEVER_HEALTHY] * MAX_QUICK_FAILURES
BACKOFF = [0.25, 0.5, 1, 2, 4, 4]


class World:
    """Plays the clock and each backend in turn."""

    def __init__(self, *lives):
        self.lives = list(lives)
        self.now = 0.0
        self.delays = []
        self.signals = []
        self.supervisor = Supervisor("tiny", self.spawn, RestartPolicy(lambda: self.now), self.sleep)

    async def run(self):
        await self.supervisor.start()
        await self.supervisor.keep_alive()
        assert self.lives == [], "it gave up early"

    async def sleep(self, delay_s):
        self.delays.append(delay_s)
        self.now += delay_s

    def spawn(self):
        self.life = self.lives.pop(0)
        return self

    async def becomes_healthy(self):
        self.now += 60  # A long load is not a long life.
        return self.life.serves_s is not None

    async def freezes(self):
        self.now += self.life.serves_s
        return self.life.frozen

    async def end(self, signal_number, grace_s):
        self.signals.append(signal_number)
        return self.life.exit_code


async def test_a_crash_loop_backs_off_and_then_ends_with_a_message(caplog):
    world = World(Life(100), *CRASH_LOOP)
    await world.run()
    assert world.delays == [0, *BACKOFF]
    assert "The backend of tiny exited with code 1. That is a crash loop" in caplog.messages[-1]


async def test_dying_as_soon_as_it_is_healthy_is_a_crash_loop_too():
    world = World(*[Life(0.1)] * MAX_QUICK_FAILURES)
    await world.run()
    assert world.delays == BACKOFF


async def test_twenty_kills_of_a_backend_that_served_each_time_all_restart_at_once():
    world = World(*[Life(1, exit_code=-signal.SIGKILL)] * 20, *CRASH_LOOP)
    await world.run()
    assert world.delays[:20] == [0] * 20


async def test_one_good_life_resets_the_backoff():
    world = World(Life(5), *CRASH_LOOP[1:], Life(5), *CRASH_LOOP)
    await world.run()
    assert world.delays == [0, *BACKOFF, 0, *BACKOFF]


async def test_a_frozen_backend_is_killed_and_replaced(caplog):
    world = World(Life(5, frozen=True), *CRASH_LOOP)
    await world.run()
    assert world.signals[0] == signal.SIGKILL
    assert caplog.messages[0] == "The backend of tiny stopped answering health checks. Restarting it in 0 s."


@pytest.mark.parametrize(
    ("exit_code", "error", "message"),
    [
        (REPORTED_EXIT_CODE, AlreadyReported, None),
        (-signal.SIGKILL, StartupError, "signal 9 .* before it was ready. Is memory short"),
        (1, StartupError, "exited with code 1 before it was ready"),
    ],
)
async def test_a_failed_first_start_gets_no_second_try(exit_code, error, message):
    world = World(Life(None, exit_code=exit_code), Life(5))
    with pytest.raises(error, match=message):
        await world.run()
    assert len(world.lives) == 1
