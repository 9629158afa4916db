"""Counts the cells of a KV pool that are in use. A cell that several slots share counts once."""

from collections.abc import Mapping, Sequence

import numpy as np


class Pool:
    """Slots share only prefixes, so it is enough to know how many first cells each pair has in common."""

    def __init__(self, size: int, num_slots: int) -> None:
        self.size = size
        self._common = np.zeros((num_slots, num_slots), np.int32)

    def share(self, source: int, target: int, length: int) -> None:
        common = np.minimum(self._common[source], length)
        common[source], common[target] = length, 0
        self._common[target] = self._common[:, target] = common

    def cut(self, slot: int, length: int) -> None:
        self._common[slot] = self._common[:, slot] = np.minimum(self._common[slot], length)

    def num_shared(self, slot: int, others: Sequence[int]) -> int:
        """How many of the slot's cells any of the others holds too."""
        return int(self._common[slot, others].max(initial=0))

    def num_cells(self, lengths: Mapping[int, int]) -> int:
        """The cells that these slots hold between them, given each one's length."""
        slots = list(lengths)
        common_with_earlier = np.tril(self._common[slots][:, slots]).max(axis=1, initial=0)
        return sum(lengths.values()) - int(common_with_earlier.sum())
