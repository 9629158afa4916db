"""Prefixes shared in a pool, and checkpoints, against the same tokens read afresh."""

import random
from contextlib import closing

import pytest

from evenstream_backend.engine.model import Feed
from evenstream_backend.llama.context import ContextOptions, LlamaContext
from evenstream_backend.loading.determinism import find_variance

TEXT = random.Random(0).choices(range(97, 123), k=1000)
OTHER = TEXT[::-1]


def open_context(weights, pool_tokens):
    return closing(LlamaContext(weights, ContextOptions(4, 1024, 64, 64, 1, True, pool_tokens=pool_tokens)))


def read(context, slot, tokens):
    for start in range(0, len(tokens), 64):
        chunk = tokens[start : start + 64]
        logits = context.decode([Feed(slot, chunk, range(len(chunk) - 1, len(chunk)))])
    return logits[0].copy()


def afresh(weights, tokens):
    with open_context(weights, 1024) as context:
        return pytest.approx(read(context, 0, tokens), abs=0.1)


def test_slots_that_share_a_prefix_need_its_cells_once_and_part_ways(weights):
    with open_context(weights, 1024) as context:
        read(context, 0, TEXT[:600])
        for slot in (1, 2, 3):
            context.share(0, slot, 600)
        endings = [OTHER[slot * 100 : slot * 100 + 100] for slot in range(4)]
        results = [read(context, slot, ending) for slot, ending in enumerate(endings)]
    for ending, logits in zip(endings, results, strict=True):
        assert logits == afresh(weights, TEXT[:600] + ending)
    assert results[0] != afresh(weights, OTHER[:600] + endings[0])


def test_sharing_never_clogs_the_cache_of_a_sliding_window(weights):
    with open_context(weights, 1024) as context:
        read(context, 0, TEXT[:300])
        for slot in (1, 2, 3):
            context.share(0, slot, context.length(0))
            logits = read(context, 0, TEXT[context.length(0) :][:200])
    assert logits == afresh(weights, TEXT[:900])


@pytest.mark.parametrize("pool_tokens", [None, 1024])
def test_a_checkpoint_takes_a_slot_back_further_than_it_can_be_cut(weights, pool_tokens):
    if weights.window == 0 and not weights.is_recurrent:
        pytest.skip("it can be cut anywhere")
    with open_context(weights, pool_tokens) as context:
        read(context, 0, TEXT[:300])
        checkpoint = context.save_checkpoint(0)
        read(context, 0, TEXT[300:700])
        assert context.rewind_floor(0) > 300
        slots = [1, 0] if pool_tokens else [0]
        if pool_tokens:
            context.share(0, 1, 300)
        for slot in slots:
            context.restore_checkpoint(slot, checkpoint, 300)
            assert context.length(slot) == 300
            assert read(context, slot, OTHER[:10]) == afresh(weights, TEXT[:300] + OTHER[:10])
        context.restore_checkpoint(0, checkpoint, 299)
        assert context.length(0) == 0


def test_a_state_that_does_not_fit_the_pool_leaves_its_slot_empty_and_the_others_whole(weights):
    if weights.architecture == "mamba":
        pytest.skip("it has no cells")
    with open_context(weights, 1024) as context:
        read(context, 0, TEXT[:600])
        context.restore(1, context.save(0))
        assert context.length(1) == 0
        assert read(context, 0, TEXT[600:610]) == afresh(weights, TEXT[:610])


def test_kernels_that_claim_invariance_are_held_to_it_in_mixed_passes(weights, monkeypatch):
    if not weights.kernels.is_invariant:
        pytest.skip("these kernels claim none")
    with open_context(weights, 256) as context:
        assert find_variance(context, is_invariant=True) is None
        decode = context.decode
        monkeypatch.setattr(context, "decode", lambda feeds: decode(feeds) + (len(feeds[-1].logits_for) > 1))
        assert "mixed" in find_variance(context, is_invariant=True)
