"""Keys, usage and batches with real processes, the starter model and real clients."""

import contextlib
import json
import signal
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
from openai import OpenAI

from evenstream import Client
from evenstream.errors import Overloaded, Unauthenticated
from evenstream.v1 import inference_pb2 as pb
from tests.support.servers import wait_until

HI = [{"role": "user", "content": "Hi"}]
SMALL = "--parallel", 10, "--max-context", 1024


def sdk(server, key):
    return OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def usage_by_key(server, key):
    return {row["key"]: row for row in server.http.get("/usage", headers={"x-api-key": key}).json()["data"]}


def generate(server, key, text="Once upon a time"):
    """Straight to the backend."""
    with Client(server.grpc_target, api_key=key) as client:
        return list(client.generate(pb.GenerateRequest(prompt=text, max_tokens=3, ignore_eos=True)))[-1].finished.usage


def test_keys_change_under_streams_and_hold_on_both_ports(start_server, add_key, key_file, cli):
    admin, ann = add_key("root", "--admin"), add_key("ann", "--group", "agents")
    server = start_server(*SMALL, "--api-key-file", key_file)
    client, options = sdk(server, admin), {"stream": True, "extra_body": {"ignore_eos": True}}
    streams = [client.chat.completions.create(model="", messages=HI, max_tokens=40, **options) for _ in range(8)]
    bo = add_key("bo", "--group", "agents", "--tokens-per-day", 10)
    shared = "Follow each of the team's rules. " * 8
    assert generate(server, ann, shared).cached_tokens == 0
    cli("keys", "remove", "ann", "--api-key-file", key_file)
    assert server.http.get("/v1/models", headers={"x-api-key": ann}).status_code == 401
    with pytest.raises(Unauthenticated):
        generate(server, ann)
    assert [list(stream)[-1].choices[0].finish_reason for stream in streams] == ["length"] * 8

    spent = generate(server, bo, shared)
    assert spent.cached_tokens > spent.prompt_tokens / 2
    assert generate(server, admin, shared).cached_tokens == 0
    with pytest.raises(Overloaded, match="resets at"):
        generate(server, bo)
    wait_until(lambda: usage_by_key(server, admin)["root"]["requests"] >= 9)
    used = usage_by_key(server, admin)
    assert {name: (row["requests"], row["completion_tokens"]) for name, row in used.items()} == {
        "root": (9, 8 * 40 + 3),
        "ann": (1, 3),
        "bo": (1, 3),
    }
    assert used["bo"]["cached_tokens"] == spent.cached_tokens
    assert "key=root" in server.log
    assert not any(secret in server.log for secret in (admin, ann, bo))


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("size", [1000])
def test_usage_is_what_was_generated_despite_hang_ups_and_a_killed_backend(start_server, add_key, key_file, size):
    keys = [add_key(f"user{number}", "--admin") for number in range(5)]
    server = start_server(*SMALL, "--api-key-file", key_file)
    clients, seen = [sdk(server, key) for key in keys], defaultdict(Counter)

    def ask(number):
        hangs_up = number % 5 < 2 and number % 30 > 1  # A third, all from two keys, so that three can be exact.
        options = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
        max_tokens = 500 if hangs_up else 60 if number == size // 2 + 2 else 6
        with clients[number % 5].chat.completions.create(
            model="", messages=HI, max_tokens=max_tokens, **options
        ) as stream:
            next(chunk for chunk in stream if chunk.choices[0].delta.content)
            if max_tokens == 60:
                server.kill_backend()
            if hangs_up:
                return Counter(completion_tokens=1, hang_ups=1)
            usage = list(stream)[-1].usage
        return Counter(prompt_tokens=usage.prompt_tokens, completion_tokens=usage.completion_tokens)

    with ThreadPoolExecutor(8) as pool:
        for number, counts in enumerate(pool.map(ask, range(size))):
            seen[f"user{number % 5}"].update(counts)

    used = usage_by_key(server, keys[0])
    for name, counts in seen.items():
        assert (used[name]["requests"], used[name]["prompt_tokens"]) == (size // 5, seen["user4"]["prompt_tokens"])
        unseen = used[name]["completion_tokens"] - counts["completion_tokens"]
        assert 0 <= unseen <= 499 * counts["hang_ups"]
    assert used["user2"]["completion_tokens"] == 6 * (size // 5 - 1) + 60


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("size", [500])
def test_a_batch_outlives_two_kills_of_the_whole_server(start_server, add_key, key_file, tmp_path, size):
    key, flags = add_key("ann"), (*SMALL, "--api-key-file", key_file, "--state-dir", tmp_path)
    server = start_server(*flags)
    client, url = sdk(server, key), "/v1/chat/completions"
    body = {"messages": HI, "max_tokens": 4, "ignore_eos": True}
    lines = [json.dumps({"custom_id": str(n), "method": "POST", "url": url, "body": body}) for n in range(size)]
    file = client.files.create(file="\n".join(lines).encode(), purpose="batch")
    batch_id = client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h").id

    def has_answered(count):
        return client.batches.retrieve(batch_id).request_counts.completed >= count

    for num_done in 1, size // 3:
        wait_until(partial(has_answered, num_done), timeout_s=600)
        backends = psutil.Process(server.pid).children(recursive=True)
        server.send(signal.SIGKILL)
        for backend in backends:
            with contextlib.suppress(psutil.NoSuchProcess):
                backend.kill()
        server.wait()
        server = start_server(*flags)
        client = sdk(server, key)

    batch = wait_until(lambda: (now := client.batches.retrieve(batch_id)).completed_at and now, timeout_s=600)
    results = [json.loads(line) for line in client.files.content(batch.output_file_id).content.splitlines()]
    assert [result["custom_id"] for result in results] == [str(number) for number in range(size)]
    assert {result["response"]["body"]["usage"]["completion_tokens"] for result in results} == {4}
    assert batch.error_file_id is None
