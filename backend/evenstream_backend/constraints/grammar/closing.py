"""Steers an output so that it is whole when its tokens run out.

It always holds an ending that fits the budget. Near the limit, the model may only take tokens after which
some ending still fits, and when no token is spare the ending is forced.
"""

from collections.abc import Callable, Sequence
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher

from evenstream_backend.constraints.grammar.endings import find_ending, pattern_matches
from evenstream_backend.constraints.grammar.matching import GrammarConstraint
from evenstream_backend.engine.constraint import Constraint, Logits, Verdict

# With more tokens to spare than this, one token is trusted not to open something too long to close.
_SAFE_SPARE_TOKENS = 256
# Each candidate may cost a search, so only those that the model has a real chance to draw are tried.
_MAX_CANDIDATES = 8
_MAX_LOGIT_GAP = 7.0


class Closer:
    def __init__(
        self, inner: Constraint, walk: GrammarConstraint, max_tokens: int, in_answer: Callable[[], bool]
    ) -> None:
        self._inner = inner
        self._walk = walk
        self._lexicon = walk.grammar.lexicon
        self._string_endings = pattern_matches(walk.grammar.source.lark, self._lexicon)
        self._in_answer = in_answer
        self._num_left = max_tokens
        self._answer = b""
        self._ending: list[int] | None = None
        self._endings_after: dict[int, list[int] | None] = {}
        self._num_lost = 0
        self.has_steered = False

    @property
    def is_steering(self) -> bool:
        """Whether the next mask depends on the logits."""
        return self._tight_ending() is not None

    def forced_tokens(self) -> Sequence[int]:
        forced, ending = self._inner.forced_tokens(), self._tight_ending()
        if ending is None:
            return forced
        if len(ending) == self._num_left:
            return ending
        return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(forced, ending, strict=False))]

    def restrict(self, logits: Logits) -> None:
        self._inner.restrict(logits)
        ending = self._tight_ending()
        if ending is None:
            return
        candidates = _likeliest(logits)
        kept = {token: logits[token] for token in candidates if self._can_afford(token)}
        # The one fact that a replay cannot recover: tokens do not show what the model would rather have written.
        self.has_steered |= bool(candidates) and candidates[0] not in kept
        if not kept:
            kept[ending[0] if ending else min(self._lexicon.end_ids)] = 0.0
        logits.fill(-np.inf)
        logits[list(kept)] = list(kept.values())

    def advance(self, token: int) -> None:
        ending = self._current_ending()
        if ending is not None and len(ending) == self._num_left and not self._walk.forced_tokens():
            self.has_steered = True
        self._ending = None if ending is None else self._ending_after(token)
        self._num_lost = self._num_lost + 1 if ending is None and self._in_answer() else 0
        self._answer = self._answer + self._lexicon.pieces[token] if self._in_answer() else b""
        self._endings_after.clear()
        self._num_left -= 1
        self._inner.advance(token)

    @property
    def verdict(self) -> Verdict | None:
        verdict = self._inner.verdict
        if verdict is Verdict.COMPLETE and self.has_steered:
            return Verdict.CLOSED
        if verdict is None and self._num_left == 0 and self._in_answer() and self._walk.matcher.is_accepting():
            return Verdict.CLOSED
        return verdict

    def _current_ending(self) -> list[int] | None:
        if not self._in_answer():
            return None
        # A search that fails is the dearest, so the wait before the next one doubles.
        if self._ending is None and self._num_lost.bit_count() <= 1:
            self._ending = self._search(self._walk.matcher, self._answer)
        return self._ending

    def _tight_ending(self) -> list[int] | None:
        """The ending, if it fits the budget with little to spare."""
        ending = self._current_ending()
        return ending if ending is not None and 0 <= self._num_left - len(ending) < _SAFE_SPARE_TOKENS else None

    def _can_afford(self, token: int) -> bool:
        # A marker ends the output, or opens reasoning or a call, which are never steered.
        if token in self._lexicon.marker_ids:
            return True
        ending = self._ending_after(token)
        return ending is not None and len(ending) < self._num_left

    def _ending_after(self, token: int) -> list[int] | None:
        if token not in self._endings_after:
            self._endings_after[token] = self._replan(token)
        return self._endings_after[token]

    def _replan(self, token: int) -> list[int] | None:
        old = self._ending or []
        if old[:1] == [token]:
            return old[1:]
        matcher = self._walk.matcher
        # Inside a string, the old ending mostly still serves. It may have grown too long, which matters only late.
        still_ends = matcher.validate_tokens([token, *old, min(self._lexicon.end_ids)]) == len(old) + 2
        if still_ends and len(old) + 1 < self._num_left:
            return old
        matcher = matcher.deep_copy()
        matcher.consume_token(token)
        new = self._search(matcher, self._answer + self._lexicon.pieces[token])
        return old if still_ends and (new is None or len(old) < len(new)) else new

    def _search(self, matcher: LLMatcher, answer: bytes) -> list[int] | None:
        ending = find_ending(matcher, self._lexicon, answer, string_endings=self._string_endings)
        if ending is None or not self._lexicon.marker_ids.isdisjoint(ending):
            return ending
        return self._lexicon.tokenizer.tokenize_bytes(self._lexicon.text_of(ending))


def _likeliest(logits: Logits) -> list[int]:
    """The best first."""
    near = np.flatnonzero(logits > logits.max() - _MAX_LOGIT_GAP)
    if len(near) > _MAX_CANDIDATES:
        near = near[np.argpartition(-logits[near], _MAX_CANDIDATES)[:_MAX_CANDIDATES]]
    return sorted(map(int, near), key=lambda token: -logits[token])
