"""Measures what a model needs and what the machine has, and gives the account of where it all went."""

import logging
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from evenstream_backend.llama import library
from evenstream_backend.llama.buffers import CACHE, RAM, SCRATCH, WEIGHTS, Buffers
from evenstream_backend.llama.context import ContextOptions, LlamaContext
from evenstream_backend.llama.weights import Weights
from evenstream_backend.loading import resources
from evenstream_backend.loading.sizing import MB, SHARE_OF_RAM, SHORTEST_WANTED_CONTEXT, Footprint, choose_gpu_layers
from evenstream_backend.settings import BackendSettings

logger = logging.getLogger(__name__)

_GPU_MARGIN = 512 * MB
"""Left free on each GPU, for what its driver and llama.cpp's kernels allocate as they run."""


@dataclass(frozen=True)
class Room:
    """The RAM that was free before any weights were loaded. Afterwards, mapped ones still count as free while
    repacked ones do not, and the system does not say which is which."""

    ram_bytes: int

    def free_ram_bytes(self, loaded: Buffers) -> int:
        shares_ram = any(gpu.shares_ram for gpu in library.gpus())
        taken = sum(size for (place, _), size in loaded.items() if place == RAM or shares_ram)
        return max(min(self.ram_bytes - taken, resources.free_memory_bytes()), 0)

    def for_cache(self, weights: Weights, loaded: Buffers) -> tuple[float, float]:
        """The bytes that a context may take, and the share of them to take unasked. A layer's cache lies beside it."""
        ram_bytes = self.free_ram_bytes(loaded)
        on_gpu = max(weights.gpu_layers - 1, 0) / weights.num_layers
        if not on_gpu:
            return ram_bytes, SHARE_OF_RAM
        in_ram = 1 if any(gpu.shares_ram for gpu in library.gpus()) else 1 - on_gpu
        gpu_limit = free_gpu_bytes() / on_gpu
        if in_ram and ram_bytes / in_ram * SHARE_OF_RAM < gpu_limit:
            most = min(ram_bytes / in_ram, gpu_limit)
            return most, ram_bytes / in_ram * SHARE_OF_RAM / max(most, 1)
        return gpu_limit, 1


def free_gpu_bytes() -> int:
    return sum(max(gpu.free_bytes - _GPU_MARGIN, 0) for gpu in library.gpus())


def measure_footprint(weights: Weights, options: ContextOptions) -> Footprint:
    """Asks the smallest context of this kind."""
    probe = replace(options, num_slots=1, max_context=options.max_batch, pool_tokens=None)
    with closing(LlamaContext(weights, probe)) as context:
        cell = context.cell_bytes
    logits_bytes = 4 * options.max_logits * weights.vocabulary_size
    num_scores = 1 if context.has_flash_attention else weights.num_heads + 1
    return Footprint(
        token_bytes=cell.attention,
        slot_bytes=cell.recurrent,
        scratch_token_bytes=4 * options.max_batch * num_scores if cell.attention or cell.window else 0,
        scratch_bytes=total(context.buffers, SCRATCH) + logits_bytes,
        window_token_bytes=cell.window,
        window=weights.window,
        max_batch=options.max_batch,
    )


def fit_gpu_layers(
    dry: Weights, options: ContextOptions, settings: BackendSettings, companions: list[Path]
) -> int | None:
    """As many as leave room for `companions`, and for one useful context or the sizes that were given. None is all,
    which can be more than `num_layers` counts."""
    footprint = measure_footprint(dry, options) if dry.generates else Footprint(0)
    sizes = settings.parallel or 1, settings.max_context or min(dry.trained_context, SHORTEST_WANTED_CONTEXT)
    cache_bytes = footprint.cache_bytes(*sizes)
    reserved = footprint.total_bytes(*sizes) - cache_bytes + sum(path.stat().st_size for path in companions)
    output_bytes = dry.num_bytes * dry.vocabulary_size * dry.width // dry.num_parameters
    layer_bytes = (dry.num_bytes - output_bytes + cache_bytes) // dry.num_layers
    count = choose_gpu_layers(free_gpu_bytes() - reserved, output_bytes, layer_bytes, dry.num_layers)
    return None if count > dry.num_layers else count


def total(buffers: Buffers, purpose: str) -> int:
    return sum(size for (_, each), size in buffers.items() if each == purpose)


def log_account(weights: Weights, buffers: Buffers) -> None:
    """One line. RAM's scratch is set apart, since its pages are not taken until a large or deep pass touches them."""
    held = Counter(buffers)
    scratch_bytes = held.pop((RAM, SCRATCH), 0)
    held[RAM, "program"] = max(psutil.Process().memory_info().rss - held[RAM, WEIGHTS] - held[RAM, CACHE], 0)
    accounts = []
    for place in sorted({place for place, _ in held}, key=lambda place: (place == RAM, place)):
        sizes = {purpose: size for (each, purpose), size in held.items() if each == place and size}
        parts = ", ".join(f"{purpose} {size / MB:.0f}" for purpose, size in sizes.items())
        accounts.append(f"{sum(sizes.values()) / MB:.0f} MB in {place} ({parts})")
    layers = f"{weights.gpu_layers} of {weights.num_layers + 1} layers on the GPU; " if library.has_gpu() else ""
    logger.info("Memory: %s%s, and up to %d MB more in a pass", layers, "; ".join(accounts), scratch_bytes // MB)
