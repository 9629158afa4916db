"""The prefix cache of a KV pool, where slots share a prefix with no copy and compete for cells.

Every token that a running sequence has is promised a cell. What idle slots hold is evicted to keep that promise.
"""

from collections.abc import Iterable

from evenstream_backend.engine.cache.disk_tier import DiskTier
from evenstream_backend.engine.cache.pool import Pool
from evenstream_backend.engine.cache.prefix_cache import LEAST_GAIN, LEAST_WORTH_SAVING, Match, PrefixCache
from evenstream_backend.engine.cache.ram_tier import RamTier, Saved
from evenstream_backend.engine.cache.slots import Running, Slot, Slots
from evenstream_backend.engine.sequence import Sequence
from evenstream_backend.tokens import outside_media

_HEADROOM = 64
"""A sequence starts only if all can then grow by this much, so that it is not preempted at once."""
_LEAST_EVICTED = 256


class PoolCache(PrefixCache):
    def __init__(
        self, slots: Slots, pool: Pool, ram: RamTier, *, prompts_only: bool, disk: DiskTier | None = None
    ) -> None:
        super().__init__(slots, ram, prompts_only=prompts_only, disk=disk)
        self._pool = pool

    def num_cells(self, slots: Iterable[Slot]) -> int:
        return self._pool.num_cells({slot.index: len(slot.tokens) for slot in slots})

    def num_unpromised(self, running: Running) -> float:
        num_to_come = sum(len(sequence.tokens) - max(len(slot.tokens), slot.fork) for slot, sequence in running)
        return self._pool.size - self.num_cells(slot for slot, _ in running) - num_to_come

    def has_room(self, sequence: Sequence, running: Running) -> bool:
        headroom = sum(min(each.num_left, _HEADROOM) for each in [sequence, *(other for _, other in running)])
        num_short = len(sequence.tokens) + headroom - self.num_unpromised(running)
        return not running or num_short <= 0 or num_short <= self._num_held_for(sequence, running)

    def make_room(self, num_cells: int, budget_s: float) -> None:
        everyone = self._slots.holders
        if sum(len(slot.tokens) for slot in everyone) + num_cells <= self._pool.size:
            return
        deadline = self._slots.clock() + budget_s
        busy = [slot.index for slot, _ in self._slots.busy()]
        num_short = self.num_cells(everyone) + num_cells - self._pool.size
        for slot in sorted((slot for slot in everyone if not slot.sequence), key=lambda slot: slot.used_at):
            while num_short > 0 and len(slot.tokens) > (num_in_use := self._pool.num_shared(slot.index, busy)):
                self._keep_if_long(slot, deadline - self._slots.clock())
                self._slots.truncate(slot, max(len(slot.tokens) - max(num_short, _LEAST_EVICTED), num_in_use))
                num_short = self.num_cells(everyone) + num_cells - self._pool.size

    def _num_held_for(self, sequence: Sequence, running: Running) -> int:
        """How many of its first tokens it would share with the running sequences."""
        matches = self._matches(sequence, [*self._slots.holders, *self._ram])
        nearest = self._nearest(matches)
        assert isinstance(nearest.source, Slot)
        indexes = [slot.index for slot, _ in running]
        if any(self._is_worth_copying(match, nearest) for match in matches):
            num_shared = 0
        elif nearest.source.index in indexes:
            num_shared = nearest.num_usable
        else:
            num_shared = min(nearest.num_usable, self._pool.num_shared(nearest.source.index, indexes))
        return max(num_shared, self._leader(sequence, nearest.num_usable, running)[1])

    def _nearest(self, matches: list[Match]) -> Match:
        """Any slot's cells are free to use. A running one's win a tie, since they take no further room."""
        in_slots = [(match, match.source) for match in matches if isinstance(match.source, Slot)]
        return max(in_slots, key=lambda pair: (pair[0].num_usable, pair[1].sequence is not None))[0]

    def _is_worth_copying(self, match: Match, nearest: Match) -> bool:
        return (
            isinstance(match.source, Saved)
            and super()._is_worth_copying(match, nearest)
            and len(match.source.tokens) + self.num_cells(slot for slot, _ in self._slots.busy()) <= self._pool.size
        )

    def _fill(self, slot: Slot, own: Match, best: Match, budget_s: float) -> None:
        source = best.source
        if isinstance(source, Saved):
            budget_s = (budget_s - self._copy_s(source)) / 2
        if len(slot.shareable) - own.num_usable >= LEAST_GAIN:
            self._set_aside(slot, [spare for spare in self._slots.spares if spare is not source], budget_s)
        if isinstance(source, Saved):
            self._slots.truncate(slot, 0)
            self.make_room(len(source.tokens), budget_s)
            self._restore(slot, source)
        elif source is not slot:
            self._slots.share(source, slot, best.num_usable)

    def _set_aside(self, slot: Slot, spares: list[Slot], budget_s: float) -> None:
        """Keeps what the slot holds in the spare used longest ago, whose own tokens go to the RAM tier."""
        if not spares:
            self._keep_if_long(slot, budget_s)
            return
        spare = min(spares, key=lambda spare: (bool(spare.tokens), spare.used_at))
        self._keep_if_long(spare, budget_s)
        length = len(slot.tokens)
        self._slots.share(slot, spare, length if slot.tokens[-1] >= 0 else outside_media(slot.tokens, length - 1))
        spare.cache_key, spare.max_shareable, spare.used_at = slot.cache_key, slot.max_shareable, slot.used_at
        spare.is_unwritten = slot.is_unwritten

    def _keep_if_long(self, slot: Slot, budget_s: float) -> None:
        num_shared = self._pool.num_shared(slot.index, [other.index for other in self._slots.holders])
        if len(slot.shareable) - num_shared >= LEAST_WORTH_SAVING:
            self.keep(slot, budget_s)
