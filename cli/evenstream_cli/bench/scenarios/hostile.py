"""One caller asks for all that it can, while a bystander streams and a newcomer asks short questions.

They differ in `user`, and in key if EVENSTREAM_BENCH_HOSTILE_KEY and EVENSTREAM_BENCH_NEWCOMER_KEY are set.
Each burst that hurts is named on stderr.
"""

import asyncio
import json
import logging
import os
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from copy import copy
from dataclasses import replace
from itertools import chain, islice
from time import perf_counter

import httpx

from evenstream_cli.bench.bursts import Burst, generated_burst, known_bursts
from evenstream_cli.bench.client import Json, Reply, connect, one_line
from evenstream_cli.bench.errors import TrialFailed
from evenstream_cli.bench.scenarios.base import Figure, Figures, scenario
from evenstream_cli.bench.target import Target
from evenstream_cli.bench.trial import Trial

logger = logging.getLogger(__name__)

NUM_GENERATED = 500
MOST_GAP_RATIO = 3
FIRST_TOKEN_S = 2.0
IDLE_S = 0.5
_CALM_S = 5
_KNOWN_PATIENCE_S = 4
_GIVE_UP_S = 20
_CHUNK_BYTES = 2**18


@scenario(
    rounds=1,
    by_default=False,
    num_requests=Figure("Hostile requests"),
    num_accepted=Figure("Of those, accepted"),
    num_failed=Figure("Of those, answered with a server error"),
    num_cut=Figure("The bystander's streams that were cut"),
    calm_gap_ms=Figure("Its worst gap, undisturbed", "ms"),
    worst_gap_ms=Figure("Its worst gap beside them", "ms", "lower"),
    first_token_s=Figure("A newcomer's slowest first token", "seconds", "lower"),
    num_harmful=Figure("Bursts that hurt either"),
)
async def hostile(trial: Trial) -> Figures:
    generated = _up_to(trial.scaled(NUM_GENERATED), await _generated(trial))
    bursts = chain(
        ((burst, _KNOWN_PATIENCE_S) for burst in known_bursts()),
        ((burst, trial.random.choice([0.05, 0.3, 1, 2])) for burst in generated),
    )
    statuses: list[int | None] = []
    gaps_s, waits_s, num_harmful = [], [], 0
    async with _keyed(trial, "HOSTILE") as greedy, _keyed(trial, "NEWCOMER") as newcomer, _bystander(trial) as streams:
        await trial.pause(_CALM_S)
        calm_gap_s = _worst_gap_s(streams, 0)
        if not any(stream.pieces for stream in streams):
            raise TrialFailed("the bystander's stream did not start")
        for burst, patience_s in bursts:
            async with _sending(greedy, burst, statuses) as (started_at, requests):
                await asyncio.wait(requests, timeout=patience_s * trial.scale.time / 2)
                question = asyncio.create_task(_first_token_s(newcomer))
                await asyncio.wait(requests, timeout=patience_s * trial.scale.time / 2)
                if patience_s == _KNOWN_PATIENCE_S:  # A hang-up must not be what lets the newcomer in.
                    await question
            waits_s.append(await question)
            gaps_s.append(_worst_gap_s(streams, started_at))
            if gaps_s[-1] > MOST_GAP_RATIO * calm_gap_s or waits_s[-1] > FIRST_TOKEN_S:
                num_harmful += 1
                logger.warning("%s: a gap of %.2f s, a first token after %.2f s", burst.name, gaps_s[-1], waits_s[-1])
    return {
        "num_requests": len(statuses),
        "num_accepted": statuses.count(httpx.codes.OK),
        "num_failed": sum(httpx.codes.is_server_error(status or 0) for status in statuses),
        "num_cut": sum(stream.is_cut for stream in streams),
        "calm_gap_ms": 1000 * calm_gap_s,
        "worst_gap_ms": 1000 * max(gaps_s),
        "first_token_s": max(waits_s),
        "num_harmful": num_harmful,
    }


