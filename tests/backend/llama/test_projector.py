"""Images on the families that need more than plain rows, against mtmd's own helper."""

import ctypes
from contextlib import closing
from typing import NamedTuple

import llama_cpp
import numpy as np
import pytest
from llama_cpp import mtmd_cpp as mtmd

from evenstream.errors import StartupError
from evenstream_backend.engine.model import DecodeFailed, Feed, MediaRows
from evenstream_backend.llama import library
from evenstream_backend.llama.context import ContextOptions, LlamaContext
from evenstream_backend.llama.projector import Projector
from evenstream_backend.llama.weights import Weights
from evenstream_backend.tokens import Media
from tests.support.tiny_models import write_tiny_model, write_tiny_projector

WIDTH, HEIGHT = 56, 24
PIXELS = np.random.default_rng(0).bytes(WIDTH * HEIGHT * 3)
BEFORE, BETWEEN, AFTER = b"look", b"and", b"so"


class Seer(NamedTuple):
    weights: Weights
    projector: Projector
    expected: object
    """The logits after two pictures among words."""

    def parts(self):
        picture = self.projector.split(WIDTH, HEIGHT, lambda: PIXELS, b"noise")
        return [list(BEFORE), *picture, list(BETWEEN), *picture, list(AFTER)]

    def tile(self):
        return next(part for part in self.parts() if isinstance(part, Media))

    def open(self, pool_tokens=None):
        return closing(LlamaContext(self.weights, ContextOptions(2, 512, 64, 4, 1, True, pool_tokens=pool_tokens)))

    def read(self, context, slot, parts):
        for part in parts:
            if isinstance(part, Media):
                rows, size = self.projector.encode(part, lambda: True), 64 if part.is_indivisible else 5
                for first in range(0, part.num_tokens, size):
                    some = rows[first : first + size]
                    context.decode([Feed(slot, [-1] * len(some), media=MediaRows(part, first, some))])
            else:
                logits = context.decode([Feed(slot, part, range(len(part) - 1, len(part)))])
        return logits[0].copy()


def by_the_helper(weights, projector_path):
    params = mtmd.mtmd_context_params_default()
    params.n_threads = 1
    encoder = mtmd.mtmd_init_from_file(bytes(projector_path), weights.handle, params)
    context_params = llama_cpp.llama_context_default_params()
    context_params.n_threads = context_params.n_threads_batch = 1
    context = library.create_context(weights.handle, context_params)
    prompt = mtmd.mtmd_default_marker().join([BEFORE, BETWEEN, AFTER])
    bitmap = mtmd.mtmd_bitmap_init(WIDTH, HEIGHT, (ctypes.c_uint8 * len(PIXELS))(*PIXELS))
    chunks, text = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_input_text(prompt, len(prompt), False, True)
    assert mtmd.mtmd_tokenize(encoder, chunks, ctypes.byref(text), (ctypes.c_void_p * 2)(bitmap, bitmap), 2) == 0
    assert mtmd.mtmd_helper_eval_chunks(encoder, context, chunks, 0, 0, 512, True, ctypes.byref(ctypes.c_int())) == 0
    logits = library.floats(llama_cpp.llama_get_logits_ith(context, -1), weights.vocabulary_size).copy()
    llama_cpp.llama_free(context)
    mtmd.mtmd_free(encoder)
    return logits


@pytest.fixture(scope="module", params=[("mrope", "qwen2vl_merger"), ("sliding", "gemma3")], ids=["qwen", "gemma"])
def seer(request, tmp_path_factory):
    folder, (kind, family) = tmp_path_factory.mktemp("seer"), request.param
    path = write_tiny_projector(folder / "mmproj.gguf", family)
    with (
        closing(Weights(write_tiny_model(folder / "model.gguf", kind))) as weights,
        closing(Projector(path, weights, threads=1)) as projector,
    ):
        yield Seer(weights, projector, pytest.approx(by_the_helper(weights, path), abs=0.05))


@pytest.mark.parametrize("pool_tokens", [None, 512])
def test_pictures_among_words_give_the_helpers_logits(seer, pool_tokens):
    with seer.open(pool_tokens) as context:
        assert seer.read(context, 1, seer.parts()) == seer.expected


@pytest.mark.parametrize("how", ["share", "restore"])
def test_a_copied_slot_goes_on_from_the_right_position(seer, how):
    parts = seer.parts()
    with seer.open(512) as context:
        seer.read(context, 0, parts[:5])
        if how == "share":
            context.share(0, 1, context.length(0))
        else:
            context.restore(1, context.save(0))
        assert seer.read(context, 1, parts[5:]) == seer.expected


def test_a_cut_inside_a_picture_goes_back_to_its_start(seer):
    parts = seer.parts()
    with seer.open() as context:
        seer.read(context, 0, parts[:6])
        start = context.length(0)
        seer.read(context, 0, parts[6:])
        context.truncate(0, start + 9)
        assert context.length(0) == start
        assert seer.read(context, 0, parts[6:]) == seer.expected


def test_a_stopped_encode_gives_nothing_and_the_next_is_right_with_decodes_between_its_nodes(seer):
    tile, asked = seer.tile(), []
    whole = seer.projector.encode(tile, lambda: True)
    assert seer.projector.encode(tile, lambda: asked.append(1) or len(asked) < 3) is None
    assert len(asked) == 3
    with seer.open() as context:
        paused = seer.projector.encode(tile, lambda: context.decode([Feed(0, [97])]) is not None)
        assert context.length(0) > 5
    assert np.array_equal(paused, whole)


def test_splitting_reads_no_pixels_and_tells_pictures_apart(seer):
    def digest(*picture):
        return next(part.digest for part in seer.projector.split(*picture) if isinstance(part, Media))

    shown = [(64, 64, None, b"a"), (64, 64, None, b"b"), (32, 128, None, b"a")]
    assert len({digest(*picture) for picture in shown}) == 3


def test_rows_that_would_mislead_or_abort_llama_cpp_are_refused(seer):
    tile = seer.tile()
    rows = seer.projector.encode(tile, lambda: True)
    wrong = [rows[:, :-1], *([rows[:-1]] if tile.is_indivisible else [])]
    assert seer.projector.least_batch == (16 if seer.weights.architecture == "gemma3" else 1)
    with seer.open() as context:
        for some in wrong:
            with pytest.raises(DecodeFailed):
                context.decode([Feed(0, [-1] * len(some), media=MediaRows(tile, 0, some))])


def test_a_file_that_is_no_projector_is_named(seer, tmp_path):
    with pytest.raises(StartupError, match=r"other\.gguf is not a projector"):
        Projector(write_tiny_model(tmp_path / "other.gguf", "attention"), seer.weights, threads=1)
