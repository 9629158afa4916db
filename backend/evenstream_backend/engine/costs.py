"""Predicts how long a pass over the weights takes, and learns from each one that runs.

A pass costs a curve in its number of tokens, which is far from a line on a CPU, plus attention that
grows with depth, plus its rows of logits. One more factor follows the machine, whose speed drifts.
"""

from bisect import bisect_right
from collections.abc import Mapping
from typing import NamedTuple

KNOTS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256, 512, 1024)
"""Token counts at which the curve has a weight of its own."""

_DEPTH_STEP = 256  # llama.cpp attends to a multiple of this many positions.
_DOUBLING_DEPTH = (
    1500  # A first guess at where attention costs as much as the weights. Large models learn a larger one.
)
_SPEED_RATE = 0.25
_WEIGHT_RATE = 0.15
_POOLED_SLOT = 0.1  # A first guess at what a further sequence costs in a pool, beside one with a region.

_Features = tuple[tuple[int, float], ...]
"""Pairs of a weight's index and how much of it a pass uses."""


class Shape(NamedTuple):
    """A pass over regions, which attends to its deepest slot."""

    num_slots: int
    width: int
    """Tokens for each slot."""
    depth: int
    """Tokens that the deepest slot holds before the pass."""
    num_logits: int = 0

    def features(self) -> _Features:
        num_slots, width, depth, num_logits = self
        num_tokens = num_slots * width
        # The curve was measured at the first step of depth, so it includes that much attention.
        extra_depth = (depth + width - 1) // _DEPTH_STEP * _DEPTH_STEP
        # Each further slot attends to a first step of its own, and that costs double once it has two tokens.
        further_slots = (num_slots - 1) * min(width, 2)
        return _features(num_tokens, further_slots, num_tokens * extra_depth, num_slots * extra_depth, num_logits)


class Load(NamedTuple):
    """A pass in a KV pool, where each token attends only to its own sequence."""

    num_sequences: int = 0
    num_tokens: int = 0
    num_attended: float = 0
    """The sum over sequences of tokens times depth."""
    num_held: int = 0
    """The sum of the sequences' depths: what is read from memory."""
    num_logits: int = 0

    def plus(self, depth: int, count: int, num_logits: int, width: int = 0) -> "Load":
        """With `count` more tokens for a sequence of this depth, which has `width` in the pass already."""
        return Load(
            self.num_sequences + (not width),
            self.num_tokens + count,
            self.num_attended + count * (depth + width + count / 2),
            self.num_held + (0 if width else depth),
            self.num_logits + num_logits,
        )

    def features(self) -> _Features:
        further_slots = (self.num_sequences - 1) * _POOLED_SLOT
        return _features(self.num_tokens, further_slots, self.num_attended, self.num_held, self.num_logits)


class CostModel:
    def __init__(self, measured_s: Mapping[int, float]) -> None:
        """`measured_s` times shallow passes of the first few `KNOTS`. The rest start in proportion."""
        longest = max(measured_s)
        token_s = measured_s[longest] / longest
        curve = [measured_s.get(knot, token_s * knot) for knot in KNOTS]
        attention_s = token_s / _DOUBLING_DEPTH
        self._weights = [*curve, token_s / 2, attention_s, attention_s * 1.5, token_s / 5]
        self.slowness = 1.0

    def seconds(self, shape: Shape | Load) -> float:
        weights = self._weights
        return self.slowness * sum([weights[index] * amount for index, amount in shape.features()])

    def observe(self, shape: Shape | Load, seconds: float) -> None:
        """Each weight takes the error in proportion to its share of the prediction, so none can go negative."""
        predicted_s = self.seconds(shape)
        # One pass that the operating system held up must not undo what many others taught.
        error = min(max(seconds / predicted_s, 0.5), 2.0)
        for index, amount in shape.features():
            share = self.slowness * self._weights[index] * amount / predicted_s
            self._weights[index] *= error ** (_WEIGHT_RATE * share)
        self.slowness *= error**_SPEED_RATE


def _features(num_tokens: int, further_slots: float, num_attended: float, num_held: int, num_logits: int) -> _Features:
    low = min(bisect_right(KNOTS, num_tokens), len(KNOTS) - 1) - 1
    between = (num_tokens - KNOTS[low]) / (KNOTS[low + 1] - KNOTS[low])
    curve = (low, 1 - between), (low + 1, between)
    return *curve, (-4, further_slots), (-3, num_attended), (-2, num_held), (-1, max(num_logits - 1, 0))
