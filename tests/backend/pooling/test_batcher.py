from concurrent.futures import Future

import numpy as np
import pytest

from evenstream.errors import Internal
from evenstream_backend.engine.model import Aborted, DecodeFailed
from evenstream_backend.engine.sequence import Caller
from evenstream_backend.pooling.batcher import Batcher, PoolingJob

POISON = [-1]


class FakePooler:
    """An input's vector is its first token."""

    max_context, max_inputs, best_batch, threads = 100, 4, 10, 1

    def __init__(self):
        self.passes, self.aborting = [], False

    def pool(self, inputs):
        if self.aborting:
            raise Aborted
        if POISON in inputs:
            raise DecodeFailed("poisoned")
        self.passes.append([tokens[0] for tokens in inputs])
        return np.array([tokens[:1] for tokens in inputs], np.float32)

    def set_aborting(self, aborting):
        self.aborting = aborting


@pytest.fixture
def batcher():
    return Batcher(FakePooler())


def submit(batcher, inputs, tenant="", **options):
    job = PoolingJob("request", inputs, Caller(tenant), Future(), **options)
    batcher.submit(job)
    return job


def run(batcher):
    while batcher.step():
        pass


def test_requests_share_passes_within_the_limits_and_get_their_own_rows(batcher):
    first, second = submit(batcher, [[1], [2]]), submit(batcher, [[3], [4], [5] * 6, [6] * 50, [7]])
    run(batcher)
    assert batcher.model.passes == [[1, 2, 3, 4], [5], [6], [7]]
    assert [job.result.result()[:, 0].tolist() for job in (first, second)] == [[1, 2], [3, 4, 5, 6, 7]]


@pytest.mark.parametrize("tenant", ["", "another"])
def test_a_query_overtakes_a_bulk_request(batcher, tenant):
    submit(batcher, [[1]] * 1000)
    batcher.step()
    query = submit(batcher, [[2]], tenant)
    batcher.step()
    assert query.result.done()


def test_idle_work_gets_no_part_of_a_pass_while_anyone_waits(batcher):
    submit(batcher, [[1]], "batch", is_idle=True)
    submit(batcher, [[2]] * 5)
    run(batcher)
    assert batcher.model.passes == [[2] * 4, [2], [1]]


def test_a_cancel_aborts_the_pass_and_drops_the_rest(batcher):
    job = submit(batcher, [[1]] * 1000)
    batcher.step()
    job.cancelled = True
    batcher.step()
    batcher.cancel(job)
    after = submit(batcher, [[2]])
    run(batcher)
    assert batcher.model.passes == [[1] * 4, [2]]
    assert after.result.done()


def test_a_failure_ends_only_its_own_request(batcher):
    guilty, other = submit(batcher, [POISON]), submit(batcher, [[2]])
    run(batcher)
    assert isinstance(guilty.result.exception(), Internal)
    assert other.result.result().tolist() == [[2]]


@pytest.mark.parametrize(("pass_s", "expected"), [(0.01, 3), (0.5, 4)])
def test_a_rush_of_quick_requests_leaves_a_core_to_the_gateway(pass_s, expected):
    model, counts = FakePooler(), []
    model.threads, model.set_threads = 4, counts.append
    batcher = Batcher(model, may_spare_a_core=True, clock=lambda: pass_s * len(model.passes))
    for _ in range(40):
        submit(batcher, [[1]])
    run(batcher)
    assert (counts[0], counts[-1]) == (4, expected)

    submit(batcher, [[1]] * 8)
    run(batcher)
    assert counts[-2:] == [4, 4]
