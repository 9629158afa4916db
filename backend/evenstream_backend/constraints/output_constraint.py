"""The constraint of one choice. It follows the parser's phase, and masks only where something is at stake.

Reasoning and the free text of `auto` run without a grammar. One starts when the answer or a call does.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evenstream_backend.constraints.grammar import Grammar, guard
from evenstream_backend.engine.constraint import Constraint, Logits, Verdict
from evenstream_backend.output.parser import OutputParser, Section


class Overruns:
    """The tokens that would finish a marker and run on into text that no grammar has checked."""

    def __init__(self, marker: str, pieces: Sequence[bytes]) -> None:
        data = marker.encode()
        candidates = [(token, piece) for token, piece in enumerate(pieces) if data[-1] in piece.rstrip()[:-1]]
        self._after: dict[str, NDArray[np.intp]] = {}
        for length in reversed(range(len(marker))):
            held = marker[:length].encode()
            tokens = [token for token, piece in candidates if (held + piece).partition(data)[2].strip()]
            self._after[marker[:length]] = np.array(tokens, np.intp)

    def forbid(self, logits: Logits, held: str) -> None:
        begun = next(prefix for prefix in self._after if held.endswith(prefix)) if held else ""
        if len(tokens := self._after[begun]):
            logits[tokens] = -np.inf


@dataclass(frozen=True)
class ReasoningRules:
    budget: int | None
    closing_tokens: Sequence[int]
    overruns: Overruns
    end_ids: Sequence[int]


@dataclass(frozen=True)
class Rules:
    """What all of a request's choices share."""

    reasoning: ReasoningRules | None = None
    opening: Grammar | None = None
    """The answer, or else the marker that opens reasoning."""
    answer: Grammar | None = None
    """The whole answer: a response format, required calls, or a choice of the two."""
    calls: Grammar | None = None
    """What follows the trigger, when the answer is otherwise free."""
    trigger_overruns: Overruns | None = None
    is_guarded: bool = False
    closes: bool = False


class OutputConstraint:
    """The engine feeds the parser after each `advance`, so the phase is up to date by the next call."""

    def __init__(self, rules: Rules, parser: OutputParser, max_tokens: int) -> None:
        self._rules = rules
        self._parser = parser
        self._num_left = max_tokens
        self._grammar: Grammar | None = None
        self._walk: Constraint | None = None

    def restrict(self, logits: Logits) -> None:
        rules = self._rules
        if walk := self._current_walk():
            walk.restrict(logits)
        elif self._parser.phase is not Section.REASONING:
            if rules.trigger_overruns:
                rules.trigger_overruns.forbid(logits, self._parser.held)
        elif closing := self._closing_tokens():
            logits.fill(-np.inf)
            logits[closing[0]] = 0.0
        elif rules.answer and rules.reasoning:
            logits[rules.reasoning.end_ids] = -np.inf
            rules.reasoning.overruns.forbid(logits, self._parser.held)

    def forced_tokens(self) -> Sequence[int]:
        walk = self._current_walk()
        return walk.forced_tokens() if walk else self._closing_tokens()

    def advance(self, token: int) -> None:
        if walk := self._current_walk():
            walk.advance(token)
        self._num_left -= 1

    @property
    def verdict(self) -> Verdict | None:
        walk = self._current_walk()
        return walk.verdict if walk else None

    def _closing_tokens(self) -> Sequence[int]:
        """What is left of the marker that ends reasoning, once its budget is spent."""
        reasoning = self._rules.reasoning
        if self._parser.phase is not Section.REASONING or reasoning is None or reasoning.budget is None:
            return ()
        num_over = self._parser.num_reasoning_tokens - reasoning.budget
        return reasoning.closing_tokens[num_over:] if num_over >= 0 else ()

    def _current_walk(self) -> Constraint | None:
        grammar = self._current_grammar()
        if grammar is not self._grammar:
            self._grammar, self._walk = grammar, self._start(grammar) if grammar else None
        return self._walk

    def _current_grammar(self) -> Grammar | None:
        rules, phase = self._rules, self._parser.phase
        if phase is Section.REASONING:
            return None
        if rules.answer:
            return rules.opening if self._parser.may_reason else rules.answer
        return rules.calls if phase is Section.CALLS else None

    def _start(self, grammar: Grammar) -> Constraint:
        if not self._rules.is_guarded:
            return grammar.start()
        return guard(
            grammar.start(),
            max_tokens=self._num_left,
            close=self._rules.closes,
            in_answer=lambda: self._parser.phase is not Section.CALLS,
        )
