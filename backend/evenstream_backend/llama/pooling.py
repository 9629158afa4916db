"""A llama.cpp context that gives one pooled vector for each input."""

from collections.abc import Sequence

import llama_cpp
import numpy as np

from evenstream_backend.engine.model import DecodeFailed, Feed
from evenstream_backend.llama import library
from evenstream_backend.llama.batch import Batch
from evenstream_backend.llama.library import AbortFlag
from evenstream_backend.llama.weights import Weights
from evenstream_backend.pooling.batcher import Vectors
from evenstream_backend.settings import Pooling

POOLING_TYPES: dict[Pooling, int] = {"mean": 1, "cls": 2, "last": 3, "rank": 4}

# An encoder's attention spans all the tokens of a pass, and a mask keeps the inputs apart. So a CPU does best
# on small passes, and with flash attention, which skips most of what is masked.
_CPU_BATCH, _GPU_BATCH = 256, 2048
_MAX_INPUTS = 64


class PoolingContext:
    def __init__(self, weights: Weights, pooling: Pooling, max_context: int, threads: int) -> None:
        self.max_context = max_context
        self.max_inputs = _MAX_INPUTS
        self.best_batch = _GPU_BATCH if weights.on_gpu else _CPU_BATCH
        self.threads = threads
        self._capacity = max(max_context, self.best_batch)
        self._vocabulary_size = weights.vocabulary_size
        ranks = pooling == "rank"
        self.size: int = (llama_cpp.llama_model_n_cls_out if ranks else llama_cpp.llama_model_n_embd_out)(
            weights.handle
        )

        params = llama_cpp.llama_context_default_params()
        params.embeddings = params.kv_unified = params.no_perf = True
        params.pooling_type = POOLING_TYPES[pooling]
        params.n_seq_max = _MAX_INPUTS
        params.n_ctx = params.n_batch = params.n_ubatch = self._capacity
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO
        self._handle = library.create_context(weights.handle, params)
        self._memory = llama_cpp.llama_get_memory(self._handle)
        self._abort = AbortFlag(self._handle)
        self._batch = Batch(self._capacity, _MAX_INPUTS)

    def pool(self, inputs: Sequence[Sequence[int]]) -> Vectors:
        if len(inputs) > _MAX_INPUTS or sum(map(len, inputs)) > self._capacity:
            raise DecodeFailed("the batch is larger than the context was made for")
        for tokens in inputs:
            if not 0 < len(tokens) <= self.max_context or not 0 <= min(tokens) <= max(tokens) < self._vocabulary_size:
                raise DecodeFailed("an input is empty, too long, or outside the vocabulary")
        if self._memory:  # A decoder that embeds keeps a KV cache. An encoder has none.
            llama_cpp.llama_memory_clear(self._memory, False)
        feeds = [Feed(slot, tokens, range(len(tokens))) for slot, tokens in enumerate(inputs)]
        library.decode(self._handle, self._batch.fill(feeds, [0] * len(feeds)))
        rows = (llama_cpp.llama_get_embeddings_seq(self._handle, feed.slot) for feed in feeds)
        return np.stack([library.floats(row, self.size) for row in rows])

    def set_aborting(self, aborting: bool) -> None:
        self._abort.set(aborting)
