"""Compiles and walks costly grammars in processes of their own, at a low priority and under limits.

Most calls into llguidance hold the GIL, none can be interrupted, and a caller's grammar decides how long they take.
So a thread would not shield the engine. The processes form a tree, and each fork inherits its parent's work:

    the vocabulary's index ──► a compiled grammar (cached) ──► one output's walk
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from contextvars import Context
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any, NamedTuple

from evenstream.errors import Cancelled
from evenstream_backend.cancellation import check_cancelled
from evenstream_backend.constraints.grammar.guard import Guarding
from evenstream_backend.constraints.grammar.matching import Source
from evenstream_backend.constraints.grammar.trial import MAX_COMPILE_S, POLL_S, check_size, too_large
from evenstream_backend.engine.constraint import Verdict
from evenstream_backend.vocabulary import Vocabulary

_MAX_CACHED_GRAMMARS = 16
_MAX_WALK_S = 5.0
_VOCABULARY_FIELDS = ("pieces", "control_tokens", "added_tokens", "end_ids", "adds_space_prefix")


class Outlook(NamedTuple):
    """What may follow an output's tokens."""

    verdict: Verdict | None = None
    forced: Sequence[int] = ()
    mask: bytes | None = None
    """Left out when it depends on the logits, or is unlikely to be needed."""


class Helper:
    """One process of the tree. It exits when this object is dropped. Its methods are those of `sandbox_worker`."""

    def __init__(self, connection: Connection, vocabulary: Vocabulary) -> None:
        self._connection = connection
        self._vocabulary = vocabulary
        self._pid: int = connection.recv()

    def fork(self) -> "Helper":
        ours, theirs = Pipe()
        with theirs:
            self._connection.send(("fork", ()))
            send_handle(self._connection, theirs.fileno(), self._pid)
        return Helper(ours, self._vocabulary)

    def call(self, method: str, *arguments: object) -> Any:
        """Raises `EOFError` if the helper was ended for passing a limit. A hang-up kills it."""
        self._connection.send((method, arguments))
        while True:
            kind, value = self._receive()
            if kind == "return":
                return value
            if kind == "raise":
                raise value
            self._connection.send(self._vocabulary.tokenize(value))

    def _receive(self) -> tuple[str, Any]:
        try:
            check_cancelled()
            while not self._connection.poll(POLL_S):
                check_cancelled()
        except Cancelled:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
            raise
        message: tuple[str, Any] = self._connection.recv()
        return message


class Sandbox:
    """Thread-safe. It starts no process until it is first used. `max_walk_s` is a walk's reserve of CPU time."""

    def __init__(self, vocabulary: Vocabulary, max_walk_s: float = _MAX_WALK_S) -> None:
        self._vocabulary = vocabulary
        self._max_walk_s = max_walk_s
        self._root: Helper | None = None
        self._compiled: OrderedDict[Source, Helper] = OrderedDict()
        self._lock = threading.Lock()

    def compile(self, source: Source) -> None:
        """Raises `BadRequest`, naming the source's field, for a grammar that is wrong or too costly."""
        check_size(source.lark, source.field)
        with self._lock:
            if source in self._compiled:
                self._compiled.move_to_end(source)
                return
            helper = self._fork(source)
        try:
            helper.call("compile", source, MAX_COMPILE_S)
        except EOFError:
            raise too_large(source.field) from None
        with self._lock:
            self._compiled[source] = helper
            while len(self._compiled) > _MAX_CACHED_GRAMMARS:
                self._compiled.popitem(last=False)

    def start(self, source: Source, guarding: Guarding | None) -> Helper:
        """A helper that stands at the start of an output."""
        with self._lock:
            helper = self._fork(source)
        helper.call("start", source, guarding, self._max_walk_s)
        return helper

    def _fork(self, source: Source) -> Helper:
        """From the process that has done the most towards `source`. One that the system has killed is replaced."""
        with contextlib.suppress(KeyError, EOFError, ConnectionError):
            return self._compiled[source].fork()
        self._compiled.pop(source, None)
        if self._root:
            with contextlib.suppress(EOFError, ConnectionError):
                return self._root.fork()
        self._root = self._start_root()
        return self._root.fork()

    def _start_root(self) -> Helper:
        ours, theirs = Pipe()
        with theirs:
            # In a group of its own, out of the way of Ctrl-C. Not in a session: Linux would then ignore `nice`.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__name__}_worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                process_group=0,
            )
        weakref.finalize(self, _end_group, process)
        root = Helper(ours, self._vocabulary)
        fields = {name: getattr(self._vocabulary, name) for name in _VOCABULARY_FIELDS}
        Context().run(root.call, "index", fields)  # Everyone needs it, so this caller's hang-up does not count.
        return root


def _end_group(leader: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of only the dead.
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()
