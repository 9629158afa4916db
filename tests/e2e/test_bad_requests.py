"""Bad requests through the gateway to the real backend: a 4xx in the caller's terms, and nobody else suffers."""

import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.odd_requests import GOOD_REQUESTS, odd_requests

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
BAD_SCHEMA = {"type": "object", "properties": {"a": {"type": "strng"}}}


def post(server, path, body):
    return server.http.post(path, content=json.dumps(body))


def tool(parameters):
    return {"type": "function", "function": {"name": "f", "parameters": parameters, "strict": True}}


REFUSALS = [
    (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
    (CHAT, {"temperature": 3}, "temperature"),
    (CHAT, {"repeat_penalty": 0}, "repeat_penalty"),
    (CHAT, {"n": 0}, "n"),
    (CHAT, {"n": 2**31 - 1}, "n"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
    (CHAT, {"tools": [tool(BAD_SCHEMA)]}, "tools[0].function.parameters.properties.a.type"),
    (CHAT, {"tools": [tool({})], "tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
    (
        CHAT,
        {"response_format": {"type": "json_object", "schema": BAD_SCHEMA}},
        "response_format.schema.properties.a.type",
    ),
    (CHAT, {"response_format": {"type": "choices", "choices": []}}, "response_format.choices"),
    (CHAT, {"guided_regex": "("}, "guided_regex"),
    (CHAT, {"grammar": "root ::= missing"}, "grammar"),
    ("/v1/completions", {"prompt": "a", "logprobs": 21}, "logprobs"),
    ("/v1/completions", {"prompt": ["a", [10**6]]}, "prompt[1]"),
    ("/detokenize", {"tokens": [5, -1]}, "tokens"),
]


@pytest.mark.parametrize(("path", "fields", "field"), REFUSALS, ids=[field for *_, field in REFUSALS])
def test_the_backends_refusal_names_the_field_as_it_was_sent(server, path, fields, field):
    response = post(server, path, (HELLO if path == CHAT else {}) | fields | {"stream": True})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, field)
    assert field in error["message"]


@pytest.mark.parametrize("num_words", [5_000, 700_000])
def test_a_prompt_over_the_context_is_refused_with_the_limit(server, num_words):
    response = post(server, CHAT, {"messages": [{"role": "user", "content": "pebble " * num_words}]})
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert "4096" in error["message"].replace(",", "")


def test_messages_words_an_overflow_as_anthropic_does(server):
    response = post(server, "/v1/messages", {"messages": [{"role": "user", "content": "pebble " * 5_000}]})
    assert re.fullmatch(r"prompt is too long: \d{4,} tokens > 4096 maximum", response.json()["error"]["message"])


@pytest.mark.parametrize("path", GOOD_REQUESTS)
def test_odd_values_cause_no_server_error_and_no_crash(server, path):
    backend_pid = server.backend_pid()
    short = {"max_completion_tokens": 1, "options": {"num_predict": 1}}
    assert {post(server, path, body | short).status_code for body in GOOD_REQUESTS[path]} == {200}

    @settings(derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck))
    @given(data=st.data())
    def check(data):
        response = post(server, path, data.draw(odd_requests(path)) | short)
        assert response.status_code in (200, 400), response.text
        assert ('{"error":' in response.text) == (response.status_code == 400), response.text

    check()
    assert server.backend_pid() == backend_pid
