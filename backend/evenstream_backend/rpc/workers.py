"""Threads for templates, tokenizing and grammars, which belong neither on the event loop nor in the engine."""

import asyncio
import contextvars
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

from google.protobuf.message import Message

from evenstream.v1 import inference_pb2 as pb
from evenstream_backend.cancellation import caller_left
from evenstream_backend.engine.sequence import Caller

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_LARGE_BYTES = 64 * 1024
_YIELDING_BYTES_PER_S = 10_000
"""A request lets its caller's smaller ones go first for a second for each this many bytes."""


@dataclass(eq=False)
class _Task:
    caller: Caller
    due_at: float
    work: Callable[[], Any]
    result: asyncio.Future[Any] = field(default_factory=asyncio.Future)


class _Lane:
    """One key may fill half of the threads. Keys take turns, and within a key its users. It lives on the event loop."""

    def __init__(self, name: str, num_threads: int, on_thread_start: Callable[[], None] | None = None) -> None:
        self.threads = ThreadPoolExecutor(num_threads, name, on_thread_start)
        self._num_threads = num_threads
        self._waiting: list[_Task] = []
        self._running: Counter[str] = Counter()
        self._served_at: dict[str | Caller, float] = {}

    async def run(self, task: _Task) -> Any:
        self._waiting.append(task)
        self._dispatch()
        try:
            return await task.result
        finally:
            if task in self._waiting:
                self._waiting.remove(task)

    def _dispatch(self) -> None:
        while self._running.total() < self._num_threads:
            ready = [task for task in self._waiting if self._running[task.caller.tenant] < self._num_threads // 2]
            if not ready:
                return
            task = min(ready, key=self._turn)
            self._waiting.remove(task)
            self._running[task.caller.tenant] += 1
            self._note_served(task.caller)
            work = asyncio.get_running_loop().run_in_executor(self.threads, task.work)
            work.add_done_callback(partial(self._finish, task))

    def _turn(self, task: _Task) -> tuple[float, ...]:
        return self._served_at.get(task.caller.tenant, 0), self._served_at.get(task.caller, 0), task.due_at

    def _note_served(self, caller: Caller) -> None:
        """Only those who have more waiting are remembered."""
        self._served_at[caller.tenant] = self._served_at[caller] = time.monotonic()
        waiting: set[str | Caller] = {who for task in self._waiting for who in (task.caller.tenant, task.caller)}
        self._served_at = {who: at for who, at in self._served_at.items() if who in waiting}

    def _finish(self, task: _Task, work: asyncio.Future[Any]) -> None:
        self._running -= Counter([task.caller.tenant])
        if work.cancelled():
            return
        error = work.exception()
        if not task.result.cancelled():
            task.result.set_exception(error) if error else task.result.set_result(work.result())
        self._dispatch()


class Workers:
    """Large requests, and those with a grammar or an image, have lanes of their own and hold up no plain one."""

    def __init__(self) -> None:
        self._ordinary = _Lane("prepare", 4)
        self._costly = _Lane("prepare-costly", 4)
        self._large = _Lane("prepare-large", 2, _yield_to_the_engine)

    async def run(
        self, request: Message, work: Callable[[*Arguments], T], *arguments: *Arguments, tenant: str = ""
    ) -> T:
        """If the caller is cancelled, work that has not begun is dropped, and `check_cancelled` stops the rest."""
        num_bytes, left, context = request.ByteSize(), threading.Event(), contextvars.Context()
        context.run(caller_left.set, left)
        caller = Caller(tenant, getattr(request, "user", ""))
        due_at = time.monotonic() + num_bytes / _YIELDING_BYTES_PER_S
        try:
            result: T = await self._lane(request, num_bytes).run(
                _Task(caller, due_at, lambda: context.run(work, *arguments))
            )
        finally:
            left.set()
        return result

    def close(self) -> None:
        for lane in (self._ordinary, self._costly, self._large):
            lane.threads.shutdown(wait=False, cancel_futures=True)

    def _lane(self, request: Message, num_bytes: int) -> _Lane:
        if num_bytes > _LARGE_BYTES:
            return self._large
        return self._costly if isinstance(request, pb.GenerateRequest) and _is_costly(request) else self._ordinary


def _yield_to_the_engine() -> None:
    """A pass waits for its slowest thread, so one that has to share a core slows every stream."""
    if sys.platform == "linux":  # Elsewhere this would lower the whole process.
        os.nice(5)


def _is_costly(request: pb.GenerateRequest) -> bool:
    images = (part.HasField("image") for message in request.messages for part in message.parts)
    return bool(request.tools) or request.HasField("response_format") or any(images)
