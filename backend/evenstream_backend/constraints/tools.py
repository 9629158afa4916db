"""A tool's schema as the grammar enforces it, and its alternatives of one type each."""

import json
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from llguidance import regex_to_lark

from evenstream.errors import BadRequest
from evenstream.limits import MAX_TOOLS
from evenstream_backend.constraints.grammar.lexicon import literal
from evenstream_backend.constraints.schema import Schema, enforceable_schema
from evenstream_backend.constraints.text_input import ANY_TEXT, TextGrammar
from evenstream_backend.output.calls import JSON_TYPES, json_type
from evenstream_backend.prompt.chat import declared_parameters
from evenstream_backend.request import TextInput, Tool

Branch = dict[str, Any]
"""A schema whose `type` is one name."""

_MAX_STEPS = 1_000
_MAX_GRAMMAR_TOOLS = 32
_MAX_CHECK_S = 4
_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"},
}
_ASSERTIONS = {
    "type",
    "enum",
    "const",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
}.union({"$ref", "allOf", "anyOf"}, *_KEYWORDS.values())
_ANY_OBJECT = {"type": "object", "additionalProperties": True}
_MARKUP_CHARS = frozenset('"\\<>')
_ADDS_PROPERTIES = ("additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref")


def branches(schema: Schema, root: dict[str, Any]) -> list[Branch] | None:
    """None if parts that must hold together disagree on a keyword, so that they cannot simply be merged."""
    found: list[Branch] = []
    pending = [_assertions(schema)]
    for _ in range(_MAX_STEPS):
        if not pending:
            return found
        rest = pending.pop()
        if "$ref" in rest:
            options = [root["$defs"][rest.pop("$ref").removeprefix("#/$defs/")]]
        elif "anyOf" in rest:
            options = rest.pop("anyOf")
        elif "allOf" in rest:
            *others, last = rest.pop("allOf")
            options, rest = [last], rest | ({"allOf": others} if others else {})
        else:
            found += _by_type(rest)
            continue
        for option in map(_assertions, reversed(options)):
            if any(rest[keyword] != option[keyword] for keyword in rest.keys() & option.keys()):
                return None
            pending.append(rest | option)
    return None


def limits(branch: Branch) -> set[str]:
    """The keywords that bear on a string, an array or an object."""
    return branch.keys() & (_KEYWORDS[branch["type"]] | {"enum"})


def standalone(schema: Schema, root: dict[str, Any]) -> Schema:
    """A part of `root` that still finds what it refers to."""
    refers = isinstance(schema, dict) and "$defs" in root and '"$ref"' in json.dumps(schema)
    return {"allOf": [schema], "$defs": root["$defs"]} if refers else schema


def text_regex(branch: Branch) -> str | None:
    """A Lark terminal for the texts that a string schema allows, if there is one."""
    pattern = branch.get("pattern", "^$")
    inner = pattern.removeprefix("^").removesuffix("$")
    if "format" in branch or re.search(r"\$|(?<!\[)\^", inner):
        return None
    conditions = [ANY_TEXT]
    if "enum" in branch:
        conditions.append(f"({' | '.join(map(literal, branch['enum']))})")
    if limits(branch) & {"minLength", "maxLength"}:
        conditions.append(f"/(?s:.{{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}})/")
    if "pattern" in branch:
        before, after = ("" if anchored else ANY_TEXT for anchored in (pattern[:1] == "^", pattern[-1:] == "$"))
        conditions.append(f"({before} /(?:{regex_to_lark(inner, '')})/ {after})")
    return " & ".join(conditions)


def _assertions(schema: Schema) -> dict[str, Any]:
    if isinstance(schema, bool):
        return {} if schema else {"enum": []}
    return {keyword: value for keyword, value in schema.items() if keyword in _ASSERTIONS}


def _by_type(schema: dict[str, Any]) -> list[Branch]:
    declared = schema.get("type", sorted(JSON_TYPES - {"integer"}))
    types = [declared] if isinstance(declared, str) else declared
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if "enum" not in schema:
        return [schema | {"type": name} for name in types]
    values: dict[str, list[Any]] = {}
    for value in schema["enum"]:
        name = json_type(value)
        values.setdefault("number" if name == "integer" and name not in types else name, []).append(value)
    return [schema | {"type": name, "enum": values[name]} for name in types if name in values]


@dataclass(frozen=True)
class CheckedTool:
    name: str
    field: str
    strict: bool
    schema: dict[str, Any]
    unenforced: tuple[str, ...] = ()
    text: TextGrammar | None = None
    """What the one argument of a text tool must match."""

    def loosened(self, error: BadRequest) -> "CheckedTool":
        """One odd schema must not fail an agent's whole request, unless the caller asked for `strict`."""
        if self.strict:
            raise error
        return replace(self, schema=self.schema if self.text else _ANY_OBJECT, unenforced=(self.field,), text=None)


def check_tools(tools: Sequence[Tool], named: str | None) -> list[CheckedTool]:
    """Those that may be called."""
    if sum(tool.text_input not in (None, TextInput()) for tool in tools) > _MAX_GRAMMAR_TOOLS:
        raise BadRequest(f"tools has more than {_MAX_GRAMMAR_TOOLS} tools with a grammar.", field="tools")
    checked, deadline = [], time.thread_time() + _MAX_CHECK_S
    for index, tool in enumerate(tools):
        if time.thread_time() > deadline:
            raise BadRequest(f"tools are too complex to check in {_MAX_CHECK_S} s; simplify them.", field="tools")
        if named in (None, tool.name):
            checked.append(check_tool(tool, index))
    return checked


@lru_cache(maxsize=MAX_TOOLS)
def check_tool(tool: Tool, index: int) -> CheckedTool:
    name = tool.name
    if not name or name != name.strip() or not name.isprintable() or not _MARKUP_CHARS.isdisjoint(name):
        field = f"tools[{index}].name"
        raise BadRequest(f"{field} cannot be written in a call. Use letters, digits, '_', '-' and '.'.", field=field)
    field = f"tools[{index}].parameters"
    declared = declared_parameters(tool, index)
    if tool.text_input:
        text = TextGrammar.checked(tool.text_input, f"tools[{index}].text_input")
        return CheckedTool(name, text.field if text else field, tool.strict, _as_arguments(declared, field), text=text)
    try:
        enforceable = enforceable_schema(json.dumps(declared), field=field, strict=tool.strict)
        return CheckedTool(name, field, tool.strict, _as_arguments(enforceable.schema, field), enforceable.unenforced)
    except BadRequest as error:
        return CheckedTool(name, field, tool.strict, declared).loosened(error)


def _as_arguments(schema: dict[str, Any] | bool, field: str) -> dict[str, Any]:
    if schema is True:
        return _ANY_OBJECT
    if schema is False or "object" not in schema.get("type", "object"):
        raise BadRequest(f'{field}.type must be "object", since arguments have names.', field=f"{field}.type")
    schema = schema | {"type": "object"}
    # JSON Schema allows properties that it does not list, but a function takes only the arguments that it names.
    lists_all = "properties" in schema and set(schema.get("required", ())) <= set(schema["properties"])
    if lists_all and not any(keyword in schema for keyword in _ADDS_PROPERTIES):
        schema["additionalProperties"] = False
    return schema
