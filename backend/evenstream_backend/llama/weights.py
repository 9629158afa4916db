"""A loaded GGUF file and the facts that it holds."""

import contextlib
import ctypes
from functools import cached_property
from pathlib import Path
from typing import Any

import llama_cpp

from evenstream.errors import StartupError
from evenstream_backend.llama import library
from evenstream_backend.llama.vocabulary import LlamaVocabulary

_MADV_COLLAPSE = 25


def prefer_huge_pages(path: Path) -> None:
    """A pass reads every weight once, so with 4 KB pages it misses the TLB all the way. The pages stay in the page
    cache, shared with other replicas and ready for a restart. Does nothing where the system cannot."""
    ending = f" {path.resolve()}"
    with contextlib.suppress(OSError):
        for mapping in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            if mapping.endswith(ending):
                start, end = (int(address, 16) for address in mapping.split()[0].split("-"))
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)


class Weights:
    """Stays loaded until `close`. For a split GGUF, `path` is the first part."""

    def __init__(self, path: Path, *, gpu_layers: int | None = None, vocabulary_only: bool = False) -> None:
        self.on_gpu = library.has_gpu() and gpu_layers != 0
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = -1 if gpu_layers is None else gpu_layers
        params.vocab_only = vocabulary_only
        library.recent_errors.clear()
        handle = llama_cpp.llama_model_load_from_file(bytes(path), params)
        if not handle:
            raise StartupError(f"{path} cannot be loaded: {library.first_error()}")
        if not self.on_gpu:
            prefer_huge_pages(path)
        self.handle = handle
        self.adapters: dict[str, Any] = {}
        self.architecture = self.metadata("general.architecture") or ""
        self.num_bytes: int = llama_cpp.llama_model_size(handle)
        self.num_parameters: int = llama_cpp.llama_model_n_params(handle)
        self.trained_context: int = llama_cpp.llama_model_n_ctx_train(handle)
        self.is_recurrent = bool(llama_cpp.llama_model_is_recurrent(handle) or llama_cpp.llama_model_is_hybrid(handle))
        self._vocabulary_handle = llama_cpp.llama_model_get_vocab(handle)
        self.vocabulary_size: int = llama_cpp.llama_vocab_n_tokens(self._vocabulary_handle)

    @cached_property
    def vocabulary(self) -> LlamaVocabulary:
        assert self._vocabulary_handle
        return LlamaVocabulary(self._vocabulary_handle)

    @property
    def generates(self) -> bool:
        """Whether it is a decoder that writes one token after another."""
        is_causal = self.metadata(f"{self.architecture}.attention.causal") != "false"
        is_other = llama_cpp.llama_model_has_encoder(self.handle) or llama_cpp.llama_model_is_diffusion(self.handle)
        return is_causal and not is_other

    @property
    def num_heads(self) -> int:
        return int(llama_cpp.llama_model_n_head(self.handle))

    @property
    def suppressed_tokens(self) -> list[int]:
        """Tokens that the model's makers say must never be drawn."""
        count = ctypes.c_int32()
        tokens = llama_cpp.llama_vocab_get_suppress_tokens(self._vocabulary_handle, ctypes.byref(count))
        return list(tokens[: count.value]) if count.value else []

    def metadata(self, key: str) -> str | None:
        """A scalar of the GGUF header, as text."""
        size = llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), ctypes.create_string_buffer(1), 1)
        if size < 0:
            return None
        buffer = ctypes.create_string_buffer(size + 1)
        llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), buffer, size + 1)
        return buffer.value.decode(errors="replace")

    def chat_template(self, name: str | None = None) -> str | None:
        """The default template, or a named one such as `tool_use`."""
        return self.metadata(f"tokenizer.chat_template.{name}" if name else "tokenizer.chat_template")

    def load_adapter(self, name: str, path: Path) -> None:
        library.recent_errors.clear()
        adapter = llama_cpp.llama_adapter_lora_init(self.handle, bytes(path))
        if not adapter:
            raise StartupError(f"--lora {path} is not a GGUF adapter for this model: {library.first_error()}")
        self.adapters[name] = adapter

    def close(self) -> None:
        llama_cpp.llama_model_free(self.handle)
