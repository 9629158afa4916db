"""A loaded GGUF file and the facts that it holds."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import llama_cpp

from evenstream.errors import StartupError
from evenstream_backend.llama import library
from evenstream_backend.llama.buffers import RAM, WEIGHTS, read_buffers
from evenstream_backend.llama.kernels import Kernels
from evenstream_backend.llama.vocabulary import LlamaVocabulary

_MADV_COLLAPSE = 25


def prefer_huge_pages(path: Path) -> None:
    """A pass reads every weight once, so with 4 KB pages it misses the TLB all the way. The pages stay in the page
    cache, shared with other replicas and ready for a restart. Does nothing where the system cannot."""
    _advise((mapping for mapping in _mapped_files() if mapping.endswith(f" {path.resolve()}")), _MADV_COLLAPSE)


def _mapped_files() -> set[str]:
    maps = Path("/proc/self/maps")
    return (
        {line for line in maps.read_text(errors="replace").splitlines() if " r--s " in line} if maps.exists() else set()
    )


def _advise(mappings: Iterable[str], advice: int) -> None:
    for mapping in mappings:
        start, end = (int(address, 16) for address in mapping.split()[0].split("-"))
        library.advise(start, end, advice)


class Weights:
    """Stays loaded until `close`. For a split GGUF, `path` is the first part.

    With `is_dry` no tensor is read. A context on such weights cannot run, but tells what it would allocate.
    """

    def __init__(
        self,
        path: Path,
        *,
        gpu_layers: int | None = None,
        vocabulary_only: bool = False,
        is_dry: bool = False,
        kernels: str = "auto",
        threads: int = 1,
    ) -> None:
        self.on_gpu = library.has_gpu() and gpu_layers != 0
        self.kernels = Kernels("stock" if vocabulary_only else kernels, on_gpu=self.on_gpu)
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = -1 if gpu_layers is None else gpu_layers
        params.vocab_only = vocabulary_only
        if is_dry:
            params.no_alloc, params.load_mode = True, llama_cpp.LLAMA_LOAD_MODE_NONE
        mapped_before = _mapped_files()
        with library.recording() as log:
            handle = self.kernels.load_model(path, params, threads)
        if not handle:
            raise StartupError(f"{path} cannot be loaded: {library.first_error()}")
        if not self.on_gpu and not self.kernels.num_repacked_bytes:
            prefer_huge_pages(path)
        if not self.on_gpu and sum("model buffer size" in line for line in log) > 1:
            # Tensors were repacked, and their first copy is dead. What is still read from the file faults in again.
            _advise(_mapped_files() - mapped_before, mmap.MADV_DONTNEED)
        self.handle = handle
        self.dependents = contextlib.ExitStack()
        """Closes what was built on these weights, before they are freed."""
        self.dependents.callback(llama_cpp.llama_model_free, handle)
        self.adapters: dict[str, Any] = {}
        self.architecture = self.metadata("general.architecture") or ""
        self.num_bytes: int = llama_cpp.llama_model_size(handle)
        self.buffers = read_buffers(log)
        # A mapped buffer spans the tensors that were copied out of it, and those pages are not needed again.
        self.buffers[RAM, WEIGHTS] = min(self.buffers[RAM, WEIGHTS], self.num_bytes)
        self.num_layers: int = llama_cpp.llama_model_n_layer(handle)
        self.gpu_layers = min(self.num_layers + 1, gpu_layers or self.num_layers + 1) if self.on_gpu else 0
        """As llama.cpp counts them: the output layer is the first."""
        self.window: int = llama_cpp.llama_model_n_swa(handle)
        self.width: int = llama_cpp.llama_model_n_embd(handle)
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
    def quantization(self) -> str:
        """As file names give it, such as Q4_K_M."""
        stated = self.metadata("general.file_type")
        names = (name for name, number in vars(llama_cpp).items() if "_FTYPE_" in name and str(number) == stated)
        return next(names, "").removeprefix("LLAMA_FTYPE_").removeprefix("MOSTLY_").removeprefix("ALL_")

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
        self.dependents.close()
