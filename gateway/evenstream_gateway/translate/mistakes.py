"""Finds what a caller meant by a misplaced or misspelt key, and shows them the JSON to send.

Unknown keys are harmless almost everywhere. Around a schema they are not: a schema under the wrong key
would bind nothing, and the model could write for as long as its context lasts.
"""

import difflib
import json
from collections.abc import Collection, Mapping
from typing import Any

from evenstream.errors import BadRequest
from evenstream_gateway.http.body import MAX_JSON_VALUES, JsonGauge, parse_object

SCHEMA_KEYWORDS = frozenset(
    {"properties", "required", "items", "prefixItems", "additionalProperties", "patternProperties", "enum", "const"}
    | {"anyOf", "oneOf", "allOf", "$ref", "$defs", "definitions", "$schema"}
)
EXAMPLE_SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}

MAX_KEYS = 64
"""Of an object whose keys are searched for slips. The search is slow, and real ones have a handful."""

_MAX_SHOWN_CHARS = 16_000
_MAX_WORD_CHARS = 40


def correction(field: str, problem: str, key: str, corrected: object) -> BadRequest:
    """`key` and `corrected` are what to paste. They end the message, so that no full stop gets copied."""
    shown = json.dumps(corrected, ensure_ascii=False)
    if len(shown) > _MAX_SHOWN_CHARS:
        shown = json.dumps(_abridged(corrected), ensure_ascii=False)[:_MAX_SHOWN_CHARS]
    return BadRequest(f"{field} {problem}. Send {key} as: {shown}", field=field)


def meant(word: object, known: Collection[str]) -> str | None:
    """The known word that `word` is, or is a slip for."""
    if not isinstance(word, str) or len(word) > _MAX_WORD_CHARS:
        return None
    if word in known:
        return word
    return next(iter(difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.8)), None)


def given_keys(value: Mapping[str, Any], field: str) -> dict[str, Any]:
    """Without the nulls, which SDKs write for the options that are not in use."""
    given = {key: item for key, item in value.items() if item is not None}
    if len(given) > MAX_KEYS:
        raise BadRequest(f"{field} has {len(given)} keys; the limit is {MAX_KEYS}.", field=field)
    return given


def stray_key(given: Mapping[str, Any], allowed: Collection[str], telling: Collection[str]) -> str | None:
    """A key that does not belong here and is no harmless extra: it looks like one of `telling`, or like a schema."""
    for key, item in given.items():
        if key not in allowed and (key in SCHEMA_KEYWORDS or meant(key, telling) or looks_like_schema(item)):
            return key[:_MAX_WORD_CHARS]
    return None


def looks_like_schema(value: object) -> bool:
    value = unquoted(value)
    return isinstance(value, dict) and not SCHEMA_KEYWORDS.isdisjoint(value)


def unquoted(value: object) -> Any:
    """The object in a string that holds one as JSON; anything else as it is."""
    if not isinstance(value, str) or len(value) > MAX_JSON_VALUES or not value.lstrip().startswith("{"):
        return value
    try:
        JsonGauge().feed(value.encode())
        return parse_object(value.encode())
    except BadRequest:
        return value


def _abridged(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {key: "<your schema>" if key in ("schema", "parameters") else _abridged(item) for key, item in value.items()}
