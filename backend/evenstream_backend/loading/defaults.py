"""Finds a model's values for what a request leaves unset: the flags first, then Ollama's, then the GGUF's."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from evenstream_backend.models import ResolvedModel
from evenstream_backend.request import Defaults, SamplingParams
from evenstream_backend.settings import BackendSettings

logger = logging.getLogger(__name__)


class _Option(NamedTuple):
    gguf_name: str
    ollama_name: str
    least: float
    most: float


_OPTIONS = {
    "temperature": _Option("temp", "temperature", 0, 100),
    "top_p": _Option("top_p", "top_p", 0, 1),
    "top_k": _Option("top_k", "top_k", -1, 2**31),
    "min_p": _Option("min_p", "min_p", 0, 1),
    "repetition_penalty": _Option("penalty_repeat", "repeat_penalty", 0.01, 100),
}


def find_defaults(settings: BackendSettings, model: ResolvedModel, metadata: Callable[[str], str | None]) -> Defaults:
    """`metadata` reads a key of the GGUF's header."""
    values: dict[str, Any] = {}
    for name, option in _OPTIONS.items():
        stored = model.options.get(option.ollama_name, metadata(f"general.sampling.{option.gguf_name}"))
        if (flag := getattr(settings, name, None)) is not None:
            values[name] = flag
        elif stored is not None and (number := _checked(name, stored, option)) is not None:
            values[name] = number
    if "top_k" in values:  # 0 and -1 both mean no limit.
        values["top_k"] = int(values["top_k"]) if values["top_k"] >= 1 else None
    if values:
        logger.info("Sampling defaults: %s", ", ".join(f"{name} {value}" for name, value in values.items()))
    if unused := model.options.keys() - {option.ollama_name for option in _OPTIONS.values()}:
        logger.warning("These of Ollama's parameters for the model are not applied: %s", ", ".join(sorted(unused)))
    template_kwargs = settings.chat_template_kwargs or {}
    return Defaults(SamplingParams(**values), settings.max_output_tokens, template_kwargs, model.system)


def _checked(name: str, stored: Any, option: _Option) -> float | None:
    with suppress(TypeError, ValueError):
        if option.least <= float(stored) <= option.most:
            return float(stored)
    logger.warning("The model's own default for %s, %r, is out of range and is not applied", name, stored)
    return None
