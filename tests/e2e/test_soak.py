"""Short runs of the trials in scripts/soak. Only its long runs can tell a leak of memory from noise."""

import math

from tests.soak import trials


def test_every_request_survives_kills_at_random_moments(start_server):
    trials.kills(start_server(*trials.FLAGS), num_kills=2, num_streams=4, seed=1)


def test_hang_ups_leak_nothing_and_spoil_no_answer(start_server):
    trials.churn(start_server(*trials.FLAGS), num_requests=60, num_connections=20, seed=1, max_memory_growth=math.inf)


def test_ten_times_the_capacity_is_refused_and_the_rest_finish(start_server):
    trials.overload(start_server("--parallel", 2, "--max-queue", 1, "--max-context", 512), num_tokens=100)
