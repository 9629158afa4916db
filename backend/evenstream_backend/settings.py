"""The backend's settings. Importing this module needs none of the backend's libraries."""

from pathlib import Path
from typing import Literal

from pydantic import Field, FilePath

from evenstream._shared.settings import Repeatable, SharedSettings

STARTER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_PARALLEL = 256  # llama.cpp's LLAMA_MAX_SEQ.

CacheType = Literal["f16", "bf16", "q8_0", "q4_0"]
Pooling = Literal["mean", "cls", "last", "rank"]


class BackendSettings(SharedSettings):
    model: str = Field(STARTER_MODEL, description="A GGUF file, a checkpoint folder, or a hub repo[:quant].")
    model_name: str | None = Field(None, description="The name that replies give. Default: the repo's or file's.")
    alias: Repeatable = Field([], description="Another name that selects the model. Repeatable.")
    lora: Repeatable = Field([], description="A GGUF LoRA adapter, as NAME=PATH or PATH, served as NAME. Repeatable.")
    pooling: Pooling | None = Field(None, description="For an embedding or reranking GGUF whose header does not say.")
    metrics_port: int | None = Field(None, ge=1, le=65535, description="A port for this backend's own /metrics.")
    grpc_port: int = Field(50051, ge=1, le=65535, description="The gRPC port.")
    grpc_client_ca: FilePath | None = Field(
        None, description="PEM roots. gRPC callers must then show a certificate that one of them signed."
    )

    parallel: int | None = Field(
        None, ge=1, le=MAX_PARALLEL, description="Requests that run at once. Default: 8, fewer if memory is short."
    )
    max_context: int | None = Field(
        None, ge=16, description="Tokens for one request. Default: what model and memory allow, at most 32,768."
    )
    threads: int | None = Field(
        None, ge=1, le=512, description="Compute threads. Default: from the CPU quota and measured step times."
    )
    gpu_layers: int | None = Field(None, ge=0, description="Layers to put on the GPU. Default: all, in a GPU build.")
    flash_attention: Literal["auto", "on", "off"] = Field(
        "auto", description="The attention kernel. auto: flash on a GPU, plain on a CPU."
    )
    kv_cache_type: CacheType = Field("f16", description="Precision of the KV cache. q8_0 halves its memory.")
    cache_ram_mb: int | None = Field(
        None, ge=0, description="RAM for prompts that no slot holds. Default: a quarter of what is free, up to 2,048."
    )

    max_gap_ms: float | None = Field(
        None,
        gt=0,
        description="Longest wait that a prompt may cause a running stream. Default: 100, or 3 steps if longer.",
    )
    coalesce_ms: float = Field(
        100, ge=0, description="Tokens that come faster than this share a message. The first is never held."
    )
    speculate: bool = Field(True, description="Draft tokens ahead when that is measured to pay.")
    draft_model: str | None = Field(None, description="A small model with the same vocabulary, to draft with.")
    deterministic: bool = Field(False, description="The same request and seed give the same bytes under any load.")

    max_queue: int = Field(256, ge=0, description="Requests that may wait for a slot.")
    queue_timeout_s: float = Field(600, gt=0, description="Seconds that a request may wait for its first slot.")
    slow_reader_timeout_s: float = Field(60, gt=0, description="Seconds that a caller may leave its stream unread.")
    watchdog_s: float = Field(
        120, gt=0, description="Seconds after which a step counts as stuck and the backend exits."
    )

    chat_template: FilePath | None = Field(None, description="A Jinja file to use in place of the model's template.")
    format_max_tokens: int = Field(
        2048, ge=1, description="Token cap under a response_format when the request has no max_tokens."
    )


def split_adapter(spec: str) -> tuple[str, Path]:
    """The name and the file in a --lora value."""
    name, _, location = ("", "", spec) if "=" not in spec or Path(spec).exists() else spec.partition("=")
    path = Path(location).expanduser()
    return name or path.stem, path
