"""Finds a model that Ollama has pulled. Ollama's files are only read."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from evenstream.errors import StartupError
from evenstream_backend.models.files import reading

PREFIX = "ollama:"
LOAD_ADVICE = (
    "Ollama stores some models in a form that only its own runner reads. "
    "Give a GGUF of this one from the hub, as --model owner/repo:QUANT."
)

_NAME = re.compile(r"(?P<path>(\w[\w.:-]*/){0,2}\w[\w.-]*)(:(?P<tag>\w[\w.-]*))?", re.ASCII)
_DEFAULT_PATH = ("registry.ollama.ai", "library")
_SERVICE_ROOT = Path("/usr/share/ollama/.ollama/models")


class _Layer(BaseModel):
    media_type: str = Field(alias="mediaType")
    digest: str = Field(pattern="^sha256[:-][0-9a-f]{64}$")


class _Manifest(BaseModel):
    layers: list[_Layer] | None = None


@dataclass(frozen=True)
class OllamaModel:
    name: str
    path: Path
    projector: Path | None
    options: dict[str, Any]
    """Its Modelfile's PARAMETER lines."""
    system: str


def find(name: str) -> OllamaModel:
    root, manifest = _find_manifest(name)
    layers = _read_json(manifest, TypeAdapter(_Manifest)).layers or []
    blobs = {layer.media_type.rpartition(".")[2]: root / "blobs" / layer.digest.replace(":", "-") for layer in layers}
    if "model" not in blobs:
        kind = "is not stored as a GGUF" if "tensor" in blobs else "has no weights here: it runs in Ollama's cloud"
        raise StartupError(f"Ollama's {name} {kind}. Give a GGUF from the hub, as --model owner/repo:QUANT.")
    if "adapter" in blobs:
        raise StartupError(
            f"Ollama's {name} is a model and an adapter. Give --model {blobs['model']} --lora NAME={blobs['adapter']}"
        )
    if "messages" in blobs:
        raise StartupError(
            f"Ollama's {name} begins each chat with stored messages. "
            f"Give --model {blobs['model']}, and send them with each request."
        )
    return OllamaModel(
        name.removesuffix(":latest"),
        blobs["model"],
        blobs.get("projector"),
        _read_json(blobs["params"], TypeAdapter(dict[str, Any])) if "params" in blobs else {},
        _read(blobs["system"]).decode(errors="replace") if "system" in blobs else "",
    )


def _find_manifest(name: str) -> tuple[Path, Path]:
    chosen = os.environ.get("OLLAMA_MODELS")
    roots = [Path(chosen).expanduser()] if chosen else [Path.home() / ".ollama/models", _SERVICE_ROOT]
    pulled = {
        _full_name("/".join(path.parts[-4:-1]) + f":{path.name}"): (root, path)
        for root in reversed(roots)
        for path in sorted(root.glob("manifests/*/*/*/*"))
    }
    if (full_name := _full_name(name)) and full_name in pulled:
        return pulled[full_name]
    known = ", ".join(full.removeprefix("/".join(_DEFAULT_PATH) + "/") for full in pulled if full) or "no model"
    raise StartupError(
        f"Ollama has no {name!r} in {' or '.join(map(str, roots))}, where it has {known}. "
        "Run `ollama pull`, or set OLLAMA_MODELS to its folder."
    )


def _full_name(name: str) -> str | None:
    if not (found := _NAME.fullmatch(name.lower())):
        return None
    parts = found["path"].split("/")
    return f"{'/'.join([*_DEFAULT_PATH[: 3 - len(parts)], *parts])}:{found['tag'] or 'latest'}"


def _read(path: Path) -> bytes:
    with reading(path) as file:
        return file.read()


def _read_json(path: Path, shape: TypeAdapter[Any]) -> Any:
    try:
        return shape.validate_json(_read(path))
    except ValidationError as error:
        raise StartupError(f"{path} is damaged: {error.errors()[0]['msg']}. Run `ollama pull` again.") from None
