"""One step of continuous batching: give out slots, plan, run, apply. It has no thread and no I/O of its own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from evenstream_backend.engine.cache.compaction import Compactor
from evenstream_backend.engine.cache.prefix_cache import PrefixCache
from evenstream_backend.engine.cache.ram_tier import RamTier
from evenstream_backend.engine.cache.slots import Clock, Slot, Slots
from evenstream_backend.engine.costs import CostModel
from evenstream_backend.engine.drafting import Drafter
from evenstream_backend.engine.executor import Executor, Share
from evenstream_backend.engine.model import Model
from evenstream_backend.engine.planner import MAX_WIDTH, Decode, DraftEstimate, Pass, Planner, Prefill
from evenstream_backend.engine.runner import Runner
from evenstream_backend.engine.scheduler import Scheduler
from evenstream_backend.engine.sequence import Phase, SequenceGroup
from evenstream_backend.engine.threads import ThreadTuner
from evenstream_backend.engine.totals import Totals


@dataclass(frozen=True)
class EngineConfig:
    max_gap_s: float | None = None
    queue_timeout_s: float = math.inf
    cache_ram_bytes: int = 0
    thread_counts: Sequence[int] = (1,)
    deterministic: bool = False
    """Prompts are read in batches and output a token at a time, always, since the two round differently."""
    is_invariant: bool = False
    """The kernels give the same bits in any batch, so `deterministic` need restrict nothing."""


class Engine:
    def __init__(
        self, model: Model, costs: CostModel, policy: EngineConfig, clock: Clock, drafter: Drafter | None = None
    ) -> None:
        self.model = model
        self.policy = policy
        self.totals = Totals()
        self.slots = Slots(model, clock)
        self.threads = ThreadTuner(policy.thread_counts)
        self._clock = clock
        self._may_pad = model.undoes_decodes and not policy.deterministic
        self._drafter = drafter if self._may_pad else None
        self._planner = Planner(costs, model.max_batch, policy.max_gap_s)
        self._cache = PrefixCache(self.slots, RamTier(policy.cache_ram_bytes), prompts_only=policy.deterministic)
        self._compactor = Compactor(self.slots, self._planner)
        self.scheduler = Scheduler(self.slots, self._cache, self.totals, clock, policy.queue_timeout_s)
        runner = Runner(model, costs, self.threads, self.totals, clock)
        self.aborter = runner.aborter
        self._executor = Executor(self.slots, runner, self.scheduler, self.totals, clock)
        self.gap_s = self._planner.gap_s([])

    @property
    def has_waiting(self) -> bool:
        return bool(self.scheduler.waiting or self.slots.busy())

    def submit(self, job: SequenceGroup) -> None:
        self.scheduler.submit(job)

    def cancel(self, job: SequenceGroup) -> None:
        self.scheduler.cancel(job)

    def step(self, before_pass: Callable[[float], None] = lambda seconds: None) -> bool:
        """Returns whether there was anything to do. `before_pass` is told how long each pass should take."""
        started_at = self._clock()
        is_writing = any(sequence.phase is Phase.DECODE for _, sequence in self.slots.busy())
        copy_budget_s = self.gap_s if is_writing else math.inf
        self.scheduler.assign_slots(copy_budget_s)
        self._save_checkpoints(copy_budget_s)

        writers, readers = self._survey()
        self.gap_s = self._planner.gap_s(writers, readers)
        if self._compactor.compact(writers, self.gap_s / 2 - (self._clock() - started_at)):
            writers, readers = self._survey()
        now = self._clock()
        plan = self._planner.plan(writers, readers, now, spent_s=now - started_at)

        self.threads.is_gap_tight = bool(writers and readers)
        offers = {writer.slot: writer.offer for writer in writers}
        for planned in (*plan.writes, *plan.reads):
            shares = [
                self._share(self.slots[slot], planned, offers.get(slot, DraftEstimate())) for slot in planned.slots
            ]
            self._executor.execute(shares, partial(before_pass, planned.seconds))
        if not writers and not readers:
            return False
        self.totals.steps += 1
        self.totals.step_seconds += self._clock() - started_at
        return True

    def _survey(self) -> tuple[list[Decode], list[Prefill]]:
        """Sets each running sequence's phase, and describes those with work to do for the planner."""
        writers: list[Decode] = []
        readers: list[Prefill] = []
        busy = self.slots.busy()
        for slot, sequence in busy:
            if slot.leader:
                continue
            job, depth = sequence.job, len(slot.tokens)
            num_pending = len(sequence.tokens) - depth
            # A resumed answer is read like a prompt, since a writer's share of a pass may be one token.
            has_caught_up = sequence.phase is not Phase.PREFILL and num_pending <= MAX_WIDTH
            if sequence.listener.is_behind:
                sequence.phase = Phase.PAUSED
            elif depth >= len(job.prompt) and (self.policy.deterministic or has_caught_up):
                sequence.phase = Phase.DECODE
                writers.append(self._writer(slot, num_pending))
            else:
                sequence.phase = Phase.PREFILL
                forks = [other.fork for other, _ in busy if other.leader is sequence and other.fork >= depth]
                end = len(job.prompt) if self.policy.deterministic else len(sequence.tokens)
                # A state that cannot be cut back must be caught at the very token where it is wanted.
                stop = end if self.model.rewinds_freely else min([end, *forks, *slot.checkpoints])
                if sequence.num_unscored and stop - depth > MAX_WIDTH + 1:
                    stop = depth + MAX_WIDTH  # Each token that is scored takes a row of logits.
                if stop > depth:
                    turn = min([end, *forks]) - depth, job.priority, sequence.submitted_at, slot.used_at
                    readers.append(Prefill(slot.index, depth, stop - depth, *turn, num_pending <= MAX_WIDTH))
        return writers, readers

    def _writer(self, slot: Slot, num_pending: int) -> Decode:
        assert slot.sequence is not None
        depth, adapter = len(slot.tokens), slot.sequence.job.adapter
        if not self._may_pad:
            max_width = 1 if self.policy.deterministic else num_pending
            return Decode(slot.index, depth, num_pending, max_width, DraftEstimate(), adapter)
        max_width = min(MAX_WIDTH, self.model.max_context - depth)
        max_draft = min(max_width - num_pending, slot.sequence.num_left - 1)
        offer = self._drafter.offer(slot.sequence, max_draft) if self._drafter and max_draft > 0 else DraftEstimate()
        return Decode(slot.index, depth, num_pending, max_width, offer, adapter)

    def _share(self, slot: Slot, planned: Pass, offer: DraftEstimate) -> Share:
        assert slot.sequence is not None
        known = slot.sequence.tokens[len(slot.tokens) : len(slot.tokens) + planned.width].tolist()
        num_to_draft = min(planned.width - len(known), len(offer.chances))
        drafted = self._drafter.draft(slot.sequence, num_to_draft) if self._drafter and num_to_draft else []
        return Share(slot, slot.sequence, known, drafted)

    def _save_checkpoints(self, budget_s: float) -> None:
        for slot, _ in self.slots.busy():
            if slot.checkpoints and slot.checkpoints[0] <= len(slot.tokens):
                del slot.checkpoints[0]
                self._cache.keep(slot, budget_s)


# Released names.
Policy = EngineConfig
