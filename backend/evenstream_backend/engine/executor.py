"""Carries out one planned pass: feeds the slots, draws from the logits, and undoes drafts that were wrong."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, wait
from typing import NamedTuple

from evenstream.errors import Internal
from evenstream_backend.engine.cache.slots import Clock, Slot, Slots
from evenstream_backend.engine.constraint import Logits
from evenstream_backend.engine.costs import Load
from evenstream_backend.engine.model import Aborted, DecodeFailed, Feed, MediaRows
from evenstream_backend.engine.runner import Runner
from evenstream_backend.engine.scheduler import Scheduler
from evenstream_backend.engine.sequence import FinishReason, Phase, Sequence
from evenstream_backend.engine.totals import Totals

logger = logging.getLogger(__name__)

_PADDING = 0
_MASK_WAIT_S = 0.003
"""An ordinary mask that is made elsewhere comes sooner than this."""


class Share(NamedTuple):
    """One sequence's part of a pass."""

    slot: Slot
    sequence: Sequence
    known: list[int]
    drafted: list[int]
    media: MediaRows | None = None

    def feed(self, width: int) -> Feed:
        """Padded to `width`, if it is shorter."""
        tokens = self.known + self.drafted
        if self.sequence.num_unscored:
            logits_for = range(len(tokens))
        elif len(self.slot.tokens) + len(self.known) == len(self.sequence.tokens):
            logits_for = range(len(self.known) - 1, len(tokens))
        else:
            logits_for = range(0)
        return Feed(self.slot.index, tokens + [_PADDING] * (width - len(tokens)), logits_for, self.media)


class Executor:
    def __init__(self, slots: Slots, runner: Runner, scheduler: Scheduler, totals: Totals, clock: Clock) -> None:
        self._slots = slots
        self._runner = runner
        self._scheduler = scheduler
        self._totals = totals
        self._clock = clock
        self._late: set[object] = set()
        """Constraints' work that has been waited for once in vain."""

    def execute(self, shares: list[Share], before_pass: Callable[[], None]) -> None:
        feeds, load = self._ragged(shares) if self._slots.pool else self._padded(shares)
        depth = max(len(share.slot.tokens) for share in shares)
        before_pass()
        try:
            logits = self._runner.run(feeds, depth, [share.sequence.job for share in shares], load)
        except Aborted:
            for share in shares:  # Some tiles can be undone only as a whole.
                self._slots.truncate(share.slot, len(share.slot.tokens))
            return
        except DecodeFailed as failure:
            self._recover(shares, failure)
            return

        row = 0
        for share, feed in zip(shares, feeds, strict=True):
            slot, sequence = share.slot, share.sequence
            start = len(slot.tokens)
            slot.used_at = self._clock()
            with self._scheduler.isolating(sequence):
                slot.tokens.extend(share.known)
                try:
                    self._apply(share, logits[row : row + len(feed.logits_for)])
                finally:
                    if len(slot.tokens) < start + len(feed.tokens):
                        self._slots.truncate(slot, len(slot.tokens))
            row += len(feed.logits_for)

    def settle(self, budget_s: float) -> None:
        """Goes on with sequences that have just started, or whose masks were not ready. The late ones sit out."""
        deadline = time.monotonic() + budget_s
        unsettled = [(slot, each) for slot, each in self._slots.busy() if not (each.is_settled or slot.leader)]
        while unsettled:
            for slot, sequence in unsettled:
                if not (sequence.listener.is_behind or (sequence.awaited and not sequence.awaited.done())):
                    with self._scheduler.isolating(sequence):
                        num_tokens_before = len(sequence.tokens)
                        self._totals.forced_tokens += sequence.settle()
                        self._publish(slot, sequence, len(sequence.tokens) - num_tokens_before)
            unsettled = [(slot, each) for slot, each in unsettled if each.awaited and not each.listener.is_behind]
            awaited = {each.awaited for _, each in unsettled if each.awaited}
            timeout_s = min(_MASK_WAIT_S, deadline - time.monotonic())
            if timeout_s <= 0 or not wait(awaited - self._late, timeout_s, FIRST_COMPLETED).done:
                self._late = {*awaited}
                return

    def _padded(self, shares: list[Share]) -> tuple[list[Feed], None]:
        width = max(len(share.known) + len(share.drafted) for share in shares)
        return [share.feed(width) for share in shares], None

    def _ragged(self, shares: list[Share]) -> tuple[list[Feed], Load]:
        feeds, load = [share.feed(0) for share in shares], Load()
        for share, feed in zip(shares, feeds, strict=True):
            load = load.plus(len(share.slot.tokens), len(feed.tokens), len(feed.logits_for))
        return feeds, load

    def _apply(self, share: Share, logits: Logits) -> None:
        slot, sequence, known, drafted, _ = share
        totals, num_tokens_before = self._totals, len(sequence.tokens)
        if sequence.phase is Phase.PREFILL:
            num_past_prompt = max(len(slot.tokens) - len(sequence.job.prompt), 0)
            totals.prompt_tokens += max(len(known) - num_past_prompt, 0)
        totals.drafted_tokens += len(drafted)
        if sequence.num_unscored:
            sequence.score(len(slot.tokens) - len(known), logits)
            logits = logits[-1:]

        # Each row predicts the token after the slot's last. It counts only while the draft before it was right.
        for row, guess in zip(logits, [*drafted, None], strict=False):
            if len(slot.tokens) == len(sequence.tokens):
                if sequence.job.prefill_only:
                    sequence.ending = FinishReason.LENGTH
                    break
                sequence.receive(row)
                totals.forced_tokens += sequence.settle()
            if sequence.ending or not sequence.is_settled or sequence.tokens[len(slot.tokens)] != guess:
                break
            slot.tokens.append(sequence.tokens[len(slot.tokens)])
            totals.accepted_draft_tokens += 1

        num_new = len(sequence.tokens) - num_tokens_before
        self._scheduler.ledger.charge(sequence.job.caller, max(len(known), num_new))
        self._publish(slot, sequence, num_new)

    def _publish(self, slot: Slot, sequence: Sequence, num_new: int) -> None:
        """An opening that was forced before the prompt was read goes out with the first token that is drawn."""
        self._totals.completion_tokens += num_new
        if num_new and len(slot.tokens) >= len(sequence.job.prompt):
            sequence.phase = Phase.DECODE
            if sequence.first_token_at is None:
                sequence.first_token_at = self._clock()
            sequence.listener.publish()

    def _recover(self, shares: list[Share], failure: DecodeFailed) -> None:
        """Runs each share alone, so that only a sequence that fails by itself is ended."""
        if len(shares) == 1:
            logger.error("Request %s failed: %s", shares[0].sequence.job.id, failure)
            self._slots.truncate(shares[0].slot, 0)
            self._scheduler.finish(shares[0].sequence, Internal(f"The model could not be run: {failure}"))
            return
        for share in shares:
            length = len(share.slot.tokens)
            self._slots.truncate(share.slot, length)
            if len(share.slot.tokens) == length:
                self.execute([share._replace(drafted=[])], lambda: None)