@scenario(
    rounds=1,
    by_default=False,
    needs_pid=True,
    work_s=Figure("Most work after a hostile caller hangs up", "seconds", "lower"),
    num_slow=Figure(f"Bursts with over {IDLE_S} s of it"),
    growth_mb=Figure("Most memory that they added", "MB", "lower"),
)
async def hostile_hangup(trial: Trial) -> Figures:
    before_mb = most_mb = trial.processes.proportional_mb()
    work_s = []
    for burst in chain(known_bursts(), islice(await _generated(trial), trial.scaled(NUM_GENERATED // 10))):
        async with _sending(trial, burst, []) as (_, requests):
            for _ in range(trial.random.choice([1, 4, 20])):
                await asyncio.wait(requests, timeout=0.1 * trial.scale.time)
                most_mb = max(most_mb, trial.processes.proportional_mb())
        work_s.append(await trial.processes.wait_until_idle(_GIVE_UP_S))
        if work_s[-1] > IDLE_S:
            logger.warning("%s: %.2f s of work after the hang-up", burst.name, work_s[-1])
    return {"work_s": max(work_s), "num_slow": sum(each > IDLE_S for each in work_s), "growth_mb": most_mb - before_mb}


async def _generated(trial: Trial) -> Iterator[Burst]:
    openapi: Json = {}
    with suppress(httpx.HTTPError, ValueError):  # A server that does not describe itself gets the costly chats alone.
        openapi = (await trial.http.get("/openapi.json", timeout=_GIVE_UP_S)).json()
    return iter(lambda: generated_burst(openapi, trial.random), None)


def _up_to(num_requests: int, bursts: Iterable[Burst]) -> Iterator[Burst]:
    for burst in bursts:
        yield burst
        if (num_requests := num_requests - len(burst.bodies)) <= 0:
            return


@asynccontextmanager
async def _keyed(trial: Trial, role: str) -> AsyncIterator[Trial]:
    """The same trial, under the key of another caller if there is one."""
    other = copy(trial)
    if not (key := os.environ.get(f"EVENSTREAM_BENCH_{role}_KEY")):
        yield other
        return
    async with connect(Target(role, str(trial.http.base_url), api_key=key)) as other.http:
        yield other


@asynccontextmanager
async def _bystander(trial: Trial) -> AsyncIterator[list[Reply]]:
    """Streams one story after another. Each is short, so that depth does not change its pace."""
    streams: list[Reply] = []
    story = trial.endless_story() | {"max_tokens": 600, "user": "bystander"}

    async def listen() -> None:
        while True:
            call = trial.send(story)
            streams.append(call.reply)
            if (await call.result()).is_cut:
                await trial.pause(1)

    listening = asyncio.create_task(listen())
    try:
        yield streams
    finally:
        listening.cancel()
        await trial.hang_up_all()


def _worst_gap_s(streams: list[Reply], since: float) -> float:
    """A stream that is still open has been silent since its last token."""
    until_now = (replace(stream, ended_at=stream.ended_at or perf_counter()) for stream in streams)
    return max((gap_s for stream in until_now for gap_s in stream.gaps_s(since)), default=0)


async def _first_token_s(trial: Trial) -> float:
    call = trial.send(trial.chat("Name a river.", max_tokens=2, temperature=0, user="newcomer"))
    with suppress(TimeoutError):
        await asyncio.wait_for(call.began(), _GIVE_UP_S * trial.scale.time)
    reply = await call.hang_up()
    return reply.first_token_s if reply.pieces else _GIVE_UP_S


@asynccontextmanager
async def _sending(
    trial: Trial, burst: Burst, statuses: list[int | None]
) -> AsyncIterator[tuple[float, list[asyncio.Task[None]]]]:
    """Gives the time of sending and the requests. Leaving the block hangs up on them."""
    model = {"model": trial.chat("")["model"]}
    distinct = {id(body): body for body in burst.bodies}
    encoded = {key: json.dumps(model | body, ensure_ascii=False).encode() for key, body in distinct.items()}
    await trial.pause(0.15)  # Making the bodies held up our own reading, which must not count as a gap.
    requests = [asyncio.create_task(_post(trial, burst, encoded[id(body)], statuses)) for body in burst.bodies]
    try:
        yield perf_counter(), requests
    finally:
        while sum(request.cancel() for request in requests):  # A cancel can be swallowed while httpx connects.
            await asyncio.wait(requests, timeout=0.05)


async def _post(trial: Trial, burst: Burst, body: bytes, statuses: list[int | None]) -> None:
    async def chunks() -> AsyncIterator[bytes]:
        for start in range(0, len(body), _CHUNK_BYTES):
            yield body[start : start + _CHUNK_BYTES]

    headers = {"content-type": "application/json", "content-length": str(len(body))}
    status = None
    try:
        async with trial.http.stream("POST", burst.path, content=chunks(), headers=headers, timeout=None) as response:
            status = response.status_code
            if response.is_server_error:
                logger.warning("%s: status %d, %s", burst.name, status, one_line(await response.aread()))
            else:
                async for _ in response.aiter_raw():
                    pass
    except httpx.HTTPError:
        pass  # A server may refuse a body by closing the connection.
    finally:
        statuses.append(status)
