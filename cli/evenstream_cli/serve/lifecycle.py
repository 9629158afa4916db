"""Starts the gateway and then each backend. SIGTERM drains them all; SIGINT stops them at once."""

import asyncio
import contextlib
import functools
import gc
import signal
import socket
import sys
from pathlib import Path

import uvloop

from evenstream import AsyncClient
from evenstream._shared.access import ApiKeys
from evenstream.channel import open_async_channel
from evenstream.errors import StartupError, Unavailable
from evenstream_cli.serve.banner import banner
from evenstream_cli.serve.child import Child
from evenstream_cli.serve.credentials import with_credentials
from evenstream_cli.serve.on_demand import OnDemandLoader
from evenstream_cli.serve.plan import Plan, name_models
from evenstream_cli.serve.supervisor import AlreadyReported, RestartPolicy, Supervisor
from evenstream_cli.serve.tasks import run_together
from evenstream_gateway import server as gateway

EXIT_GRACE_S = 3.0
"""What a backend gets to exit in, once it has no more reason to stay."""


def run(plan: Plan) -> None:
    try:
        with gateway.listen(plan.gateway) as listener, with_credentials(plan) as wired:
            uvloop.run(_Server(wired, listener).run())
    except AlreadyReported:
        sys.exit(1)


class _Server:
    def __init__(self, plan: Plan, listener: socket.socket) -> None:
        self._plan = plan
        self._listener = listener
        self._port: int = listener.getsockname()[1]
        self._api_key = ApiKeys.from_settings(plan.gateway).first
        self._models = name_models(plan.backends)
        self._drain_grace_s = plan.gateway.drain_s + EXIT_GRACE_S
        self._supervisors: dict[str, Supervisor] = {}
        self._sleepers: dict[str, OnDemandLoader] = {}
        self._clients: dict[str, AsyncClient] = {}
        """All three are by the backend's address."""
        self._turn_to_load = asyncio.Lock()
        self._listening = asyncio.Event()
        self._drain = asyncio.Event()
        self._quit = asyncio.Event()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._drain.set)
        loop.add_signal_handler(signal.SIGINT, self._quit.set)
        async with contextlib.AsyncExitStack() as stack:
            for index in range(len(self._models)):
                await self._prepare_backend(index, stack)
            stack.push_async_callback(self._stop_backends, signal.SIGINT, EXIT_GRACE_S)
            await run_together(self._serve_until_drained(), self._quit.wait(), until=asyncio.FIRST_COMPLETED)

    async def _prepare_backend(self, index: int, stack: contextlib.AsyncExitStack) -> None:
        settings, loading = self._plan.backends[index], self._plan.loading[index]
        target, tls = self._plan.gateway.backend[index], self._plan.gateway.client_tls
        channel = await stack.enter_async_context(open_async_channel(target, tls))
        name = settings.model_name or Path(settings.model).name
        spawn = functools.partial(Child, settings, f"backend {name}", channel)
        self._supervisors[target] = supervisor = Supervisor(
            name, spawn, RestartPolicy(), turn_to_load=self._turn_to_load
        )
        self._clients[target] = client = AsyncClient(target, api_key=self._api_key, tls=tls)
        await stack.enter_async_context(client)
        if loading.is_on_demand:
            self._sleepers[target] = OnDemandLoader(
                self._models[index], loading, supervisor, client.status, self._drain_grace_s
            )

    async def _serve_until_drained(self) -> None:
        serving = gateway.serve(
            self._plan.gateway,
            on_started=self._listening.set,
            stop=self._drain,
            listener=self._listener,
            on_demand=self._sleepers,
        )
        await run_together(serving, self._run_backends_until_drained(), until=asyncio.FIRST_EXCEPTION)

    async def _run_backends_until_drained(self) -> None:
        await run_together(self._run_backends(), self._drain.wait(), until=asyncio.FIRST_COMPLETED)
        await self._stop_backends(signal.SIGTERM, self._drain_grace_s)

    async def _run_backends(self) -> None:
        await self._listening.wait()
        gc.freeze()  # What start-up made lives for ever; scanning it again would only stall streams.
        watches = []
        with contextlib.ExitStack() as stack:
            for model, (target, supervisor) in zip(self._models, self._supervisors.items(), strict=True):
                sleeper = self._sleepers.get(target)
                if not (sleeper and sleeper.is_asleep):
                    await supervisor.start()
                    with contextlib.suppress(Unavailable):  # Only the banner's example depends on this.
                        model.task = (await self._clients[target].status()).model.task
                watches.append(asyncio.create_task(sleeper.run() if sleeper else supervisor.keep_alive()))
                stack.callback(watches[-1].cancel)
            print(banner(self._plan, self._port, self._models), flush=True)
            await asyncio.gather(*watches)
        raise StartupError("Every backend is in a crash loop, so the server stops. The lines above give the cause.")

    async def _stop_backends(self, signal_number: int, grace_s: float) -> None:
        await asyncio.gather(*(supervisor.stop(signal_number, grace_s) for supervisor in self._supervisors.values()))
