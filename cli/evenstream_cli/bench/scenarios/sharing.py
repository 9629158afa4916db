"""What callers do to each other."""

import asyncio
from dataclasses import dataclass
from statistics import median

from evenstream_cli.bench.client import Json, Reply
from evenstream_cli.bench.errors import TrialFailed
from evenstream_cli.bench.results import Timeline
from evenstream_cli.bench.scenarios.base import Figure, Figures, scenario
from evenstream_cli.bench.scenarios.speed import LONG_PROMPT_TOKENS
from evenstream_cli.bench.trial import Trial, require_whole

NUM_SEEDED = 40
WINDOW_S = 30
NUM_VISITS = 30
NUM_DOCUMENTS = 3
NUM_LEAVERS = 6
DOCUMENT_TOKENS = 2000

# What a person at a chat window puts up with. Someone who pastes a document expects a longer wait.
QUESTION_FIRST_TOKEN_S = 2.0
DOCUMENT_FIRST_TOKEN_S = 15.0
WORST_GAP_S = 0.5


@scenario(
    whole=Figure("Streams whole", "of 2"), first_token_s=Figure("Second stream's first token", "seconds", "lower")
)
async def pair(trial: Trial) -> Figures:
    first = await trial.start_stream(trial.story(160))
    second = await trial.send(trial.story(160)).result()
    figures: Figures = {"whole": (await first.result()).is_whole + second.is_whole}
    if second.pieces:
        figures["first_token_s"] = second.first_token_s
    return figures


@scenario(
    worst_gap_ms=Figure("Worst gap beside a long prompt", "ms", "lower", charted=True),
    median_gap_ms=Figure("Median gap", "ms"),
    newcomer_s=Figure("The long prompt's own first token", "seconds", "lower", charted=True),
    survived=Figure("Stream survived", "of 1"),
)
async def stall(trial: Trial) -> Figures:
    running = await trial.start_stream(trial.endless_story())
    await trial.pause(1)
    if not running.is_open:
        raise TrialFailed("the stream ended before the long prompt was sent")
    newcomer = await trial.ask(trial.report(LONG_PROMPT_TOKENS))
    await trial.pause(0.7)
    stream = await running.hang_up()

    trial.timeline = _timeline(stream, newcomer)
    figures = {"newcomer_s": newcomer.first_token_s, "survived": float(not stream.is_cut)}
    gaps_s = stream.gaps_s(newcomer.sent_at, newcomer.sent_at + newcomer.first_token_s)
    if gaps_s and not stream.is_cut:  # A stream that was killed has no gaps, which must not pass for even.
        figures |= {"worst_gap_ms": 1000 * max(gaps_s), "median_gap_ms": 1000 * median(gaps_s)}
    return figures


@scenario(
    first_token_s=Figure("A question behind two long prompts", "seconds", "lower", charted=True),
    whole=Figure("Long prompts answered", "of 2"),
)
async def overtake(trial: Trial) -> Figures:
    long_calls = [trial.send(trial.report(LONG_PROMPT_TOKENS)) for _ in range(2)]
    await trial.pause(0.5)
    question = await trial.ask(trial.story(8))
    long_replies = [await call.result() for call in long_calls]
    return {"first_token_s": question.first_token_s, "whole": sum(reply.is_whole for reply in long_replies)}


@scenario(rounds=1, same=Figure("Same bytes alone and under load", f"of {NUM_SEEDED}"))
async def sameness(trial: Trial) -> Figures:
    bodies = [trial.story(24) for _ in range(NUM_SEEDED)]
    alone = [require_whole(reply) for reply in await trial.gather(bodies, at_once=1)]
    trial.send(trial.report(600))
    crowded = await trial.gather(bodies, at_once=7)
    return {"same": sum(again.is_whole and again.text == once.text for once, again in zip(alone, crowded, strict=True))}


def _timeline(stream: Reply, newcomer: Reply) -> Timeline:
    def since_newcomer(at: float) -> float:
        return round(at - newcomer.sent_at, 3)

    return Timeline(
        arrivals_s=[since_newcomer(at) for at in stream.arrivals],
        newcomer_first_token_s=round(newcomer.first_token_s, 3),
        cut_at_s=since_newcomer(stream.ended_at) if stream.is_cut else None,
    )


@dataclass(frozen=True)
class Visit:
    arrives_s: float
    body: Json
    first_token_limit_s: float
    leaves_after_s: float | None


@scenario(
    goodput=Figure("Goodput under mixed load", "requests/s", "higher", charted=True),
    good=Figure("Requests within the limits", f"of {NUM_VISITS - NUM_LEAVERS}"),
    whole=Figure("Requests whole", f"of {NUM_VISITS - NUM_LEAVERS}"),
    first_token_s=Figure("Median first token", "seconds", "lower"),
    worst_gap_ms=Figure("Worst gap", "ms", "lower"),
)
async def mixed(trial: Trial) -> Figures:
    visits = plan_visits(trial)
    replies = await asyncio.gather(*(_pay(visit, trial) for visit in visits))
    stayed = [(visit, reply) for visit, reply in zip(visits, replies, strict=True) if visit.leaves_after_s is None]
    num_good = sum(is_good(reply, visit.first_token_limit_s) for visit, reply in stayed)
    whole = [reply for _, reply in stayed if reply.is_whole]
    figures = {"goodput": num_good / (WINDOW_S * trial.scale.time), "good": num_good, "whole": len(whole)}
    if len(whole) == len(stayed):  # Times of the survivors alone would flatter a server that drops requests.
        figures["first_token_s"] = median(reply.first_token_s for reply in whole)
        figures["worst_gap_ms"] = 1000 * max(map(_worst_gap_s, whole))
    return figures


def plan_visits(trial: Trial) -> list[Visit]:
    """Poisson arrivals, held to fixed counts so that every round offers about the same work."""
    random = trial.random
    documents = random.sample(range(NUM_VISITS), NUM_DOCUMENTS)
    leavers = random.sample(range(NUM_VISITS), NUM_LEAVERS)

    def plan(index: int) -> Visit:
        num_tokens = random.randint(32, 80)
        if index in documents:
            body, limit_s = trial.report(DOCUMENT_TOKENS, max_tokens=trial.scaled(num_tokens)), DOCUMENT_FIRST_TOKEN_S
        else:
            body, limit_s = trial.story(num_tokens), QUESTION_FIRST_TOKEN_S
        return Visit(random.uniform(0, WINDOW_S), body, limit_s, random.uniform(0.1, 1) if index in leavers else None)

    return [plan(index) for index in range(NUM_VISITS)]


def is_good(reply: Reply, first_token_limit_s: float) -> bool:
    return reply.is_whole and reply.first_token_s <= first_token_limit_s and _worst_gap_s(reply) <= WORST_GAP_S


def _worst_gap_s(reply: Reply) -> float:
    return max(reply.gaps_s(), default=0.0)


async def _pay(visit: Visit, trial: Trial) -> Reply:
    await trial.pause(visit.arrives_s)
    call = trial.send(visit.body)
    if visit.leaves_after_s is None:
        return await call.result()
    await trial.pause(visit.leaves_after_s)
    return await call.hang_up()
