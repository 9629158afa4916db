"""The hostile scenario reaches every field that a server describes, and notices a server that it hurts."""

import json
from random import Random

import pytest

from evenstream_cli.bench.bursts import Burst, generated_burst
from evenstream_cli.bench.runner import Plan, measure
from evenstream_cli.bench.scenarios import hostile, select
from evenstream_cli.bench.target import Target
from evenstream_cli.bench.trial import Scale

FIELDS = {
    "prompt": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "count": {"type": "integer", "maximum": 3},
    "notes": {"type": "array", "items": {"$ref": "#/components/schemas/Note"}},
}
OPENAPI = {
    "paths": {
        "/tokenize": {"post": {"requestBody": {"content": {"application/json": {"schema": {"properties": FIELDS}}}}}}
    },
    "components": {"schemas": {"Note": {"type": "object", "properties": {"kind": {"enum": ["a"]}}}}},
}


def test_generated_requests_are_seeded_and_push_each_described_field_to_its_limit():
    def bodies():
        random = Random(1)
        bursts = (generated_burst(OPENAPI, random) for _ in range(100))
        return [burst.bodies[0] for burst in bursts if burst.path == "/tokenize"]

    made = bodies()
    assert made == bodies()
    assert max(len(body["prompt"]) for body in made) > 1_000_000
    assert max(body.get("count", 0) for body in made) == 3
    notes = max((body.get("notes", []) for body in made), key=len)
    assert len(notes) > 100
    assert json.dumps(notes[0]) == '{"kind": "a"}'


@pytest.mark.parametrize("is_faulty", [False, True])
async def test_a_server_that_cuts_the_bystander_is_told_from_one_that_does_not(fake, monkeypatch, is_faulty):
    body = {"messages": [{"role": "user", "content": "Hi"}], "user": "greedy"}
    burst = Burst("two chats", "/v1/chat/completions", [body] * 2)
    monkeypatch.setattr(hostile, "known_bursts", lambda: [burst])
    monkeypatch.setattr(hostile, "NUM_GENERATED", 4)

    async def generated(trial):
        return iter([burst] * 9)

    monkeypatch.setattr(hostile, "_generated", generated)
    server = fake(one_stream_only=is_faulty)
    plan = Plan(select(["hostile"]), 7, Scale(1, 0.2), 60)

    [sample] = (await measure([Target("fake", server.url)], plan, lambda run: None)).samples

    assert sample.figures["num_requests"] == 6
    assert (sample.figures["num_cut"] > 0) == is_faulty
    assert {body.get("user") for body in server.bodies} >= {"greedy", "bystander", "newcomer"}
