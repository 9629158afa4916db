"""Open requests outlive their backend."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from evenstream import Client, EvenstreamError
from evenstream.v1 import inference_pb2 as pb
from tests.soak.workload import ask, check_dictation, check_story, dictation, story
from tests.support.servers import Server, is_gone, run_first
from tests.support.tiny_models import write_tiny_model

NUM_TOKENS, NUM_LINES, NUM_ROLLS = 70, 12, 40
ROLLS = {"type": "array", "items": {"enum": [1, 2, 3, 4, 5, 6]}, "minItems": NUM_ROLLS, "maxItems": NUM_ROLLS}
TOOL = {"name": "record", "parameters": {"type": "object", "properties": {"rolls": ROLLS}, "required": ["rolls"]}}
CALL = {
    "model": "any",
    "messages": [{"role": "user", "content": "Roll the dice."}],
    "tools": [{"type": "function", "function": TOOL}],
    "tool_choice": {"type": "function", "function": {"name": "record"}},
    "stream": True,
}


def long_request(num_tokens):
    return pb.GenerateRequest(prompt="Once upon a time", max_tokens=num_tokens, ignore_eos=True, temperature=0)


def wait_until_writing(server, num_choices):
    def all_have_begun():
        return sum(slot.completion_tokens >= 3 for slot in server.busy_slots()) == num_choices

    server.wait_until(all_have_begun, f"{num_choices} choices were being written")


@pytest.fixture(scope="module")
def crash():
    """One request of each kind, all in the middle of their output when one kill -9 comes."""
    with Server("serve", "--parallel", 8, "--max-context", 1024) as server, ThreadPoolExecutor(6) as pool:
        server.wait_until_ready()
        call = pool.submit(ask, server.http, CALL)  # First, since its prompt is the longest.
        wait_until_writing(server, 1)
        replies = SimpleNamespace(
            server=server,
            call=call,
            streamed=pool.submit(ask, server.http, story(NUM_TOKENS, stream=True)),
            plain=pool.submit(ask, server.http, story(NUM_TOKENS)),
            two=pool.submit(ask, server.http, story(NUM_TOKENS, stream=True, n=2)),
            document=pool.submit(ask, server.http, dictation("line", NUM_LINES, stream=True)),
            rpc=pool.submit(list, server.grpc.generate(long_request(NUM_TOKENS))),
        )
        wait_until_writing(server, 7)
        server.kill_backend()
        pool.shutdown()
        yield replies


@pytest.mark.parametrize("kind", ["streamed", "plain", "two"])
def test_text_is_neither_lost_nor_repeated(crash, kind):
    check_story(getattr(crash, kind).result(), NUM_TOKENS)


def test_usage_is_that_of_an_unbroken_request(crash):
    usage, unbroken = crash.streamed.result().usage, ask(crash.server.http, story(1)).usage
    assert usage["prompt_tokens"] == unbroken["prompt_tokens"]
    assert usage["total_tokens"] == unbroken["prompt_tokens"] + NUM_TOKENS
    assert usage["prompt_tokens_details"]["cached_tokens"] <= usage["prompt_tokens"]


def test_forced_text_arrives_byte_for_byte(crash):
    check_dictation(crash.document.result(), "line", NUM_LINES)


def test_a_tool_call_stays_one_whole_call(crash):
    (choice,) = crash.call.result().choices
    assert {delta["index"] for delta in choice.calls} == {0}
    assert [delta["function"]["name"] for delta in choice.calls if delta.get("id")] == ["record"]
    arguments = json.loads("".join(delta["function"].get("arguments", "") for delta in choice.calls))
    assert len(arguments["rolls"]) == NUM_ROLLS


def test_the_grpc_client_yields_one_unbroken_stream(crash):
    events = crash.rpc.result()
    kinds = [event.WhichOneof("event") for event in events]
    assert (kinds[0], kinds.count("accepted"), kinds[-1], kinds.count("finished")) == ("accepted", 1, "finished", 1)
    token_ids = [token for event in events for token in event.delta.token_ids]
    assert len(token_ids) == events[-1].finished.usage.completion_tokens == NUM_TOKENS
    assert "".join(event.delta.text for event in events) == crash.server.grpc.detokenize(token_ids)


def test_a_stream_moves_to_another_replica(start_server):
    replicas = [start_server("--parallel", 1, "--max-context", 256, command="backend", wait=False) for _ in range(2)]
    gateway = start_server(
        *(f"--backend={each.wait_until_ready().grpc_target}" for each in replicas), command="gateway"
    )
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(ask, gateway.http, story(NUM_TOKENS, stream=True))
        first = gateway.wait_until(
            lambda: next((each for each in replicas if each.status().totals.completion_tokens >= 5), None), "it began"
        )
        first.send(signal.SIGKILL)
        check_story(reply.result(), NUM_TOKENS)
    (second,) = set(replicas) - {first}
    assert 0 < second.status().totals.completion_tokens <= NUM_TOKENS


def test_a_stream_never_resumes_on_other_weights(start_server, tmp_path):
    """The file is swapped under a running server, so the restarted backend has the same name and other weights."""
    path = write_tiny_model(tmp_path / "tiny.gguf", "attention", seed=1)
    other = write_tiny_model(tmp_path / "other.gguf", "attention", seed=2)
    server = start_server("--model", path, "--parallel", 2)
    body = {"model": "any", "prompt": "Once", "max_tokens": 4000, "temperature": 0, "n": 16, "stream": True}
    request = long_request(4000)
    request.n = 16  # The tiny model is quick, and the request must still be open at the kill.
    with server.http.stream("POST", "/v1/completions", json=body) as response, Client(server.grpc_target) as client:
        events = client.generate(request)
        next(events)
        other.replace(path)
        server.kill_backend()
        last = [line for line in response.iter_lines() if line.startswith("data: {")][-1]
        assert json.loads(last.removeprefix("data: "))["error"]["code"] == "model_changed"
        with pytest.raises(EvenstreamError) as caught:
            list(events)
        assert caught.value.code == "model_changed"


def test_a_frozen_backend_is_replaced_and_its_stream_goes_on(start_server):
    server = start_server("--parallel", 1, "--max-context", 256)
    frozen = server.backend_pid()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(ask, server.http, story(NUM_TOKENS, stream=True))
        wait_until_writing(server, 1)
        os.kill(frozen, signal.SIGSTOP)
        check_story(reply.result(), NUM_TOKENS)
    assert is_gone(frozen)
    assert "stopped answering health checks" in server.log


POISON = """
import asyncio, os
from evenstream_backend.rpc.generation import Generation
generate = Generation.generate

async def poisoned(self, message, *arguments):
    await asyncio.sleep(0.3)
    if message.prompt == "poison":
        os._exit(1)
    await asyncio.sleep(0.4)  # Nobody gains a token while the poison is in the backend.
    await generate(self, message, *arguments)

Generation.generate = poisoned
"""


def test_a_request_that_kills_the_backend_each_time_fails_alone(start_server, tmp_path):
    model = write_tiny_model(tmp_path / "tiny.gguf", "attention")
    server = start_server("--model", model, "--parallel", 8, "--backend-wait-s", 120, env=run_first(tmp_path, POISON))

    def complete(prompt):
        body = {"prompt": prompt, "max_tokens": 50, "ignore_eos": True, "stream": True}
        reply = server.http.post("/v1/completions", json=body | {"stream_options": {"include_usage": True}})
        last = json.loads([line for line in reply.text.splitlines() if "{" in line][-1].removeprefix("data: "))
        return last["error"]["code"] if "error" in last else last["usage"]["completion_tokens"]

    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(complete, ["poison", *"abcdefg"]))
    assert outcomes == ["resume_failed", *[50] * 7]
