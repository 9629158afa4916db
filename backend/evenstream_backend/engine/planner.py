"""Decides what one step computes. It is pure: no model, no clock, no state.

A step is a list of passes. llama.cpp reads the weights once for consecutive slots that get equally many
tokens, so the writers go together. Each prompt gets a pass of its own, sized to the time that is left.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from evenstream_backend.engine.costs import CostModel, Shape

MAX_WIDTH = 32
"""Most tokens that a writer gets in one pass, counting forced and drafted ones."""
MAX_LOGITS = 64
"""Most rows of logits in a pass that checks drafts. Each row is as large as the vocabulary."""

_WIDTHS = (2, 3, 4, 8, 12, 16, 24, MAX_WIDTH)
_DEFAULT_GAP_S = 0.1
_PLAIN_STEPS_IN_GAP = 3
_GAP_TO_FILL = 0.95  # Predictions err, and the gap is a ceiling.
_LEAST_PROMPT_SHARE = 0.25
_GAPS_WITH_NO_WRITER = 3  # Longer chunks gain little, and a newcomer must wait for the one in hand.
_GAPS_BEFORE_OLDEST = 3
_DRAFT_MARGIN = 1.1
_CHUNK_STEP = 2  # On a CPU an odd token costs about as much as a pair.


class DraftEstimate(NamedTuple):
    """A draft that could be made for a writer."""

    chances: Sequence[float] = ()
    """For each drafted token, the chance that it is accepted."""
    token_s: float = 0.0
    """The time to draft one."""


class Decode(NamedTuple):
    slot: int
    depth: int
    num_pending: int = 1
    """Known tokens that the slot does not hold yet: the last one drawn, and any forced after it."""
    max_width: int = 1
    offer: DraftEstimate = DraftEstimate()
    adapter: str = ""


class Prefill(NamedTuple):
    slot: int
    depth: int
    num_pending: int
    """Tokens that it may read now."""
    num_awaited: int
    """Tokens to read before somebody can go on: itself, or a request that shares the start of its prompt."""
    priority: int = 0
    submitted_at: float = 0.0
    served_at: float = 0.0
    is_nearly_done: bool = False


class Pass(NamedTuple):
    slots: Sequence[int]
    width: int
    seconds: float


class Plan(NamedTuple):
    writes: list[Pass]
    reads: list[Pass]


@dataclass(frozen=True)
class Planner:
    costs: CostModel
    max_batch: int
    max_gap_s: float | None = None

    def gap_s(self, writers: Sequence[Decode], readers: Sequence[Prefill] = ()) -> float:
        """The longest that these writers should wait for their next token.

        A reader that is one small pass from its first token counts among them already. Otherwise a burst of
        questions would start one by one, and its first and last steps would run nearly empty. Its depth does
        not count, or the last chunk of a long prompt would widen the gap.
        """
        imminent = [Decode(reader.slot, 0) for reader in readers if reader.is_nearly_done]
        plain_s = self.plain_s([*writers, *imminent] or [Decode(0, 0)])
        return self.max_gap_s or max(_DEFAULT_GAP_S, _PLAIN_STEPS_IN_GAP * plain_s)

    def plain_s(self, writers: Sequence[Decode]) -> float:
        """The time to give each writer one token in a single pass."""
        return self.costs.seconds(Shape(len(writers), 1, max(writer.depth for writer in writers), len(writers)))

    def plan(self, writers: Sequence[Decode], readers: Sequence[Prefill], now: float, spent_s: float = 0.0) -> Plan:
        """`writers` are in slot order. `spent_s` is the part of this step that has already gone."""
        gap_s = self.gap_s(writers, readers) * _GAP_TO_FILL
        runs = sorted(self.runs(writers), key=lambda run: run[0].adapter)  # Each change of adapter rebuilds the graph.
        writes = [self._best_write(run, gap_s / len(runs) / (2 if readers else 1)) for run in runs]
        if not readers:
            return Plan(writes, [])
        writes_s = sum(write.seconds for write in writes)
        if writers:
            budget_s = max(gap_s - writes_s - spent_s, _LEAST_PROMPT_SHARE * writes_s)
        else:
            budget_s = _GAPS_WITH_NO_WRITER * gap_s
        return Plan(writes, self._reads(_in_turn(readers, now, _GAPS_BEFORE_OLDEST * gap_s), budget_s, gap_s))

    def runs(self, writers: Sequence[Decode]) -> list[list[Decode]]:
        """Groups neighbours into passes. A pass attends to its deepest slot, so a deep one may go alone."""
        runs: list[list[Decode]] = []
        deepest = Decode(0, 0)
        for writer in writers:
            if runs and writer.slot == runs[-1][-1].slot + 1 and self._should_join(len(runs[-1]), deepest, writer):
                runs[-1].append(writer)
                deepest = writer if writer.depth > deepest.depth else deepest
            else:
                runs.append([writer])
                deepest = writer
        return runs

    def _should_join(self, run_length: int, deepest: Decode, writer: Decode) -> bool:
        """Whether the attention that joining adds is less than a pass of its own would cost."""
        if run_length >= self.max_batch or writer.adapter != deepest.adapter:
            return False
        if abs(deepest.depth - writer.depth) < 256:
            return True
        seconds, depth = self.costs.seconds, max(deepest.depth, writer.depth)
        run_extra_s = seconds(Shape(run_length, 1, depth)) - seconds(Shape(run_length, 1, deepest.depth))
        writer_extra_s = seconds(Shape(1, 1, depth)) - seconds(Shape(1, 1, writer.depth))
        return run_extra_s + writer_extra_s < seconds(Shape(1, 1, 0))

    def _best_write(self, run: list[Decode], budget_s: float) -> Pass:
        """The width with the most expected tokens a second. Writers with less to feed are padded."""
        slots = [writer.slot for writer in run]
        best = Pass(slots, 1, self.plain_s(run))
        promising = [writer for writer in run if writer.num_pending > 1 or writer.offer.chances]
        if not promising:
            return best

        limit = min(self.max_batch // len(run), *(writer.max_width for writer in run))
        useful = max(writer.num_pending + len(writer.offer.chances) for writer in promising)
        depth = max(writer.depth for writer in run)
        best_rate = len(run) / best.seconds
        for width in sorted({*_WIDTHS, *(writer.num_pending for writer in promising)} - {1}):
            if width > min(limit, useful):
                break
            num_tokens, num_logits, drafting_s = float(len(run)), len(run), 0.0
            for writer in promising:
                chances = writer.offer.chances[: max(width - writer.num_pending, 0)]
                num_tokens += min(width, writer.num_pending) - 1 + sum(chances)
                num_logits += len(chances)
                drafting_s += len(chances) * writer.offer.token_s
            seconds = self.costs.seconds(Shape(len(run), width, depth, num_logits)) + drafting_s
            drafts = num_logits > len(run)
            if seconds > budget_s or (drafts and num_logits > MAX_LOGITS):
                break
            rate = num_tokens / seconds / (_DRAFT_MARGIN if drafts else 1)
            if rate > best_rate:
                best, best_rate = Pass(slots, width, seconds), rate
        return best

    def _reads(self, readers: Sequence[Prefill], budget_s: float, gap_s: float) -> list[Pass]:
        reads: list[Pass] = []
        for reader in readers:
            read = self._longest_read(reader, budget_s)
            is_whole = read.width == reader.num_pending
            # A scrap of time buys few tokens for the price of a pass, so only the first reader may take it.
            if reads and not (is_whole and read.seconds <= budget_s):
                break
            reads.append(read)
            if not is_whole:
                break
            # This reader is a writer from now on, so the rest of the step counts as its gap.
            budget_s = min(budget_s - read.seconds, gap_s - self.plain_s([Decode(reader.slot, reader.depth)]))
        return reads

    def _longest_read(self, reader: Prefill, budget_s: float) -> Pass:
        def seconds(width: int) -> float:
            return self.costs.seconds(Shape(1, width, reader.depth))

        width = reader.num_pending
        if width > self.max_batch or seconds(width) > budget_s:
            widths = range(_CHUNK_STEP, min(width, self.max_batch) + 1, _CHUNK_STEP) or range(width, width + 1)
            width = widths[max(bisect_right(widths, budget_s, key=seconds) - 1, 0)]
        # The kernels round a lone token differently from a batch, so no chunk may leave just one.
        if reader.num_pending - width == 1:
            width -= 1
        return Pass([reader.slot], width, seconds(width))


def _in_turn(readers: Sequence[Prefill], now: float, patience_s: float) -> list[Prefill]:
    """The shortest first, so a question overtakes a document; but the oldest is never passed over for long."""
    oldest = min(readers, key=lambda reader: reader.submitted_at)
    overdue = oldest if now - oldest.served_at > patience_s else None
    return sorted(readers, key=lambda reader: (reader is not overdue, -reader.priority, reader.num_awaited))


# Released names.
Reader = Prefill
Writer = Decode
Offer = DraftEstimate
