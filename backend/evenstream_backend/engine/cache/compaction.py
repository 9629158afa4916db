"""Closes holes between writers, since each hole costs every step another pass over the weights."""

from collections.abc import Sequence
from itertools import pairwise

from evenstream_backend.engine.cache.slots import Slots
from evenstream_backend.engine.planner import Decode, Planner


class Compactor:
    """A hole may soon fill by itself. So a writer is moved only once the hole has wasted what the move costs."""

    def __init__(self, slots: Slots, planner: Planner) -> None:
        self._slots = slots
        self._planner = planner
        self._wasted_s = 0.0

    def compact(self, writers: Sequence[Decode], budget_s: float) -> bool:
        """Returns whether it moved a writer."""
        holes = [(a.slot + 1, b.slot - 1) for a, b in pairwise(writers) if b.slot > a.slot + 1]
        if not holes:
            self._wasted_s = 0.0
            return False
        packed = [writer._replace(slot=slot) for slot, writer in enumerate(writers)]
        self._wasted_s += max(self._step_s(writers) - self._step_s(packed), 0)

        # Fill from the end that has fewer writers to move.
        num_before = sum(writer.slot < holes[0][0] for writer in writers)
        num_after = sum(writer.slot > holes[-1][1] for writer in writers)
        mover, hole = (writers[0], holes[-1][1]) if num_before < num_after else (writers[-1], holes[0][0])
        pair = self._slots[mover.slot], self._slots[hole]
        swap_s = self._slots.swap_s(*pair)
        if swap_s > min(self._wasted_s, budget_s):
            return False
        self._slots.swap(*pair)
        self._wasted_s -= swap_s
        return True

    def _step_s(self, writers: Sequence[Decode]) -> float:
        return sum(self._planner.plain_s(run) for run in self._planner.runs(writers))
