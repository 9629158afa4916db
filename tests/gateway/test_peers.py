"""What the clients of llama-server and the evaluation harnesses expect."""

import pytest

from evenstream.v1 import inference_pb2 as pb
from tests.gateway.rig import events_of
from tests.support.fake_backend import accepted, delta, finished


@pytest.mark.parametrize("streams", [False, True])
def test_timings(gateway, streams):
    ending = finished(completion_tokens=6, timings=pb.Timings(prompt_ms=40, generation_ms=100))
    gateway.backend.scripts = [[accepted(), delta("a"), ending]]
    response = gateway.chat(stream=streams)
    timings = (events_of(response.text)[-1] if streams else response.json())["timings"]
    assert (timings["cache_n"], timings["prompt_n"], timings["prompt_per_second"]) == (3, 4, 100)
    assert (timings["predicted_n"], timings["predicted_per_second"]) == (6, 50)


@pytest.mark.parametrize(("asks", "expected"), [(False, []), (True, [(7, 3, 5), (7, 3, 7)])])
def test_progress_runs_until_the_first_token(gateway, asks, expected):
    progress = pb.GenerateResponse(progress=pb.Progress(prompt_tokens_read=5, cached_tokens=3))
    gateway.backend.scripts = [[accepted(), progress, delta("a", cached_tokens=3), progress, delta("b"), finished()]]
    reports = [
        event.get("prompt_progress") for event in events_of(gateway.chat(stream=True, return_progress=asks).text)
    ]
    assert [(one["total"], one["cache"], one["processed"]) for one in reports if one] == expected


@pytest.mark.parametrize(("path", "hint"), [("/completion", "/v1/completions"), ("/apply-template", "/detokenize")])
def test_a_missing_route_names_its_replacement(gateway, path, hint):
    response = gateway.post(path, {})
    assert (response.status_code, hint in response.json()["error"]["message"]) == (404, True)
