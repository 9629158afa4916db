"""The processes that `sandbox` starts. Each answers calls on its socket until that closes.

A process that runs out of CPU time is ended by its timer's signal, wherever it is.
"""

import contextlib
import os
import resource
import signal
import sys
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from evenstream.errors import BadRequest
from evenstream_backend.constraints.grammar.closing import Closer
from evenstream_backend.constraints.grammar.guard import Guarding, start_guarded
from evenstream_backend.constraints.grammar.lexicon import Lexicon
from evenstream_backend.constraints.grammar.matching import Grammar, Masker, Source
from evenstream_backend.constraints.grammar.sandbox import Outlook
from evenstream_backend.constraints.grammar.trial import COMPILER_NICENESS
from evenstream_backend.engine.constraint import Logits
from evenstream_backend.vocabulary import Vocabulary

_MAX_MEMORY_BYTES = 2**30
_CPU_S_PER_TOKEN = 0.05
# The engine leaves a walk a core while it waits for a mask. A walk that wants more gets what nobody else does.
_WALK_NICENESS = 10


class _Worker:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._grammar: Grammar | None = None
        self._in_answer = True

    def serve(self) -> None:
        self._connection.send(os.getpid())
        while True:
            method, arguments = self._connection.recv()
            if method == "fork":
                self._fork()
                continue
            try:
                self._connection.send(("return", getattr(self, method)(*arguments)))
            except BadRequest as error:
                self._connection.send(("raise", error))

    def index(self, fields: dict[str, Any]) -> None:
        self._lexicon = Lexicon(cast(Vocabulary, SimpleNamespace(**fields, tokenize=self._tokenize)))
        self._size = len(self._lexicon.pieces)

    def compile(self, source: Source, max_cpu_s: float) -> None:
        signal.setitimer(signal.ITIMER_PROF, max_cpu_s)
        self._grammar = Grammar(source.lark, self._lexicon, Masker(self._size), source.field)
        self._grammar.check()
        signal.setitimer(signal.ITIMER_PROF, 0)

    def start(self, source: Source, guarding: Guarding | None, max_cpu_s: float) -> None:
        os.nice(_WALK_NICENESS)
        signal.setitimer(signal.ITIMER_PROF, max_cpu_s)
        self._max_cpu_s = max_cpu_s
        grammar = self._grammar or Grammar(source.lark, self._lexicon, Masker(self._size), source.field)
        self._walk = start_guarded(grammar, guarding, lambda: self._in_answer)

    def look(self, steps: list[tuple[int, bool]], in_answer: bool) -> Outlook:
        """Takes tokens, each with whether it is part of the answer."""
        walk = self._walk
        for token, self._in_answer in steps:
            left_s, _ = signal.getitimer(signal.ITIMER_PROF)
            signal.setitimer(signal.ITIMER_PROF, min(left_s + _CPU_S_PER_TOKEN, self._max_cpu_s))
            walk.advance(token)
        self._in_answer = in_answer
        if verdict := walk.verdict:
            return Outlook(verdict)
        if (forced := list(walk.forced_tokens())) or (isinstance(walk, Closer) and walk.is_steering):
            return Outlook(forced=forced)
        logits = np.zeros(self._size, np.float32)
        walk.restrict(logits)
        return Outlook(mask=np.packbits(logits == 0, bitorder="little").tobytes())

    def restrict(self, logits: Logits) -> tuple[Logits, bool]:
        self._walk.restrict(logits)
        return logits, isinstance(self._walk, Closer) and self._walk.has_steered

    def _fork(self) -> None:
        connection = Connection(recv_handle(self._connection))
        if os.fork():
            connection.close()
            return
        self._connection.close()
        self._connection = connection
        if self._grammar is None:
            os.nice(COMPILER_NICENESS)
        connection.send(os.getpid())

    def _tokenize(self, text: str, *, parse_special: bool = False) -> list[int]:
        """Only the server has the model's tokenizer. A lexicon never asks for special tokens."""
        self._connection.send(("tokenize", text))
        tokens: list[int] = self._connection.recv()
        return tokens


def main(descriptor: str) -> None:
    for kind, limit in {resource.RLIMIT_DATA: _MAX_MEMORY_BYTES, resource.RLIMIT_CORE: 0}.items():
        with contextlib.suppress(ValueError):  # macOS has no limit on memory.
            resource.setrlimit(kind, (limit, limit))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(EOFError, ConnectionError):
        _Worker(Connection(int(descriptor))).serve()
    # This outlasts every child. Orphans would stay as zombies in a container that has no init.
    with contextlib.suppress(ChildProcessError):
        os.wait()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
