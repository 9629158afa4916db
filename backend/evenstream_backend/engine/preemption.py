"""Decides who gives up a slot, and to whom. It is pure."""

from collections import Counter
from collections.abc import Iterable

from evenstream_backend.engine.cache.slots import Running
from evenstream_backend.engine.sequence import Phase, Sequence
from evenstream_backend.engine.waiting import Holdings
from evenstream_backend.request import Priority

_OVERTAKE_FACTOR = 4
_OVERTAKE_MARGIN = 256
"""A waiting prompt takes the slot of one that has `_OVERTAKE_FACTOR` times as much to read, and this much more."""


def choose_victim(waiter: Sequence, running: Running) -> Sequence | None:
    """The running sequence that should make way for `waiter`, if any. No rule lets it take the slot back."""
    job, held = waiter.job, Holdings(sequence for _, sequence in running)
    tenant, caller = job.caller.tenant, job.caller
    sequences = [sequence for _, sequence in running]

    def yields(other: Sequence) -> bool:
        theirs = other.job
        is_own_key = theirs.caller.tenant == tenant
        if theirs.priority < job.priority:
            return is_own_key or held.by_tenant[theirs.caller.tenant] > 1
        # A high priority does not shut out a key that has nothing running.
        is_shut_out = not held.by_tenant[tenant] and job.priority >= Priority.NORMAL
        if job.is_idle or (theirs.priority > job.priority and not is_shut_out):
            return False
        if not is_own_key:
            return not held.by_caller[caller] and held.by_tenant[theirs.caller.tenant] > held.by_tenant[tenant] + 1
        if theirs.caller != caller:
            return not held.by_caller[caller] and held.by_caller[theirs.caller] > 1
        return not held.by_job[job] and held.by_job[theirs] > 1

    def cost(other: Sequence) -> tuple[int, ...]:
        theirs = other.job
        between_keys = min(theirs.priority, job.priority), -held.by_tenant[theirs.caller.tenant]
        return *between_keys, theirs.priority, -held.by_caller[theirs.caller], -held.by_job[theirs], len(other.tokens)

    unwanted = [each for each in sequences if each.listener.is_behind or (each.job.is_idle and not job.is_idle)]
    victim = min(unwanted or filter(yields, sequences), key=cost, default=None)
    return victim or _overtaken(waiter, running, held)


def _overtaken(waiter: Sequence, running: Running, held: Holdings) -> Sequence | None:
    """Prompts are read one at a time, so long ones behind the oldest only keep their slots from short ones."""
    job = waiter.job
    prefills = [(slot, sequence) for slot, sequence in running if sequence.phase is Phase.PREFILL]
    prefills.sort(key=lambda prefill: prefill[1].submitted_at)
    num_unread = {
        sequence: len(sequence.tokens) - max(len(slot.tokens), slot.fork)
        for slot, sequence in prefills[1:]
        if sequence.job.priority == job.priority
        and not (held.by_job[job] if sequence.job.caller == job.caller else held.by_tenant[job.caller.tenant])
    }
    longest = max(num_unread, key=num_unread.__getitem__, default=None)
    is_far_longer = longest and num_unread[longest] > len(waiter.tokens) * _OVERTAKE_FACTOR + _OVERTAKE_MARGIN
    return longest if is_far_longer else None


def choose_for_cells(running: Iterable[Sequence]) -> Sequence:
    """Who waits when the running sequences have outgrown the pool: the latest of the key that holds the most."""
    sequences = list(running)
    num_tokens: Counter[str] = Counter()
    for sequence in sequences:
        num_tokens[sequence.job.caller.tenant] += len(sequence.tokens)

    def cost(each: Sequence) -> tuple[float, ...]:
        job = each.job
        is_wanted = not (each.listener.is_behind or job.is_idle)
        return is_wanted, -num_tokens[job.caller.tenant], job.priority, -each.submitted_at

    return min(reversed(sequences), key=cost)
