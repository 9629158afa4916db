"""Loads a model when a request wants it, and unloads it when nobody has for a while."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from evenstream.errors import DRAINING, EvenstreamError, StartupError, Unavailable
from evenstream.v1 import inference_pb2 as pb
from evenstream_cli.serve.settings import LoadingSettings
from evenstream_cli.serve.supervisor import AlreadyReported, Supervisor
from evenstream_cli.serve.tasks import run_together
from evenstream_gateway.backends.replica import LOAD_FAILED

logger = logging.getLogger("evenstream_cli.serve.sleeper")

CHECKS_PER_IDLE_TIME = 8


class OnDemandLoader:
    """The gateway's `OnDemand` for one supervised backend."""

    def __init__(
        self,
        model: pb.ModelInfo,
        settings: LoadingSettings,
        supervisor: Supervisor,
        status: Callable[[], Awaitable[pb.GetStatusResponse]],
        exit_grace_s: float,
        sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
    ) -> None:
        self.model = model
        self.is_asleep = settings.lazy
        self._idle_s = settings.idle_unload_s
        self._supervisor = supervisor
        self._status = status
        self._exit_grace_s = exit_grace_s
        self._sleep = sleep
        self._num_holds = 0
        self._num_uses = 0
        self._wanted = asyncio.Event()
        self._next_load: asyncio.Future[Unavailable | None] = asyncio.Future()

    @property
    def is_loading(self) -> bool:
        return self.is_asleep and self._wanted.is_set()

    @asynccontextmanager
    async def awake(self) -> AsyncIterator[None]:
        self._num_holds += 1
        try:
            if self.is_asleep:
                self._wanted.set()
                if failure := await asyncio.shield(self._next_load):  # Shielded, since others wait for it too.
                    raise failure
            yield
        finally:
            self._num_holds -= 1
            self._num_uses += 1

    async def run(self) -> None:
        """For ever. Unless the model is lazy, its supervisor has started it."""
        try:
            while True:
                while self.is_asleep:
                    await self._wanted.wait()
                    await self._load()
                await run_together(self._supervisor.keep_alive(), self._until_idle(), until=asyncio.FIRST_COMPLETED)
                self.is_asleep = True  # Also after a crash loop: the next request then tries afresh.
                # A drain, which finishes or hands over a gRPC call that came in this very moment.
                await self._supervisor.stop(signal.SIGTERM, self._exit_grace_s)
        finally:
            self._next_load.set_result(Unavailable("The server is stopping.", code=DRAINING))

    async def _load(self) -> None:
        logger.info("Loading %s for a request.", self.model.name)
        try:
            await self._supervisor.start()
            self.is_asleep, failure = False, None
        except (StartupError, AlreadyReported) as error:
            logger.error("%s did not load. The next request will try again. %s", self.model.name, error)
            message = f"The model {self.model.name!r} failed to load. The server's log has the cause."
            failure = Unavailable(message, code=LOAD_FAILED)
        self._wanted.clear()
        self._next_load.set_result(failure)
        self._next_load = asyncio.Future()

    async def _until_idle(self) -> None:
        if self._idle_s is None:
            return await asyncio.Future()
        num_quiet_checks, before = 0, await self._work_done()
        while num_quiet_checks < CHECKS_PER_IDLE_TIME:
            await self._sleep(self._idle_s / CHECKS_PER_IDLE_TIME)
            now = await self._work_done()
            num_quiet_checks = num_quiet_checks + 1 if now is not None and now == before else 0
            before = now
        self.is_asleep = True  # At once, with no turn of the loop in which a request could find it awake.
        logger.info("Unloading %s, which was idle for %g s.", self.model.name, self._idle_s)
        return None

    async def _work_done(self) -> tuple[int, pb.Totals] | None:
        """None while there is work in hand. The backend is asked, since gRPC callers bypass the gateway."""
        try:
            status = await self._status()
        except EvenstreamError:
            return None
        return None if status.num_calls or self._num_holds else (self._num_uses, status.totals)
