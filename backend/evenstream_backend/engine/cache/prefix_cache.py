"""Starts each sequence from the longest prefix that is already computed, in any slot or in the RAM tier.

A sliding-window or recurrent state cannot be cut back at will. Such a state is used only at or above its
rewind floor, and is saved on the way at the points where prompts tend to part.
"""

from typing import NamedTuple

from evenstream_backend.engine.cache.ram_tier import RamTier, Saved
from evenstream_backend.engine.cache.slots import Slot, Slots
from evenstream_backend.engine.sequence import Phase, Sequence
from evenstream_backend.tokens import common_prefix

_LEAST_GAIN = 16
"""Fewer tokens than this are quicker to compute than to copy or wait for."""
_LEAST_WORTH_SAVING = 128
"""Shorter exchanges are mostly one-offs, which would push long conversations out of the RAM tier."""
_COPIES_FOR_A_COMPUTE = 50
"""About how many tokens can be copied in the time that one is computed."""
_TURN_OPENING = 8
"""The next turn of a chat may render this many of a prompt's last tokens differently."""


class Match(NamedTuple):
    source: Slot | Saved
    num_common: int
    num_usable: int


class PrefixCache:
    def __init__(self, slots: Slots, ram: RamTier, *, prompts_only: bool) -> None:
        """With `prompts_only`, state that was computed a token at a time is never reused: it rounds differently."""
        self._slots = slots
        self._model = slots.model
        self._ram = ram
        self._prompts_only = prompts_only

    def choose_slot(self, sequence: Sequence) -> Slot:
        """The free slot that this sequence mostly continues, or else the one used longest ago."""
        free = self._slots.free()
        usable = {slot: self._match(slot, sequence).num_usable for slot in free}
        best = max(free, key=usable.__getitem__)
        stalest = min(free, key=lambda slot: slot.used_at)
        gain = usable[best] - usable[stalest]
        return best if gain >= _LEAST_GAIN and 2 * usable[best] >= len(best.tokens) else stalest

    def load(self, slot: Slot, sequence: Sequence, budget_s: float) -> None:
        """Leaves in `slot` the longest prefix of the sequence that can be had in about `budget_s`."""
        own = self._match(slot, sequence)
        # A saved state wins a tie, since a slot's must be saved first.
        matches = [self._match(source, sequence) for source in (*self._ram, *self._slots) if source is not slot]
        gains = [match for match in matches if self._is_worth_copying(match, own)]
        gains.sort(key=lambda match: -match.num_usable)
        best = next((match for match in gains if self._copy_s(match.source) <= budget_s), own)

        saved = None
        if best is not own:
            budget_s -= self._copy_s(best.source)
            saved = best.source if isinstance(best.source, Saved) else self._save(best.source)
        if len(slot.shareable) - own.num_usable >= _LEAST_WORTH_SAVING:
            self.keep(slot, budget_s)
        if saved is None:
            self._slots.truncate(slot, own.num_usable)
        else:
            self._ram.add(saved)
            self._slots.restore(slot, saved.state, saved.tokens[: best.num_usable])

        prompt_length = len(sequence.job.prompt)
        slot.cache_key = sequence.job.cache_key
        slot.max_shareable = (prompt_length if prompt_length > 1 else 0) if self._prompts_only else None
        slot.checkpoints = self._checkpoints(slot, prompt_length, max(match.num_common for match in [own, *matches]))

    def find_leader(self, slot: Slot, sequence: Sequence) -> tuple[Sequence | None, int]:
        """A running sequence that is about to compute more of this one's prompt, and how far they agree."""
        best: tuple[Sequence | None, int] = None, 0
        for other_slot, other in self._slots.busy():
            is_reading = other.phase is Phase.PREFILL and not other_slot.leader
            if other_slot is slot or not is_reading or other_slot.cache_key != slot.cache_key:
                continue
            fork = min(common_prefix(other.job.prompt, sequence.tokens), self._limit(sequence), self._limit(other))
            is_ahead = fork > max(len(other_slot.tokens), len(slot.tokens) + _LEAST_GAIN, best[1])
            if is_ahead and other.job.priority >= sequence.job.priority:
                best = other, fork
        return best

    def keep(self, slot: Slot, budget_s: float) -> None:
        """Saves the slot's state to the RAM tier, if there is room and time and it is not there yet."""
        if not self._ram.max_bytes or self._ram.covers(slot.cache_key, slot.shareable):
            return
        size = self._model.state_size(slot.index)
        if size <= self._ram.max_bytes and self._slots.copy_s(size) <= budget_s:
            self._ram.add(self._save(slot))

    def _save(self, slot: Slot) -> Saved:
        return Saved(slot.cache_key, slot.shareable[:], self._slots.save(slot))

    def _limit(self, sequence: Sequence) -> int:
        """Logits are not cached, so the last token is always computed; and with the one before it, so that it
        takes the batch kernels and gives the same logits as a cold read."""
        length = len(sequence.job.prompt if self._prompts_only else sequence.tokens)
        return max(length - sequence.num_unscored - 2, 0)

    def _match(self, source: Slot | Saved, sequence: Sequence) -> Match:
        if source.cache_key != sequence.job.cache_key:
            return Match(source, 0, 0)
        tokens = source.tokens if isinstance(source, Saved) else source.shareable
        num_common = min(common_prefix(tokens, sequence.tokens), self._limit(sequence))
        floor = source.state.rewind_floor if isinstance(source, Saved) else self._model.rewind_floor(source.index)
        return Match(source, num_common, num_common if num_common >= floor else 0)

    def _is_worth_copying(self, match: Match, own: Match) -> bool:
        length = len(match.source.tokens)
        # Saving a slot drops what lies outside its window, so its copy cannot be cut back as it can.
        if isinstance(match.source, Slot) and not self._model.rewinds_freely and match.num_usable < length:
            return False
        return match.num_usable - own.num_usable >= max(_LEAST_GAIN, length / _COPIES_FOR_A_COMPUTE)

    def _copy_s(self, source: Slot | Saved) -> float:
        if isinstance(source, Saved):
            return self._slots.copy_s(source.state.data.size)
        return 2 * self._slots.copy_s(self._model.state_size(source.index))

    def _checkpoints(self, slot: Slot, prompt_length: int, num_common: int) -> list[int]:
        """Where this prompt parts from the nearest one known, and where the next turn will part from it."""
        if self._model.rewinds_freely or not self._ram.max_bytes:
            return []
        lengths = {min(num_common, prompt_length - _TURN_OPENING), prompt_length - _TURN_OPENING}
        return sorted(length for length in lengths if length >= len(slot.tokens) + _LEAST_GAIN)
