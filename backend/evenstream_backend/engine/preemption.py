"""Decides who gives up a slot, and to whom. It is pure."""

from collections import Counter
from collections.abc import Iterable

from evenstream_backend.engine.cache.slots import Running
from evenstream_backend.engine.sequence import Phase, Sequence, SequenceGroup
from evenstream_backend.engine.waiting import Holdings
from evenstream_backend.request import Priority

_OVERTAKE_FACTOR = 4
_OVERTAKE_MARGIN = 256
"""A waiting prompt takes the slot of one that has `_OVERTAKE_FACTOR` times as much to read, and this much more."""


def choose_victim(waiter: Sequence, running: Running) -> Sequence | None:
    """The running sequence that should make way for `waiter`, if any. No rule lets it take the slot back."""
    job, held = waiter.job, Holdings(sequence for _, sequence in running)
    sequences = [sequence for _, sequence in running]

    def cost(other: Sequence) -> tuple[int, ...]:
        theirs = other.job
        between_keys = min(theirs.priority, job.priority), -held.by_tenant[theirs.caller.tenant]
        return *between_keys, theirs.priority, -held.by_caller[theirs.caller], -held.by_job[theirs], len(other.tokens)

    unwanted = [each for each in sequences if each.listener.is_behind or (each.job.is_idle and not job.is_idle)]
    victims = unwanted or [each for each in sequences if _may_take(job, each.job, held)]
    return min(victims, key=cost, default=None) or _overtaken(waiter, running, held)


def _may_take(job: SequenceGroup, other: SequenceGroup, held: Holdings) -> bool:
    """The two are compared as keys, or else as users of one key, or else as requests of one user."""
    if job.caller.tenant != other.caller.tenant:
        ours, theirs = held.by_tenant[job.caller.tenant], held.by_tenant[other.caller.tenant]
        if theirs <= 1:
            return False
        is_shut_out, is_last = not held.by_caller[job.caller], held.by_caller[other.caller] == 1
    elif job.caller != other.caller:
        ours, theirs = held.by_caller[job.caller], held.by_caller[other.caller]
        is_shut_out, is_last = not ours, theirs == 1
    else:
        ours, theirs = held.by_job[job], held.by_job[other]
        is_shut_out, is_last = not ours, theirs == 1
    if job.priority > other.priority:
        return other.priority < Priority.NORMAL or not is_last or theirs > ours
    # A high priority does not shut anyone out, but a low one has agreed to wait.
    return is_shut_out and theirs > ours + 1 and job.priority >= min(other.priority, Priority.NORMAL)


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
