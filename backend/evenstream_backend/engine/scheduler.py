"""Decides who holds a slot. Every sequence enters through `submit` and leaves through `finish`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from evenstream.errors import EvenstreamError, Internal, Overloaded
from evenstream_backend.engine.cache.prefix_cache import PrefixCache
from evenstream_backend.engine.cache.slots import Clock, Slot, Slots
from evenstream_backend.engine.sequence import FinishReason, Phase, Sequence, SequenceGroup
from evenstream_backend.engine.totals import Totals
from evenstream_backend.engine.waiting import FairShare, RequestQueue

logger = logging.getLogger(__name__)

_OVERTAKE_FACTOR = 4
_OVERTAKE_MARGIN = 256
"""A waiting prompt takes a reader's slot if that has `_OVERTAKE_FACTOR` times as much to read, and this much more."""


class Scheduler:
    def __init__(self, slots: Slots, cache: PrefixCache, totals: Totals, clock: Clock, queue_timeout_s: float) -> None:
        self._slots = slots
        self._cache = cache
        self._totals = totals
        self._clock = clock
        self._queue_timeout_s = queue_timeout_s
        self.ledger = FairShare()
        self.waiting = RequestQueue(self.ledger)

    def submit(self, job: SequenceGroup) -> None:
        for sequence in job.sequences:
            sequence.submitted_at = self._clock()
            self.ledger.enter(job.caller)
            self.waiting.add(sequence)
            if sequence.ending:  # A resume that lacked only its last event.
                self.finish(sequence, sequence.ending)

    def cancel(self, job: SequenceGroup) -> None:
        for sequence in job.sequences:
            self.finish(sequence, FinishReason.CANCELLED)

    def finish(self, sequence: Sequence, outcome: FinishReason | EvenstreamError) -> None:
        if sequence.finished_at is not None:
            return
        sequence.finished_at = self._clock()
        self._vacate(sequence)
        self.waiting.discard(sequence)
        self.ledger.leave(sequence.job.caller)
        self._totals.cancels += outcome is FinishReason.CANCELLED
        sequence.listener.finish(sequence, outcome)

    @contextmanager
    def isolating(self, sequence: Sequence) -> Iterator[None]:
        """Work on one sequence. Finishes it if it ends or fails, and keeps a failure from the others."""
        try:
            yield
        except EvenstreamError as error:
            self.finish(sequence, error)
        except Exception:
            logger.exception("Request %s failed", sequence.job.id)
            self.finish(sequence, Internal("Generation failed. The backend's log has the cause."))
        else:
            if sequence.ending:
                self.finish(sequence, sequence.ending)

    def assign_slots(self, budget_s: float) -> None:
        """Copying cached state takes time, so this stops after about `budget_s` and goes on in the next step."""
        deadline = self._clock() + budget_s
        self._expire()
        while self._clock() < deadline:
            # Only the first copy may use the whole budget. A later one waits for the next step to do so.
            deadline = min(deadline, self._clock() + budget_s / 4)
            if follower := self._due_follower():
                self._start(*follower, budget_s)
            elif sequence := self._next_to_start():
                self.waiting.discard(sequence)
                self._start(self._cache.choose_slot(sequence), sequence, budget_s)
            else:
                break

    def _expire(self) -> None:
        too_early = self._clock() - self._queue_timeout_s
        for sequence in self.waiting:
            if sequence.started_at is not None or sequence.job.num_cached is not None:
                continue  # A request that has begun, or whose first choice has, is seen through.
            if sequence.submitted_at >= too_early:
                break
            message = f"No slot came free in {self._queue_timeout_s:g} s. Try again later."
            self.finish(sequence, Overloaded(message, code="queue_timeout"))

    def _due_follower(self) -> tuple[Slot, Sequence] | None:
        """A sequence whose leader has read their common prefix, or has stopped reading."""
        busy = self._slots.busy()
        num_read = {sequence: len(slot.tokens) for slot, sequence in busy if sequence.phase is Phase.PREFILL}
        for slot, sequence in busy:
            if slot.leader and num_read.get(slot.leader, slot.fork) >= slot.fork:
                return slot, sequence
        return None

    def _next_to_start(self) -> Sequence | None:
        """Makes sure that a slot is free for the sequence that it returns."""
        ready = self.waiting.ready()
        if not ready:
            return None
        if self._slots.free():
            return min(ready, key=self.waiting.turn)
        if displacement := self._displacement(ready):
            sequence, displaced = displacement
            self._vacate(displaced)
            displaced.phase = Phase.WAITING
            self.waiting.add(displaced)
            self._totals.parks += 1
            return sequence
        return None

    def _displacement(self, ready: list[Sequence]) -> tuple[Sequence, Sequence] | None:
        """A waiting sequence, and the running one that should be parked for it."""
        busy = self._slots.busy()
        top_priority = max(sequence.job.priority for sequence in ready)
        yielding = [seq for _, seq in busy if seq.job.priority < top_priority or seq.listener.is_behind]
        if yielding:
            displaced = min(yielding, key=lambda seq: (not seq.listener.is_behind, seq.job.priority, len(seq.tokens)))
            return min(ready, key=self.waiting.turn), displaced

        # Prompts are read one at a time, so long ones behind the oldest only keep their slots from short ones.
        readers = [(slot, sequence) for slot, sequence in busy if sequence.phase is Phase.PREFILL]
        readers.sort(key=lambda reader: reader[1].submitted_at)
        num_unread = {
            sequence: len(sequence.tokens) - max(len(slot.tokens), slot.fork)
            for slot, sequence in readers[1:]
            if sequence.job.priority == top_priority
        }
        if not num_unread:
            return None
        displaced = max(num_unread, key=num_unread.__getitem__)
        longest = (num_unread[displaced] - _OVERTAKE_MARGIN) / _OVERTAKE_FACTOR
        short = [seq for seq in ready if len(seq.tokens) < longest and seq.job.priority == top_priority]
        return (min(short, key=self.waiting.turn), displaced) if short else None

    def _start(self, slot: Slot, sequence: Sequence, budget_s: float) -> None:
        job = sequence.job
        slot.sequence, slot.used_at = sequence, self._clock()
        sequence.phase = Phase.PREFILL
        if sequence.started_at is None:
            sequence.started_at = slot.used_at
        with self.isolating(sequence):
            self._cache.load(slot, sequence, budget_s)
            slot.leader, slot.fork = self._cache.find_leader(slot, sequence)
            if slot.leader is None:
                if job.num_cached is None:
                    job.num_cached = min(len(slot.tokens), len(job.prompt))
                    self._totals.cached_tokens += job.num_cached
                num_forced = sequence.append_forced()
                self._totals.forced_tokens += num_forced
                self._totals.completion_tokens += num_forced

    def _vacate(self, sequence: Sequence) -> None:
        for slot in self._slots:
            if slot.sequence is sequence:
                slot.sequence, slot.leader, slot.fork, slot.used_at = None, None, 0, self._clock()
