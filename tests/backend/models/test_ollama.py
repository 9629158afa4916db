"""Models that Ollama has pulled, in its layout on disk."""

import hashlib
import json

import pytest

from evenstream_backend.models import model_name, resolve
from tests.support.tiny_models import write_tiny_model

LIBRARY = "registry.ollama.ai/library"


@pytest.fixture
def weights(tmp_path):
    return write_tiny_model(tmp_path / "tiny.gguf", "attention")


@pytest.fixture
def pull(tmp_path, monkeypatch):
    root = tmp_path / "ollama"
    (root / "blobs").mkdir(parents=True)
    monkeypatch.setenv("OLLAMA_MODELS", str(root))

    def store(place, **blobs):
        layers = []
        for kind, data in blobs.items():
            digest = hashlib.sha256(data).hexdigest()
            (root / "blobs" / f"sha256-{digest}").write_bytes(data)
            layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        manifest = root / "manifests" / place
        manifest.parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers or None}))
        return manifest

    return store


@pytest.mark.parametrize(
    ("place", "asked", "name"),
    [
        (f"{LIBRARY}/tiny/latest", "tiny", "tiny"),
        (f"{LIBRARY}/tiny/latest", "Tiny:latest", "Tiny"),
        (f"{LIBRARY}/tiny3.2/1b-Q8_0", "tiny3.2:1b-q8_0", "tiny3.2:1b-q8_0"),
        ("registry.ollama.ai/me/tiny/v2", "me/tiny:v2", "me/tiny:v2"),
        ("hf.co/Acme/Tiny-GGUF/Q8_0", "hf.co/Acme/Tiny-GGUF:Q8_0", "hf.co/Acme/Tiny-GGUF:Q8_0"),
    ],
)
def test_each_form_of_name_finds_its_weights(place, asked, name, pull, weights):
    pull(place, model=weights.read_bytes())
    model = resolve(f"ollama:{asked}")
    assert model.name == model_name(f"ollama:{asked}") == name
    assert model.fingerprint == resolve(str(weights)).fingerprint


def test_the_modelfile_s_parts_come_along(pull, weights):
    parts = {"projector": b"eyes", "params": b'{"top_k": 7}', "system": b"Be brief.", "license": b"MIT"}
    pull(f"{LIBRARY}/tiny/latest", model=weights.read_bytes(), **parts)
    model = resolve("ollama:tiny")
    assert (model.projector.read_bytes(), model.options, model.system) == (b"eyes", {"top_k": 7}, "Be brief.")


@pytest.mark.parametrize("asked", ["tiny", "other:1b", "../tiny:1b", ""])
def test_a_miss_lists_what_is_pulled(asked, pull, refusal):
    pull(f"{LIBRARY}/tiny/1b", model=b"")
    assert "where it has tiny:1b. Run `ollama pull`" in refusal(resolve, f"ollama:{asked}")


@pytest.mark.parametrize(
    ("blobs", "named"),
    [
        ({}, "Ollama's cloud"),
        ({"tensor": b"t"}, "not stored as a GGUF"),
        ({"model": b"m", "adapter": b"a"}, "--lora NAME="),
        ({"model": b"m", "messages": b"[]"}, "stored messages"),
        ({"model": b"m", "params": b"["}, "is damaged"),
        ({"model": b"m"}, "not a GGUF file"),
    ],
)
def test_what_cannot_be_served_says_why(blobs, named, pull, refusal):
    pull(f"{LIBRARY}/tiny/latest", **blobs)
    assert named in refusal(resolve, "ollama:tiny")


def test_a_digest_is_never_taken_for_a_path(pull, refusal):
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "../../tiny.gguf"}
    pull(f"{LIBRARY}/tiny/latest").write_text(json.dumps({"layers": [layer]}))
    assert "is damaged" in refusal(resolve, "ollama:tiny")
