"""A llama.cpp context with a KV region for each slot, behind the engine's `Model` protocol."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import llama_cpp
import numpy as np

from evenstream_backend.engine.constraint import Logits
from evenstream_backend.engine.model import Aborted, DecodeFailed, Feed, State
from evenstream_backend.llama import library
from evenstream_backend.llama.batch import Batch
from evenstream_backend.llama.library import AbortFlag
from evenstream_backend.llama.weights import Weights
from evenstream_backend.settings import CacheType

_GGML_TYPES: dict[CacheType, int] = {"f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}


@dataclass(frozen=True)
class ContextOptions:
    num_slots: int
    max_context: int
    max_batch: int
    max_logits: int
    threads: int
    flash_attention: bool = False
    cache_type: CacheType = "f16"


class LlamaContext:
    def __init__(self, weights: Weights, options: ContextOptions) -> None:
        self._adapters = weights.adapters
        self._adapter = ""
        self._handle = _create(weights, options)
        self._abort = AbortFlag(self._handle)
        self._memory = llama_cpp.llama_get_memory(self._handle)
        self.vocabulary_size = weights.vocabulary_size
        self._suppressed = weights.suppressed_tokens

        self.num_slots = options.num_slots
        self.max_context = min(options.max_context, llama_cpp.llama_n_ctx_seq(self._handle))
        self.max_batch = min(options.max_batch, llama_cpp.llama_n_ubatch(self._handle))
        self._max_logits = options.max_logits
        self._window = llama_cpp.llama_model_n_swa(weights.handle)
        self.undoes_decodes = not weights.is_recurrent
        self.rewinds_freely = self.undoes_decodes and not self._window
        self._lengths = [0] * self.num_slots
        self._batch = Batch(self.max_batch, self.num_slots)

    def decode(self, feeds: Sequence[Feed]) -> Logits:
        num_rows = self._check(feeds)
        try:
            library.decode(self._handle, self._batch.fill(feeds, self._lengths))
        except (Aborted, DecodeFailed):
            for feed in feeds:
                self._cut(feed.slot, self._lengths[feed.slot] if self.undoes_decodes else 0)
            raise
        for feed in feeds:
            self._lengths[feed.slot] += len(feed.tokens)
        if not num_rows:
            llama_cpp.llama_synchronize(self._handle)  # A GPU is still at work, and the caller is timing it.
            return np.empty((0, self.vocabulary_size), np.float32)
        rows = library.floats(llama_cpp.llama_get_logits(self._handle), num_rows * self.vocabulary_size)
        logits = rows.reshape(num_rows, -1)
        if self._suppressed:
            logits[:, self._suppressed] = -np.inf
        return logits

    def length(self, slot: int) -> int:
        return self._lengths[slot]

    def rewind_floor(self, slot: int) -> int:
        if self.rewinds_freely:
            return 0
        if not self.undoes_decodes:
            return self._lengths[slot]
        # The next token needs the window before it, and the oldest positions have been overwritten.
        oldest = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)
        return min(oldest + self._window - 1, self._lengths[slot]) if oldest > 0 else 0

    def truncate(self, slot: int, length: int) -> None:
        if length < self._lengths[slot]:
            self._cut(slot, length if length >= self.rewind_floor(slot) else 0)

    def state_size(self, slot: int) -> int:
        return int(llama_cpp.llama_state_seq_get_size(self._handle, slot))

    def save(self, slot: int) -> State:
        data = np.empty(self.state_size(slot), np.uint8)
        llama_cpp.llama_state_seq_get_data(self._handle, _as_bytes(data), data.size, slot)
        # A saved sliding window leaves out the older positions that the slot itself still has.
        length = self._lengths[slot]
        return State(data, length if 0 < self._window < length else self.rewind_floor(slot))

    def restore(self, slot: int, state: State) -> None:
        self._cut(slot, 0)
        if llama_cpp.llama_state_seq_set_data(self._handle, _as_bytes(state.data), state.data.size, slot):
            self._lengths[slot] = llama_cpp.llama_memory_seq_pos_max(self._memory, slot) + 1
        else:
            self._cut(slot, 0)

    def use_adapter(self, name: str) -> None:
        if name != self._adapter:
            adapters = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(*([self._adapters[name]] if name else []))
            llama_cpp.llama_set_adapters_lora(self._handle, adapters, int(bool(name)), (ctypes.c_float * 1)(1))
            self._adapter = name

    def set_aborting(self, aborting: bool) -> None:
        self._abort.set(aborting)

    def set_threads(self, num_threads: int) -> None:
        llama_cpp.llama_set_n_threads(self._handle, num_threads, num_threads)

    def close(self) -> None:
        llama_cpp.llama_free(self._handle)

    def _cut(self, slot: int, length: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, length, -1):
            llama_cpp.llama_memory_seq_rm(self._memory, slot, 0, -1)
            length = 0
        self._lengths[slot] = length

    def _check(self, feeds: Sequence[Feed]) -> int:
        """Returns the number of rows of logits."""
        for feed in feeds:
            if not 0 <= feed.slot < self.num_slots or not feed.tokens:
                raise DecodeFailed(f"slot {feed.slot} does not exist or has nothing to read")
            if self._lengths[feed.slot] + len(feed.tokens) > self.max_context:
                raise DecodeFailed(f"slot {feed.slot} would pass its {self.max_context} tokens")
            if min(feed.tokens) < 0 or max(feed.tokens) >= self.vocabulary_size:
                raise DecodeFailed("a token id lies outside the vocabulary")
        num_rows = sum(len(feed.logits_for) for feed in feeds)
        if sum(len(feed.tokens) for feed in feeds) > self.max_batch or num_rows > self._max_logits:
            raise DecodeFailed("the batch is larger than the context was made for")
        return num_rows


def _create(weights: Weights, options: ContextOptions) -> llama_cpp.llama_context_p:
    params = llama_cpp.llama_context_default_params()
    params.n_seq_max = options.num_slots
    params.n_ctx = options.num_slots * -(-options.max_context // 256) * 256  # It pads each region so anyway.
    params.n_batch = params.n_ubatch = options.max_batch
    params.n_outputs_max = options.max_logits
    params.n_threads = params.n_threads_batch = options.threads
    params.flash_attn_type = int(options.flash_attention)
    params.type_k = params.type_v = _GGML_TYPES[options.cache_type]
    params.kv_unified = params.swa_full = False
    params.no_perf = True
    return library.create_context(weights.handle, params)


def _as_bytes(data: np.ndarray) -> Any:
    return data.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
