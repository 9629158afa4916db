"""One life of one backend: a child process, and the health checks that watch it."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from evenstream_backend.settings import BackendSettings
from evenstream_cli import backend_process

START_POLL_S = 0.05
CHECK_EVERY_S = 2.0
CHECK_TIMEOUT_S = 4.0
MISSES_WHEN_FROZEN = 2  # One miss may be our own pause, as after Ctrl-Z.
_MAX_COMPLAINT_BYTES = 8192


class Child:
    """Children that share `turn_to_load` load one at a time, each into the memory that the others have left.

    A child downloads before it takes its turn, so no restart waits behind a download.
    """

    def __init__(
        self,
        settings: BackendSettings,
        process_name: str,
        channel: grpc.aio.Channel,
        turn_to_load: asyncio.Lock | None = None,
        key_lines: Sequence[str] = (),
    ) -> None:
        self.complaint = ""
        """Why it could not start, once it has ended."""
        self._turn_to_load = turn_to_load or asyncio.Lock()
        self._health: Any = health_pb2_grpc.HealthStub(channel)
        self._was_healthy = False
        # Popen, because uvloop starts a process by forking, which gRPC's threads make unsafe.
        # The child leads its own process group, so that a terminal's Ctrl-C reaches it only through us.
        command = [sys.executable, "-P", "-m", backend_process.__name__, process_name]
        self._lifeline, other_end = socket.socketpair()
        with other_end:
            self._process = subprocess.Popen(command, stdin=other_end.fileno(), process_group=0)
        with contextlib.suppress(ConnectionError):
            self._lifeline.sendall(f"{settings.model_dump_json()}\n{json.dumps(key_lines)}\n".encode())
        self._lifeline.setblocking(False)
        waiter = ThreadPoolExecutor(1, "child")
        self._exit = asyncio.wrap_future(waiter.submit(self._wait))
        waiter.shutdown(wait=False)

    async def becomes_healthy(self) -> bool:
        """False if it exits first. There is no time limit, since a download may take hours."""
        serving: asyncio.Future[Any] = asyncio.create_task(self._until_serving())
        try:
            await asyncio.wait([serving, self._exit], return_when=asyncio.FIRST_COMPLETED)
        finally:
            serving.cancel()
            await asyncio.wait([serving])
        return self._was_healthy

    async def freezes(self) -> bool:
        """Waits until it stops answering (True) or exits (False). NOT_SERVING is an answer: it may be draining."""
        misses = 0
        while misses < MISSES_WHEN_FROZEN:
            if await self._exits_within(CHECK_EVERY_S):
                return False
            misses = misses + 1 if await self._check() is None else 0
        return True

    async def end(self, signal_number: int, grace_s: float) -> int:
        """Sends a signal, kills what outlasts the grace, and returns the exit code."""
        # Until the backend has its own handlers, Python would answer SIGINT with a traceback.
        self._process.send_signal(signal_number if self._was_healthy else signal.SIGKILL)
        if not await self._exits_within(grace_s):
            self._process.kill()
        code = await asyncio.shield(self._exit)
        with contextlib.suppress(OSError), self._lifeline:
            self.complaint = self._lifeline.recv(_MAX_COMPLAINT_BYTES).decode(errors="replace").strip()
        return code

    def _wait(self) -> int:
        """Then ends whatever it left in its group, such as the kernels' compiler."""
        code = self._process.wait()
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of only the dead.
            os.killpg(self._process.pid, signal.SIGKILL)
        return code

    async def _exits_within(self, timeout_s: float) -> bool:
        await asyncio.wait([self._exit], timeout=timeout_s)
        return self._exit.done()

    async def _until_serving(self) -> None:
        with contextlib.suppress(ConnectionError):
            await asyncio.get_running_loop().sock_recv(self._lifeline, 1)
        async with self._turn_to_load:
            with contextlib.suppress(ConnectionError):
                self._lifeline.send(b"\n")
            # Waiting on the connection, which the gateway shares, tells us no later than any HTTP caller.
            while await self._check(wait_for_ready=True) != health_pb2.HealthCheckResponse.SERVING:
                await asyncio.sleep(START_POLL_S)
        self._was_healthy = True

    async def _check(self, *, wait_for_ready: bool = False) -> int | None:
        request = health_pb2.HealthCheckRequest()
        try:
            reply = await self._health.Check(request, timeout=CHECK_TIMEOUT_S, wait_for_ready=wait_for_ready)
            return int(reply.status)
        except grpc.RpcError:
            return None
