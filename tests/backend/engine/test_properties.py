"""The engine under random submits, cancels, priorities and slow readers."""

import random

import pytest

from evenstream_backend.engine.drafting import NgramDrafter
from evenstream_backend.engine.engine import EngineConfig
from evenstream_backend.engine.sequence import Caller, FinishReason
from evenstream_backend.request import Priority
from tests.support.fake_engine import Rig, by_history, by_last_token, continuation, prose


def sometimes_repeating(tokens):
    return by_history(tokens) if len(tokens) % 31 == 0 else by_last_token(tokens)


@pytest.mark.parametrize("kind", ["attention", "sliding", "recurrent"])
@pytest.mark.parametrize("seed", range(12))
def test_every_request_ends_once_with_its_own_tokens_and_no_slot_leaks(kind, seed):
    chance = random.Random(seed)
    policy = EngineConfig(
        max_gap_s=chance.choice([None, 0.02]),
        cache_ram_bytes=chance.choice([0, 5_000, 10**6]),
        deterministic=kind == "attention" and seed % 4 == 0,
    )
    rule = chance.choice([by_history, sometimes_repeating])
    rig = Rig(policy, NgramDrafter(), num_slots=chance.choice([1, 3, 6]), max_context=1200, kind=kind, rule=rule)
    stems, requests, choices = [prose(700, stem) for stem in range(3)], [], []

    for _ in range(300):
        action = chance.random()
        if action < 0.15:
            prompt = chance.choice(stems)[: chance.choice([1, 2, 30, 31, 200, 700])]
            if requests and chance.random() < 0.3:
                earlier = chance.choice(requests)
                prompt = [*earlier.job.prompt, *earlier.tokens][:1000]
            request = rig.submit(
                prompt + prose(chance.choice([0, 1, 40]), chance.randrange(10**6)),
                max_tokens=chance.choice([1, 5, 60]),
                n=chance.choice([1, 1, 3]),
                adapter=chance.choice(["", "", "tuned"]),
                priority=chance.choice(list(Priority)),
                caller=Caller(chance.choice("aab"), chance.choice("xy")),
            )
            requests.append(request)
            choices += [(request.job, choice) for choice in request.choices]
        elif action < 0.2 and requests:
            rig.cancel(chance.choice(requests[-6:]))
        elif action < 0.3 and choices:
            chance.choice(choices[-8:])[1].is_behind ^= True
        else:
            rig.engine.step()
            assert [slot.tokens.tolist() for slot in rig.engine.slots] == rig.model.held

    for _, choice in choices:
        choice.is_behind = False
    rig.run()
    for job, choice in choices:
        assert choice.tokens == continuation([*job.adapter.encode(), *job.prompt], len(choice.tokens), rule)
        is_whole = choice.outcomes == [FinishReason.LENGTH] and len(choice.tokens) == job.max_tokens
        assert is_whole or (job.cancelled and choice.outcomes == [FinishReason.CANCELLED])
    assert not rig.engine.slots.busy()
    assert not rig.engine.scheduler.waiting
