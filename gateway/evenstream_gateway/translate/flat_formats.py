"""An answer's format with the schema beside `type`, and the correction for every other layout."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import Field

from evenstream.errors import BadRequest
from evenstream.limits import MAX_SCHEMA_BYTES
from evenstream_gateway.http.validation import Label, Shape, at_most_chars, kind_of, unchecked
from evenstream_gateway.translate import formats, mistakes
from evenstream_gateway.translate.formats import Format

_JSON_KEYS = (
    *("response_format", "response_schema", "output_format", "output_config", "text_format", "format", "text"),
    *("schema", "json_schema", "guided_json"),
)
_GRAMMAR_KEYS = ("grammar", "regex", "ebnf", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs")
_TELLING_KEYS = (*_JSON_KEYS, *_GRAMMAR_KEYS, "type", "strict")
_UNSET: tuple[object, ...] = (None, "", [], {}, False, "text", {"type": "text"})


class AnyText(Shape):
    type: Literal["text"] = "text"


class AnyObject(Shape):
    type: Literal["json_object"]


class BySchema(Shape):
    type: Literal["json_schema"]
    name: Label = "answer"
    description: Annotated[str, at_most_chars(MAX_SCHEMA_BYTES)] | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = Field(False, description="Refuse the request if a keyword cannot be enforced.")


FlatFormat = AnyText | AnyObject | BySchema
UncheckedFormat = Annotated[Any, unchecked(FlatFormat)]
_SHAPES: dict[str, type[FlatFormat]] = {"text": AnyText, "json_object": AnyObject, "json_schema": BySchema}


@dataclass(frozen=True)
class FormatField:
    """Where a dialect keeps its format: under `format`, in the top-level object `holder`."""

    holder: str
    schema_keys: Collection[str]
    """Those that a correction shows beside `type`."""

    @property
    def path(self) -> str:
        return f"{self.holder}.format"

    def read(self, value: object) -> FlatFormat:
        if value is None:
            return AnyText()
        if fault := self._find_fault(value):
            raise self._correction(*fault, value)
        assert isinstance(value, dict)
        return _SHAPES[value.get("type") or "text"].check(value, at=(self.holder, "format"))

    def translate(self, given: FlatFormat) -> Format:
        if isinstance(given, BySchema):
            result = formats.schema_format(given.schema_, strict=given.strict, field=f"{self.path}.schema")
        else:
            result = formats.to_format({"type": given.type})
        return Format(result.message, result.renames | {formats.FIELD: self.path})

    def refuse_strays(self, top_level: Mapping[str, Any], in_holder: Mapping[str, Any]) -> None:
        """Takes the unknown keys of the request and of the holder. A schema under one of them would bind nothing."""
        known = (*_JSON_KEYS, *_GRAMMAR_KEYS)
        for key in (*islice(top_level, mistakes.MAX_KEYS), *sorted(top_level.keys() & known)):
            if top_level[key] not in _UNSET and (word := mistakes.meant(key, known)):
                if word in _GRAMMAR_KEYS:
                    raise _only_json(key)
                raise self._correction(key, "is not a field of this API, and would have no effect", top_level[key])
        if stray := mistakes.stray_key(mistakes.given_keys(in_holder, self.holder), (), _TELLING_KEYS):
            raise self._correction(f"{self.holder}.{stray}", "does not belong there", dict(in_holder))

    def _find_fault(self, value: object) -> tuple[str, str] | None:
        """The path of a mistake in the format's layout, and what is wrong there."""
        if not isinstance(value, dict):
            return self.path, f"must be an object, not {kind_of(value)}"
        given = mistakes.given_keys(value, self.path)
        kind = given.get("type", None if given else "text")
        if not isinstance(kind, str) or kind not in _SHAPES:
            return f"{self.path}.type", f"must be one of {', '.join(_SHAPES)}"
        allowed = [field.alias or name for name, field in _SHAPES[kind].model_fields.items()]
        if key := mistakes.stray_key(given, allowed, _TELLING_KEYS):
            return f"{self.path}.{key}", f"does not belong there in the type {kind}, and would have no effect"
        if kind != "json_schema":
            return None
        if not isinstance(given.get("schema"), dict):
            return f"{self.path}.schema", "must be a JSON Schema object"
        return formats.find_schema_fault(given["schema"], f"{self.path}.schema")

    def _correction(self, field: str, problem: str, value: object) -> BadRequest:
        intended = formats.intended_format(value)
        if intended["type"] not in _SHAPES:
            return _only_json(field)
        named = {key: item for key, item in intended.get("json_schema", {}).items() if key in self.schema_keys}
        return mistakes.correction(field, problem, self.path, {"type": intended["type"], **named})


def _only_json(field: str) -> BadRequest:
    message = f"{field} is not supported: this API has only JSON formats. /v1/chat/completions has the others."
    return BadRequest(message, field=field, code="unsupported_parameter")
