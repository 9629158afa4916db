"""Finds what each running sequence has to do in a step, and which tokens it is then fed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from evenstream_backend.engine.cache.slots import Running, Slot, Slots
from evenstream_backend.engine.drafting import Drafter
from evenstream_backend.engine.executor import Share
from evenstream_backend.engine.planner import MAX_WIDTH, Decode, DraftEstimate, Prefill
from evenstream_backend.engine.scheduler import Scheduler
from evenstream_backend.engine.sequence import Phase, Sequence
from evenstream_backend.tokens import MediaSpan

logger = logging.getLogger(__name__)


class Work(NamedTuple):
    decodes: list[Decode]
    prefills: list[Prefill]
    media: list[tuple[Slot, Sequence, MediaSpan]]
    """The sequences that have come to a tile, the one served longest ago first."""


class Surveyor:
    def __init__(
        self, slots: Slots, scheduler: Scheduler, drafter: Drafter | None, *, keeps_batches_apart: bool
    ) -> None:
        self._slots = slots
        self._model = slots.model
        self._scheduler = scheduler
        self._keeps_batches_apart = keeps_batches_apart
        self._may_guess = self._model.undoes_decodes and not keeps_batches_apart
        self._drafter = drafter if self._may_guess else None

    def survey(self, drafting_s: float) -> Work:
        """Also sets each running sequence's phase. It stops looking for drafts after `drafting_s`."""
        work, busy = Work([], [], []), self._slots.busy()
        deadline = self._slots.clock() + drafting_s
        is_wanted = self._scheduler.is_wanted(busy)
        for slot, sequence in busy:
            if slot.leader or slot.recall:
                continue
            if sequence.listener.is_behind:
                sequence.phase = Phase.PAUSED
                continue
            job, depth = sequence.job, len(slot.tokens)
            span = job.next_span(depth)
            # A resumed answer is read like a prompt, since a stream's share of a pass may be one token.
            has_caught_up = not sequence.is_reading and len(sequence.tokens) - depth <= MAX_WIDTH
            is_decode = depth >= len(job.prompt) and (self._keeps_batches_apart or has_caught_up)
            sequence.phase = Phase.DECODE if is_decode else Phase.PREFILL
            if not sequence.is_settled or (job.is_idle and is_wanted):
                continue
            if is_decode:
                work.decodes.append(self._decode(slot, sequence, may_draft=self._slots.clock() <= deadline))
            elif prefill := self._prefill(slot, sequence, span, busy):
                if span and span.start <= depth:
                    work.media.append((slot, sequence, span))
                else:
                    work.prefills.append(prefill)
        work.media.sort(key=lambda each: each[0].used_at)
        return work

    def share(self, index: int, width: int, offer: DraftEstimate | None) -> Share:
        """Up to `width` tokens for a slot: those that are known, and then a draft."""
        slot = self._slots[index]
        sequence, depth = slot.sequence, len(slot.tokens)
        assert sequence is not None
        known, drafted = sequence.tokens[depth : depth + width].tolist(), []
        if self._drafter and offer and (count := min(width - len(known), len(offer.chances))):
            with _dropping_drafts(sequence):
                drafted = self._drafter.draft(sequence, count)
        return Share(slot, sequence, known, drafted)

    def _decode(self, slot: Slot, sequence: Sequence, *, may_draft: bool) -> Decode:
        depth, offer = len(slot.tokens), DraftEstimate()
        num_pending = len(sequence.tokens) - depth
        if self._may_guess:
            max_width = min(MAX_WIDTH, self._model.max_context - depth)
        else:
            max_width = 1 if self._keeps_batches_apart else num_pending
        max_draft = min(max_width - num_pending, sequence.num_left - 1)
        if self._drafter and may_draft and sequence.may_draft and max_draft > 0:
            with _dropping_drafts(sequence):
                offer = self._drafter.offer(sequence, max_draft)
        return Decode(slot.index, depth, num_pending, max_width, offer, sequence.job.adapter)

    def _prefill(self, slot: Slot, sequence: Sequence, span: MediaSpan | None, busy: Running) -> Prefill | None:
        """None if it must first wait for its state to be shared or saved."""
        job, depth = sequence.job, len(slot.tokens)
        forks = [other.fork for other, _ in busy if other.leader is sequence and other.fork >= depth]
        end = len(job.prompt) if self._keeps_batches_apart else len(sequence.tokens)
        # A state that cannot be cut back must be caught at the very token where it is wanted.
        stop = end if self._model.rewinds_freely else min([end, *forks, *slot.checkpoints])
        if span:
            stop = min(stop, span.start if depth < span.start else span.stop)
        if sequence.num_unscored and stop - depth > MAX_WIDTH + 1:
            stop = depth + MAX_WIDTH  # Each token that is scored takes a row of logits.
        if stop <= depth:
            return None
        return Prefill(
            slot.index,
            depth,
            num_pending=stop - depth,
            num_awaited=min([end, *forks]) - depth,
            priority=job.priority,
            submitted_at=sequence.submitted_at,
            served_at=slot.used_at,
            is_nearly_done=len(sequence.tokens) - depth <= MAX_WIDTH,
            adapter=job.adapter,
            is_scored=bool(sequence.num_unscored),
            num_served=self._scheduler.ledger.served(job.caller),
        )


@contextmanager
def _dropping_drafts(sequence: Sequence) -> Iterator[None]:
    """A draft only saves time, so a sequence whose drafter fails goes on without."""
    try:
        yield
    except Exception as error:
        logger.warning("Request %s goes on without drafts: %r", sequence.job.id, error)
        sequence.may_draft = False
