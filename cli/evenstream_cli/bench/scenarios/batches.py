"""What a batch costs the people who chat beside it, and what it gets done alone."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from statistics import median
from time import perf_counter
from typing import Any

import httpx

from evenstream_cli.bench.client import Json, one_line
from evenstream_cli.bench.errors import TrialFailed
from evenstream_cli.bench.scenarios.base import Figure, Figures, scenario
from evenstream_cli.bench.trial import Trial, require_whole

NUM_REQUESTS = 64
NUM_LONG_REQUESTS = 500
NUM_CHATS = 7
ANSWER_TOKENS = 64

_CHAT = "/v1/chat/completions"
_POLL_S = 0.1


@scenario(
    by_default=False,
    idle_first_token_s=Figure("First token on an idle server", "seconds", "lower"),
    first_token_s=Figure("First token beside a batch", "seconds", "lower"),
    slowdown=Figure("First token beside a batch, to an idle server's", "x", "lower"),
    batch=Figure("A batch alone", "tokens/s", "higher"),
    share=Figure("A batch alone, to eight callers' throughput", "%", "higher"),
)
async def beside_batch(trial: Trial) -> Figures:
    num_tokens = NUM_REQUESTS * trial.scaled(ANSWER_TOKENS)
    started = perf_counter()
    async with _batch(trial, NUM_REQUESTS) as path:
        await _wait_for(trial, path, NUM_REQUESTS)
    batch_s, started = perf_counter() - started, perf_counter()
    for reply in await trial.gather(_stories(trial, NUM_REQUESTS), at_once=8):
        require_whole(reply)
    callers_s = perf_counter() - started

    idle_s = await _first_token_s(trial)
    async with _batch(trial, NUM_LONG_REQUESTS) as path:
        await _wait_for(trial, path, 1)
        beside_s = await _first_token_s(trial)
        if (await _call(trial, "GET", path))["status"] != "in_progress":
            raise TrialFailed("the batch ended before the chats did")
    return {
        "idle_first_token_s": idle_s,
        "first_token_s": beside_s,
        "slowdown": beside_s / idle_s,
        "batch": num_tokens / batch_s,
        "share": 100 * callers_s / batch_s,
    }


def _stories(trial: Trial, count: int) -> list[Json]:
    return [trial.story(ANSWER_TOKENS, stream=False) for _ in range(count)]


async def _first_token_s(trial: Trial) -> float:
    times_s = []
    for _ in range(NUM_CHATS):
        await trial.pause(trial.random.uniform(0.2, 0.5))
        times_s.append((await trial.ask(trial.story(8))).first_token_s)
    return median(times_s)


@asynccontextmanager
async def _batch(trial: Trial, num_requests: int) -> AsyncIterator[str]:
    """Gives its path. Whatever is left of it is cancelled, so that it does not run into the next trial."""
    bodies = enumerate(_stories(trial, num_requests))
    lines = (json.dumps({"custom_id": str(n), "method": "POST", "url": _CHAT, "body": body}) for n, body in bodies)
    form = {"purpose": (None, "batch"), "file": ("bench.jsonl", "\n".join(lines))}
    file = await _call(trial, "POST", "/v1/files", files=form)
    request = {"input_file_id": file["id"], "endpoint": _CHAT, "completion_window": "24h"}
    path = f"/v1/batches/{(await _call(trial, 'POST', '/v1/batches', json=request))['id']}"
    try:
        yield path
    finally:
        with suppress(httpx.HTTPError):
            await trial.http.post(f"{path}/cancel")


async def _wait_for(trial: Trial, path: str, num_results: int) -> None:
    while (counts := (await _call(trial, "GET", path))["request_counts"])["completed"] < num_results:
        if counts["failed"]:
            raise TrialFailed("a line of the batch failed")
        await asyncio.sleep(_POLL_S)


async def _call(trial: Trial, method: str, path: str, **options: Any) -> Json:
    try:
        reply: Json = (await trial.http.request(method, path, **options)).raise_for_status().json()
    except (httpx.HTTPError, ValueError) as error:
        raise TrialFailed(one_line(f"no batches: {error}")) from None
    return reply
