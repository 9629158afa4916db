"""Loads a model that generates text, and builds its engine."""

import hashlib
import logging
import math
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from evenstream.errors import StartupError
from evenstream.v1 import inference_pb2 as pb
from evenstream_backend.engine.drafting import Drafter, ModelDrafter, NgramDrafter
from evenstream_backend.engine.engine import Engine, EngineConfig
from evenstream_backend.engine.model import Feed
from evenstream_backend.engine.planner import MAX_LOGITS
from evenstream_backend.engine.runner import warm_up
from evenstream_backend.llama.context import ContextOptions, LlamaContext
from evenstream_backend.llama.library import ContextRefused
from evenstream_backend.llama.weights import Weights
from evenstream_backend.loading import resources
from evenstream_backend.loading.determinism import find_variance
from evenstream_backend.loading.sizing import MB, Footprint, choose_sizes
from evenstream_backend.models import resolve
from evenstream_backend.preparer import Preparer
from evenstream_backend.settings import BackendSettings, split_adapter
from evenstream_backend.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_CPU_BATCH, _GPU_BATCH = 256, 1024
_MOST_DEFAULT_CACHE_RAM = 2048 * MB


def load_adapters(weights: Weights, specs: Iterable[str], taken_names: Collection[str]) -> dict[str, str]:
    """Returns each adapter's fingerprint by its name."""
    fingerprints: dict[str, str] = {}
    for spec in specs:
        name, path = split_adapter(spec)
        if name in fingerprints or name in taken_names:
            raise StartupError(f"--lora {spec}: the name {name!r} is taken. Give another as NAME=PATH.")
        try:
            with path.open("rb") as file:
                fingerprints[name] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        except OSError as error:
            raise StartupError(f"--lora {path} cannot be read: {error.strerror}.") from None
        weights.load_adapter(name, path)
    return fingerprints


@dataclass(frozen=True)
class Generator:
    info: pb.ModelInfo
    vocabulary: Vocabulary
    preparer: Preparer
    engine: Engine
    adapter_fingerprints: dict[str, str]


def load_generator(weights: Weights, info: pb.ModelInfo, settings: BackendSettings) -> Generator:
    if not weights.generates:
        problem = f"{settings.model} is a {weights.architecture} model, which cannot generate text."
        raise StartupError(f"{problem} If it embeds or reranks, say how with --pooling.")
    adapters = load_adapters(weights, settings.lora, [info.name, *info.aliases])
    engine = _build_engine(weights, settings)
    preparer = Preparer(
        weights.vocabulary,
        template=_read_template(settings) or weights.chat_template(),
        tool_template=None if settings.chat_template else weights.chat_template("tool_use"),
        max_context=engine.model.max_context,
        format_max_tokens=settings.format_max_tokens,
    )
    info.MergeFrom(pb.ModelInfo(task=pb.TASK_GENERATE, tool_format=preparer.tool_format, adapters=adapters))
    return Generator(info, weights.vocabulary, preparer, engine, adapters)


