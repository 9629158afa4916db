"""Requests that ask as much of a server as one caller can: those known to be costly, and seeded new ones."""

import base64
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from random import Random
from typing import Any

from evenstream_cli.bench.client import Json

MOST_BYTES = 15_000_000
"""Just under the default limit on a body."""

_CHAT = "/v1/chat/completions"
_MESSAGES = [{"role": "user", "content": "Tell a long story."}]
_PLAIN_BODIES: dict[str, Json] = {
    _CHAT: {"messages": _MESSAGES},
    "/v1/completions": {"prompt": "Once"},
    "/v1/responses": {"input": "Tell a long story."},
    "/v1/responses/input_tokens": {"input": "Hi"},
    "/v1/messages": {"messages": _MESSAGES, "max_tokens": 2000},
    "/v1/messages/count_tokens": {"messages": _MESSAGES},
    "/v1/embeddings": {"input": "Hi"},
    "/v1/rerank": {"query": "Hi", "documents": ["Hi"]},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [100]},
    "/api/chat": {"messages": _MESSAGES},
    "/api/generate": {"prompt": "Tell a long story."},
    "/api/embed": {"input": "Hi"},
}
_FILLERS = ("a", " ", "<", "word ", "\n", "9", "\N{GRINNING FACE}", "語", "<|im_start|>", "{{", "(a|b)*", "[")
_SIZES = (60, 1000, 4000, 12_000, 200_000, 1_000_000, 4_000_000, MOST_BYTES)
_COUNTS = (1, 4, 20, 64, 128, 512, 2048, 10_000, 1_000_000)


@dataclass(frozen=True)
class Burst:
    """Requests that one caller sends at once."""

    name: str
    path: str
    bodies: list[Json]


