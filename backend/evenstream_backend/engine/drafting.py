"""Sources of draft tokens. A draft is only ever compared with a real draw, so it cannot change the output."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from evenstream_backend.engine.cache.slots import Clock
from evenstream_backend.engine.constraint import Logits
from evenstream_backend.engine.costs import CostModel, Shape
from evenstream_backend.engine.model import Feed, Model
from evenstream_backend.engine.planner import DraftEstimate
from evenstream_backend.engine.sequence import Sequence
from evenstream_backend.tokens import Tokens, common_prefix, pack

_LEAST_CHANCE = 0.5  # A first token less likely than this never repays a wider pass.
_HOPED_CHANCE = 0.8
_LEARNING_RATE = 0.08
_HOPE_RATE = 0.001
"""While it is unused, the estimate creeps back to `_HOPED_CHANCE`, so the model is tried again now and then."""
_MAX_DRAFT = 15
_MAX_CATCH_UP = 32
"""Tokens that the draft model reads in one step. A long prompt takes it several."""
_PAYBACK_TOKENS = 128


class Drafter(Protocol):
    def offer(self, sequence: Sequence, limit: int) -> DraftEstimate:
        """What a draft of up to `limit` tokens would be worth. It must be quick: the planner may decline."""

    def draft(self, sequence: Sequence, count: int) -> list[int]:
        """Up to `count` tokens, following this step's `offer`."""


class NgramDrafter:
    def offer(self, sequence: Sequence, limit: int) -> DraftEstimate:
        first = sequence.guesser.chances(1)
        return (
            DraftEstimate(sequence.guesser.chances(limit)) if first and first[0] >= _LEAST_CHANCE else DraftEstimate()
        )

    def draft(self, sequence: Sequence, count: int) -> list[int]:
        return sequence.guesser.guess(count)


@dataclass
class _Lane:
    """One slot of the draft model."""

    index: int
    sequence: Sequence | None = None
    tokens: Tokens = field(default_factory=pack)
    unscored: tuple[int, list[int]] | None = None
    """The position and the tokens of the latest draft."""


class ModelDrafter:
    def __init__(self, model: Model, costs: CostModel, clock: Clock, vocabulary_size: int) -> None:
        """`vocabulary_size` is the main model's. One family's models pad theirs differently."""
        self._vocabulary_size = vocabulary_size
        self._model = model
        self._costs = costs
        self._clock = clock
        self._ngrams = NgramDrafter()
        self._lanes = [_Lane(index) for index in range(model.num_slots)]
        self._chance = _HOPED_CHANCE

    def offer(self, sequence: Sequence, limit: int) -> DraftEstimate:
        lane = self._lane_of(sequence)
        if lane is not None:
            self._score(lane, sequence)
        if self._prefers_ngrams(sequence):
            return self._ngrams.offer(sequence, limit)
        self._chance += _HOPE_RATE * (_HOPED_CHANCE - self._chance)

        depth = len(sequence.tokens)
        num_unread = max(depth - len(lane.tokens if lane else ()), 0)
        reading_s = self._costs.seconds(Shape(1, _MAX_CATCH_UP, depth // 2)) * num_unread / _MAX_CATCH_UP
        token_s = self._costs.seconds(Shape(1, 1, depth)) + reading_s / min(sequence.num_left, _PAYBACK_TOKENS)
        return DraftEstimate([self._chance**count for count in range(1, min(limit, _MAX_DRAFT) + 1)], token_s)

    def draft(self, sequence: Sequence, count: int) -> list[int]:
        if self._prefers_ngrams(sequence):
            return self._ngrams.draft(sequence, count)
        lane = self._lane_of(sequence) or self._claim(sequence)
        self._model.truncate(lane.index, min(common_prefix(lane.tokens, sequence.tokens), len(sequence.tokens) - 1))
        del lane.tokens[self._model.length(lane.index) :]

        self._make_room()
        unread = sequence.tokens[len(lane.tokens) :]
        if len(unread) > _MAX_CATCH_UP:
            self._read(lane, unread[:_MAX_CATCH_UP])
            return []
        drafted: list[int] = []
        while len(drafted) < count:
            logits = self._read(lane, pack(drafted[-1:]) or unread)
            sequence.sampler.adjust(logits)
            # The same noise as the real draw will use, so that close distributions give the same token.
            drafted.append(sequence.sampler.draw(logits, sequence.num_generated + len(drafted)))
        lane.unscored = len(sequence.tokens), drafted
        return drafted

    def _read(self, lane: _Lane, tokens: Tokens) -> Logits:
        started_at = self._clock()
        known = [token if 0 <= token < self._model.vocabulary_size else 0 for token in tokens]
        [own] = self._model.decode([Feed(lane.index, known, range(len(tokens) - 1, len(tokens)))])
        self._costs.observe(Shape(1, len(tokens), len(lane.tokens)), self._clock() - started_at)
        lane.tokens.extend(tokens)
        logits = np.full(self._vocabulary_size, -np.inf, np.float32)
        logits[: own.size] = own[: logits.size]
        return logits

    def _make_room(self) -> None:
        """In a pool, the lanes of finished sequences give their cells up."""
        size = getattr(self._model, "pool_tokens", None)
        if size and sum(len(lane.tokens) for lane in self._lanes) + _MAX_CATCH_UP + _MAX_DRAFT > size:
            for lane in self._lanes:
                if lane.sequence and not lane.sequence.is_running:
                    self._model.truncate(lane.index, 0)
                    lane.sequence, lane.tokens = None, pack()

    def _prefers_ngrams(self, sequence: Sequence) -> bool:
        return any(chance >= self._chance for chance in self._ngrams.offer(sequence, 1).chances)

    def _lane_of(self, sequence: Sequence) -> _Lane | None:
        return next((lane for lane in self._lanes if lane.sequence is sequence), None)

    def _claim(self, sequence: Sequence) -> _Lane:
        """There are as many lanes as slots, so one always belongs to no running sequence."""
        lane = next(lane for lane in self._lanes if lane.sequence is None or not lane.sequence.is_running)
        if lane.sequence is not None and lane.sequence.job.cache_key != sequence.job.cache_key:
            lane.tokens = pack()
        lane.sequence, lane.unscored = sequence, None
        return lane

    def _score(self, lane: _Lane, sequence: Sequence) -> None:
        if lane.unscored is None:
            return
        (position, drafted), lane.unscored = lane.unscored, None
        for guess, token in zip(drafted, sequence.tokens[position:], strict=False):
            self._chance += _LEARNING_RATE * ((guess == token) - self._chance)
            if guess != token:
                break
