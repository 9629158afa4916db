"""Whatever a caller sends, the answer is a reply or a 4xx with the error object."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from evenstream.errors import BadRequest
from evenstream.limits import MAX_CHOICES
from tests.support.fake_backend import say_words
from tests.support.odd_requests import GOOD_REQUESTS, odd_requests

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


def check_n_and_say_words(request):
    return say_words(request) if 0 <= request.n <= MAX_CHOICES else [BadRequest("n is out of range.", field="n")]


def assert_handled(response):
    if response.status_code != 200:
        assert 400 <= response.status_code < 500, response.text
        error = response.json()["error"]
        assert error.strip() if response.url.path.startswith("/api/") else error["message"]


@pytest.mark.parametrize("path", GOOD_REQUESTS)
def test_the_requests_that_are_made_odd_are_good(shared_rig, path):
    assert {shared_rig.post(path, body).status_code for body in GOOD_REQUESTS[path]} == {200}


@pytest.mark.parametrize("path", GOOD_REQUESTS)
@settings(SEEDED, max_examples=100)
@given(data=st.data())
def test_odd_values(shared_rig, path, data):
    shared_rig.backend.default_script = check_n_and_say_words
    assert_handled(shared_rig.post(path, data.draw(odd_requests(path))))


@SEEDED
@given(
    method=st.sampled_from(["GET", "POST", "PUT", "DELETE", "OPTIONS"]),
    path=st.sampled_from([*GOOD_REQUESTS, "/v1/models", "/v1/models/%ff%00", "/status", "/health", "/docs", "/%0a"]),
    body=st.binary(max_size=20),
)
def test_any_bytes_on_any_route(shared_rig, method, path, body):
    assert_handled(shared_rig.http.request(method, path, content=body))