def known_bursts() -> Iterator[Burst]:
    def chats(name: str, *bodies: Json) -> Burst:
        return Burst(name, _CHAT, [{"messages": _MESSAGES, **body} for body in bodies])

    for name, fields in _costly_chats().items():
        yield chats(name, fields)
    yield chats("a flood of users", *({"user": f"u{i}", "max_tokens": 2000, "ignore_eos": True} for i in range(400)))
    yield chats("tools that do not compile", *({"tools": _tools(24, first=24 * i)} for i in range(4)))
    yield Burst("many texts to tokenize", "/tokenize", [{"prompt": "word " * 40_000}] * 60)
    huge = [{"role": "user", "content": "word " * (MOST_BYTES // 5)}]
    yield chats("huge template variables", {"chat_template_kwargs": {"notes": "<" * MOST_BYTES}})
    yield Burst("huge messages to tokenize", "/tokenize", [{"messages": huge}])
    yield Burst("huge messages to count", "/v1/messages/count_tokens", [{"messages": huge}])
    stored = {"input": "Hi", "max_output_tokens": 16, "metadata": {"notes": "a" * MOST_BYTES}}
    yield Burst("huge metadata", "/v1/responses", [stored] * 5)
    yield Burst("many uploads", _CHAT, [{"messages": huge}] * 24)


def generated_burst(openapi: Json, random: Random) -> Burst:
    """A plain request with one to three of its route's fields at an extreme, sent once or several times."""
    routes = [path for path in _PLAIN_BODIES if path in openapi.get("paths", {})]
    path = random.choice([_CHAT] * 4 + routes)
    maker = _Extremes(openapi, random)
    changes: Json = {}
    fields = maker.fields_of(path)
    size = random.choice(_SIZES)
    for name in random.sample(sorted(fields), min(random.randint(1, 3), len(fields))):
        changes[name] = maker.make(fields[name], size // 3 if changes else size)
    if path == _CHAT and random.random() < 0.6:
        changes = random.choice([*_costly_chats().values()]) | dict([*changes.items()][: random.randint(0, 1)])
    num_copies = random.choice([1, 1, 2, 8])
    name = f"{num_copies} x {path} with {', '.join(changes)} of about {size} bytes"
    return Burst(name, path, [_PLAIN_BODIES[path] | changes] * num_copies)


class _Extremes:
    """Makes values that an OpenAPI document allows, of about a given size in bytes."""

    def __init__(self, openapi: Json, random: Random) -> None:
        self._openapi = openapi
        self._random = random

    def fields_of(self, path: str) -> Json:
        try:
            schema = self._openapi["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
            fields = self._resolved(schema)["properties"]
        except KeyError:
            fields = {"stop": {"type": "array"}, "user": {}, "n": {"type": "integer"}}
        return {name: field for name, field in fields.items() if name != "model"}

    def make(self, schema: Any, size: int) -> Any:
        schema, choose = self._resolved(schema), self._random.choice
        if "const" in schema or "enum" in schema:
            return choose(schema.get("enum") or [schema["const"]])
        match schema.get("type"):
            case "boolean":
                return True
            case "integer" | "number":
                return min(choose(_COUNTS), int(schema.get("maximum", 2**31)))
            case "array":
                count = min(choose(_COUNTS), schema.get("maxItems", size), size // 40 + 1)
                return [self.make(schema.get("items"), size // count)] * count
            case "object" if fields := schema.get("properties"):
                names = dict.fromkeys([*schema.get("required", []), choose(sorted(fields))])
                return {name: self.make(fields[name], size // len(names)) for name in names}
            case "object":
                count = min(choose(_COUNTS), size // 40 + 1)
                return dict.fromkeys(
                    map(str, range(count)), self.make(schema.get("additionalProperties"), size // count)
                )
        filler = choose(_FILLERS)
        return (filler * (size // len(filler.encode()) + 1))[: schema.get("maxLength")]

    def _resolved(self, schema: Any) -> Json:
        if not isinstance(schema, dict):
            return {}
        if reference := schema.get("$ref"):
            return self._resolved(self._openapi["components"]["schemas"][reference.rpartition("/")[2]])
        if options := [one for one in schema.get("anyOf") or schema.get("oneOf") or [] if one.get("type") != "null"]:
            return self._resolved(self._random.choice(options))
        return schema


def _costly_chats() -> dict[str, Json]:
    def shaped(schema: Json) -> Json:
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}

    long_text = {"type": "string", "minLength": 4000, "pattern": "^[a-z ]+$"}
    wide = {"type": "object", "properties": {f"field{i}": {"type": "string"} for i in range(5000)}}
    endless = {"max_tokens": 2000, "ignore_eos": True}
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{_black_png(4000)}"}}
    return {
        "an ending that is far away": shaped({"type": "array", "minItems": 300, "items": long_text})
        | {"json_overflow": "close", "max_tokens": 16, "n": 3},
        "an ambiguous grammar": {"structured_outputs": {"grammar": "start: s\ns: s s | s s s | /[a-z ]/"}, "n": 3},
        "a vast regex": {"structured_outputs": {"regex": "((a{1000}){1000}){1000}"}},
        "a wide schema": shaped(wide) | {"n": 16},
        "a long list of choices": {"structured_outputs": {"choice": [f"choice {i}" for i in range(40_000)]}},
        "every slot, with priority": endless | {"service_tier": "priority", "n": 64},
        "every slot": endless | {"n": 64},
        "every sampler": endless
        | {"n": 32, "logprobs": True, "top_logprobs": 20, "top_p": 0.999, "temperature": 2, "frequency_penalty": 1},
        "a bias for every token": endless | {"n": 32, "logit_bias": dict.fromkeys(map(str, range(30_000)), 1)},
        "many long stops": endless | {"n": 32, "stop": [f"{' the' * 240}{i}" for i in range(64)]},
        "many pictures": {"messages": [{"role": "user", "content": [picture] * 8}]},
    }


def _tools(count: int, first: int) -> list[Json]:
    """Each has a schema of its own, whose automaton is too large to build."""

    def tool(number: int) -> Json:
        clash = {"pattern": f"^(.*a.{{{30 + number}}})$", "allOf": [{"pattern": f"^(.*b.{{{31 + number}}})$"}]}
        parameters = {"type": "object", "properties": {"a": clash}}
        return {"type": "function", "function": {"name": f"f{number}", "parameters": parameters}}

    return [tool(number) for number in range(first, first + count)]


@cache
def _black_png(side: int) -> str:
    """A small file of a large picture."""

    def chunk(content: bytes) -> bytes:
        return (len(content) - 4).to_bytes(4) + content + zlib.crc32(content).to_bytes(4)

    header = b"IHDR" + side.to_bytes(4) * 2 + bytes([1, 0, 0, 0, 0])
    rows = b"IDAT" + zlib.compress(bytes(side * (1 + side // 8)))
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, rows, b"IEND"]))).decode()