def _build_engine(weights: Weights, settings: BackendSettings) -> Engine:
    most_threads = settings.threads or resources.usable_cores()
    tunes_threads = not (settings.threads or settings.deterministic or weights.on_gpu)
    # Leaving one core to the gateway, or half of them to a neighbour, are the cases worth trying.
    thread_counts = {most_threads, most_threads - 1, most_threads // 2} - {0} if tunes_threads else {most_threads}
    options = ContextOptions(
        num_slots=1,
        max_context=256,
        max_batch=_GPU_BATCH if weights.on_gpu else _CPU_BATCH,
        max_logits=MAX_LOGITS,
        threads=most_threads,
        flash_attention=_uses_flash_attention(weights, settings),
        cache_type=settings.kv_cache_type,
    )
    context, options = _reserve(weights, options, settings)
    if settings.deterministic and (variance := find_variance(context)):
        raise StartupError(f"--deterministic cannot be kept with this model on this device: {variance}.")
    drafter = _drafter(weights, options, settings)

    spare_bytes = max(resources.free_memory_bytes() - weights.num_bytes, 0)
    default_cache_bytes = min(spare_bytes // 4, _MOST_DEFAULT_CACHE_RAM)
    policy = EngineConfig(
        max_gap_s=settings.max_gap_ms and settings.max_gap_ms / 1000,
        queue_timeout_s=settings.queue_timeout_s,
        cache_ram_bytes=default_cache_bytes if settings.cache_ram_mb is None else settings.cache_ram_mb * MB,
        thread_counts=sorted(thread_counts, reverse=True),
        deterministic=settings.deterministic,
    )
    logger.info(
        "Up to %d threads, %s attention, up to %d MB of RAM for cached prompts",
        most_threads,
        "flash" if options.flash_attention else "plain",
        policy.cache_ram_bytes // MB,
    )
    return Engine(context, warm_up(context, time.monotonic), policy, time.monotonic, drafter)


def _uses_flash_attention(weights: Weights, settings: BackendSettings) -> bool:
    """On a CPU, flash attention makes a small chunk of a deep prompt cost twice as much a token."""
    is_quantised = settings.kv_cache_type.startswith("q")
    if settings.flash_attention == "auto":
        return is_quantised or (weights.on_gpu and not settings.deterministic)
    if is_quantised and settings.flash_attention == "off":
        raise StartupError(
            f"--kv-cache-type {settings.kv_cache_type} needs flash attention. Drop --flash-attention off."
        )
    return settings.flash_attention == "on"


def _reserve(weights: Weights, probe: ContextOptions, settings: BackendSettings) -> tuple[LlamaContext, ContextOptions]:
    footprint = _measure_footprint(weights, probe)
    # llama.cpp does not tell us a GPU's free memory, so there we ask for everything and then for less.
    free_bytes = math.inf if weights.on_gpu else max(resources.free_memory_bytes() - weights.num_bytes, 0)
    while True:
        sizes = choose_sizes(footprint, free_bytes, weights.trained_context, settings.parallel, settings.max_context)
        options = replace(probe, num_slots=sizes[0], max_context=sizes[1], max_logits=max(MAX_LOGITS, sizes[0]))
        try:
            context = LlamaContext(weights, options)
        except ContextRefused:
            free_bytes = footprint.total_bytes(*sizes) - 1
            continue
        reserved_mb, weights_mb = footprint.total_bytes(*sizes) // MB, weights.num_bytes // MB
        logger.info("%d slots of %d tokens take up to %d MB, beside %d MB of weights", *sizes, reserved_mb, weights_mb)
        if 0 < weights.trained_context < options.max_context:
            logger.warning("The model was trained on %d tokens, and answers poorly past them", weights.trained_context)
        return context, options


def _measure_footprint(weights: Weights, probe: ContextOptions) -> Footprint:
    """Asks a tiny context, which is right for every architecture where arithmetic on the header would not be."""
    context = LlamaContext(weights, probe)
    sizes = []
    for _ in range(2):
        context.decode([Feed(0, [0])])
        sizes.append(context.state_size(0))
    context.close()
    token_bytes = sizes[1] - sizes[0]
    score_bytes = 4 * probe.max_batch * (1 if probe.flash_attention else weights.num_heads + 1)
    return Footprint(token_bytes, sizes[0] - token_bytes, score_bytes)


def _drafter(weights: Weights, options: ContextOptions, settings: BackendSettings) -> Drafter | None:
    can_draft = settings.speculate and not settings.deterministic and not weights.is_recurrent
    if settings.draft_model is None:
        return NgramDrafter() if can_draft else None
    if not can_draft:
        raise StartupError("--draft-model cannot be used with --no-speculate, --deterministic or a recurrent model.")
    small = Weights(resolve(settings.draft_model).path, gpu_layers=settings.gpu_layers)
    if not small.generates or small.is_recurrent:
        raise StartupError(f"--draft-model {settings.draft_model} must be a text model whose state can be cut back.")
    # Models of one family pad their vocabularies to different sizes.
    pairs = zip(small.vocabulary.pieces, weights.vocabulary.pieces, strict=False)
    if any(ours != theirs for ours, theirs in pairs if ours and theirs):
        raise StartupError(f"--draft-model {settings.draft_model} has another vocabulary. Use one of the same family.")
    context = LlamaContext(small, options)
    return ModelDrafter(context, warm_up(context, time.monotonic), time.monotonic, weights.vocabulary_size)


def _read_template(settings: BackendSettings) -> str | None:
    try:
        return settings.chat_template.read_text("utf-8-sig") if settings.chat_template else None
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--chat-template {settings.chat_template} cannot be read as UTF-8: {error}") from None
