"""Keeps one model's backend alive."""

import asyncio
import logging
import signal
import time
from collections.abc import Awaitable, Callable
from typing import Protocol

from evenstream.errors import StartupError
from evenstream_cli.backend_process import REPORTED_EXIT_CODE

STABLE_AFTER_S = 0.5
MAX_QUICK_FAILURES = 7
FIRST_DELAY_S = 0.25
MAX_DELAY_S = 4.0
logger = logging.getLogger(__name__)


class RestartPolicy:
    """A crash loop is a run of lives that each ended before, or just after, the backend became healthy.

    A backend that served at all was not doomed by its settings, so its death starts the count afresh.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._healthy_since: float | None = None
        self._quick_failures = 0

    def became_healthy(self) -> None:
        self._healthy_since = self._clock()

    def died(self) -> float | None:
        """Seconds to wait before the next start, or None to give up."""
        was_stable = self._healthy_since is not None and self._clock() - self._healthy_since >= STABLE_AFTER_S
        self._healthy_since = None
        self._quick_failures = 0 if was_stable else self._quick_failures + 1
        if self._quick_failures >= MAX_QUICK_FAILURES:
            return None
        return 0.0 if was_stable else min(FIRST_DELAY_S * 2.0 ** (self._quick_failures - 1), MAX_DELAY_S)


class Backend(Protocol):
    """What the supervisor needs of `Child`."""

    async def becomes_healthy(self) -> bool: ...
    async def freezes(self) -> bool: ...
    async def end(self, signal_number: int, grace_s: float) -> int: ...


class AlreadyReported(Exception):
    """A backend could not start and has printed the reason itself."""


class Supervisor:
    def __init__(
        self,
        name: str,
        spawn: Callable[[], Backend],
        policy: RestartPolicy,
        sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
        turn_to_load: asyncio.Lock | None = None,
    ) -> None:
        self._name = name
        self._spawn = spawn
        self._policy = policy
        self._sleep = sleep
        self._turn_to_load = turn_to_load or asyncio.Lock()
        """For backends that do not take turns by themselves, as `Child` does."""
        self._backend: Backend | None = None

    async def start(self) -> None:
        """A failure at the first start is almost always one of settings or files, so it gets no second try."""
        if await self._launch():
            return
        code = await self._reap()
        if code == REPORTED_EXIT_CODE:
            raise AlreadyReported
        hint = "Is memory short?" if code == -signal.SIGKILL else "--log-level debug shows llama.cpp's log."
        raise StartupError(f"The backend of {self._name} {_describe(code)} before it was ready. {hint}")

    async def keep_alive(self) -> None:
        """Call after `start`. Returns only when it gives up."""
        healthy = True
        while True:
            assert self._backend is not None
            frozen = healthy and await self._backend.freezes()
            code = await self._reap()
            fate = "stopped answering health checks" if frozen else _describe(code)
            delay_s = self._policy.died()
            if delay_s is None:
                message = "The backend of %s %s. That is a crash loop, %d quick failures in a row: giving up on it."
                logger.error(message, self._name, fate, MAX_QUICK_FAILURES)
                return
            logger.warning("The backend of %s %s. Restarting it in %g s.", self._name, fate, delay_s)
            await self._sleep(delay_s)
            if healthy := await self._launch():
                logger.info("The backend of %s is back.", self._name)

    async def stop(self, signal_number: int, grace_s: float) -> None:
        """Cancel `start` and `keep_alive` first."""
        if self._backend is not None:
            await self._backend.end(signal_number, grace_s)

    async def _launch(self) -> bool:
        async with self._turn_to_load:
            self._backend = self._spawn()
            if healthy := await self._backend.becomes_healthy():
                self._policy.became_healthy()
        return healthy

    async def _reap(self) -> int:
        assert self._backend is not None
        return await self._backend.end(signal.SIGKILL, 0)


def _describe(exit_code: int) -> str:
    if exit_code < 0:
        return f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exited with code {exit_code}"
