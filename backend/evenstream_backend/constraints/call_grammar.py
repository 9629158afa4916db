"""Derives the Lark grammar of tool calls from a family's format and the tools' schemas."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from evenstream.errors import BadRequest
from evenstream.limits import MAX_SCHEMA_BYTES
from evenstream_backend.constraints.grammar import json_rule
from evenstream_backend.constraints.grammar.lexicon import literal
from evenstream_backend.constraints.schema import Schema
from evenstream_backend.constraints.tools import Branch, CheckedTool, branches, limits, standalone
from evenstream_backend.output.calls import PYTHON_LITERALS, Signature
from evenstream_backend.output.formats import Json, Quoted, Tagged, ToolFormat

Spell = Callable[[str], str]

GAP = "/[ \\t\\n]{1,12}/?"
_SYMBOLS = {"\n": GAP, "$any": "/[A-Za-z0-9_]{1,40}/", "«": "(", "»": ")?"}
_ANY_TEXT = "/(?s:.*)/"
_KEY = r'[^<>":,{}\[\]\n]+'
_MAX_TRACKED_KEYS = 64
"""llguidance gives a rule one parameter of this many bits."""


@dataclass(frozen=True)
class CallGrammar:
    rules: str
    """Defines `calls`, and `calls_after_trigger` for when the model has written the trigger freely."""
    signatures: dict[str, Signature]
    unenforced: tuple[str, ...]
    field: str
    """What to name if the rules cannot be compiled."""


def call_grammar(form: ToolFormat, tools: Sequence[CheckedTool], spell: Spell, *, parallel: bool) -> CallGrammar:
    head, middle, tail = form.parts
    rules: list[str] = []
    calls: list[str] = []
    signatures: dict[str, Signature] = {}
    for index, tool in enumerate(tools):
        if isinstance(form.arguments, Json):
            arguments, signatures[tool.name] = json_rule(tool.schema), Signature()
        else:
            writer = _ArgumentRules(form.arguments, tool, spell, prefix=f"tool_{index}")
            arguments, signatures[tool.name] = writer.arguments(), writer.signature()
            rules += writer.rules
        calls.append(f"{literal(tool.name)} {_pattern(middle, spell)} tool_{index}")
        rules.append(f"tool_{index}: {arguments}")

    more = f"({_pattern(form.between + head, spell)} call)*" if parallel and form.between is not None else ""
    rest = f"call {more} {_pattern(form.after, spell)}"
    opening = form.before + head
    rules += [
        f"calls: {_pattern(opening, spell)} {rest}",
        f"calls_after_trigger: {_pattern(opening.partition(form.trigger)[2], spell)} {rest}",
        f"call: ({' | '.join(calls)}) {_pattern(tail, spell)}",
    ]
    unenforced = tuple(path for tool in tools for path in tool.unenforced)
    return CallGrammar("\n".join(rules), signatures, unenforced, tools[0].field if len(tools) == 1 else "tools")


def _pattern(pattern: str, spell: Spell) -> str:
    parts = re.split(r"(\n|\$any|«|»)", pattern)
    return " ".join(_SYMBOLS.get(part) or spell(part) for part in parts if part)


class _ArgumentRules:
    """Rules for arguments that are not JSON. A value whose schema the format cannot express is written as JSON."""

    def __init__(self, syntax: Tagged | Quoted, tool: CheckedTool, spell: Spell, *, prefix: str) -> None:
        self._syntax = syntax
        self._tool = tool
        self._spell = spell
        self._prefix = prefix
        self._value_rules: dict[str, str] = {}
        self._num_names = self._num_chars = 0
        self.rules: list[str] = []
        objects = branches(tool.schema, tool.schema)
        if not objects or not all(map(_is_plain_object, objects)):
            raise self._refusal("list its arguments under `properties`, with plain names")
        self._objects = objects

    def arguments(self) -> str:
        try:
            return " | ".join(map(self._object, self._objects))
        except RecursionError:
            raise self._refusal("nest it less deeply") from None

    def signature(self) -> Signature:
        def types(*schemas: Schema) -> frozenset[str]:
            return frozenset(branch["type"] for schema in schemas for branch in self._branches(schema) or ())

        schemas: dict[str, list[Schema]] = {}
        for branch in self._objects:
            for key, schema in _properties(branch).items():
                schemas.setdefault(key, []).append(schema)
        others = types(*map(_other_properties, self._objects))
        return Signature({key: types(*options) for key, options in schemas.items()}, others)

    def _branches(self, schema: Schema) -> list[Branch] | None:
        found = branches(schema, self._tool.schema)
        return found if found and all(_text_regex(b) for b in found if b["type"] == "string") else None

    def _object(self, branch: Branch) -> str:
        """The members in any order, each at most once. The rule's parameter has a bit for each one written."""
        required = list(dict.fromkeys(branch.get("required", ())))
        properties = {key: schema for key, schema in _properties(branch).items() if schema is not False}
        keys = required + [key for key in properties if key not in required]
        members = [self._define(self._member(literal(key), properties.get(key, False))) for key in keys]
        if (others := _other_properties(branch)) is not False:
            taken = "".join(f" & ~{literal(key)}" for key in _properties(branch))
            members.append(self._define(self._member(self._define(f"/{_KEY}/{taken}", terminal=True), others)))

        rest = self._new_name()
        separator = '","' if isinstance(self._syntax, Quoted) else GAP
        firsts = [] if required else ['""']
        nexts = [f'"" %if is_ones([0:{len(required)}])' if required else '""']
        for bit, member in enumerate(members):
            tracked = bit < min(len(keys), _MAX_TRACKED_KEYS)
            firsts.append(f"{member} {rest}::{1 << bit if tracked else 0:#x}")
            nexts.append(
                f"{separator} {member} {rest}::" + (f"set_bit({bit}) %if bit_clear({bit})" if tracked else "_")
            )
        self.rules.append(f"{rest}::_: " + "\n  | ".join(nexts))
        first = self._define(" | ".join(firsts))
        return f'"{{" {first} "}}"' if isinstance(self._syntax, Quoted) else first

    def _member(self, key: str, schema: Schema) -> str:
        if isinstance(self._syntax, Quoted):
            return f'{key} ":" {self._value(schema)}'
        before, between, _ = self._syntax.parts
        exact = ' "\\n"' if between.endswith("\n") else ""
        between = _pattern(between.removesuffix("\n"), self._spell) + exact
        return f"{_pattern(before, self._spell)} {key} {between} {self._value(schema)}"

    def _value(self, schema: Schema) -> str:
        """A rule for a value and, if it is tagged, its closing tag. It has its name first, so schemas may recur."""
        known = json.dumps(schema)
        if known not in self._value_rules:
            name = self._value_rules[known] = self._new_name()
            found = self._branches(schema)
            self._add(name, " | ".join(map(self._branch, found)) if found else self._json(schema))
        return self._value_rules[known]

    def _branch(self, branch: Branch) -> str:
        kind = branch["type"]
        if kind == "string":
            return self._string(branch)
        if isinstance(self._syntax, Tagged):
            values = [
                json.dumps(value)
                for value in branch.get("enum", {"null": [None], "boolean": [True, False]}.get(kind, ()))
            ]
            python = [f"{literal(word)} {self._closing}" for word, text in PYTHON_LITERALS.items() if text in values]
            return " | ".join([self._json(branch), *python])
        if kind == "object" and _is_plain_object(branch):
            return self._object(branch)
        if kind == "array" and limits(branch) <= {"items", "minItems", "maxItems"}:
            return self._array(branch)
        return self._json(branch)

    def _array(self, branch: Branch) -> str:
        least, most = branch.get("minItems", 0), branch.get("maxItems")
        if most == 0 or branch.get("items") is False:
            return '"[" "]"'
        item = self._value(branch.get("items", True))
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _string(self, branch: Branch) -> str:
        end = self._syntax.quote if isinstance(self._syntax, Quoted) else self._syntax.parts[2]
        opening = self._spell(end) if isinstance(self._syntax, Quoted) else ""
        # The lexer is greedy, so the text of the end, up to its first special token, must be part of the lexeme.
        lead, *rest = re.split(r"(?=<\[\d+]>)", self._spell(end), maxsplit=1)
        text = self._define(
            f"({_text_regex(branch)} & ~({_ANY_TEXT} {literal(end)} {_ANY_TEXT})) {lead}", terminal=True
        )
        return " ".join([opening, text, *rest])

    def _json(self, schema: Schema) -> str:
        return f"{self._define(json_rule(standalone(schema, self._tool.schema)))} {self._closing}"

    @property
    def _closing(self) -> str:
        return self._spell(self._syntax.parts[2]) if isinstance(self._syntax, Tagged) else ""

    def _define(self, body: str, *, terminal: bool = False) -> str:
        name = self._new_name().upper() if terminal else self._new_name()
        self._add(name, body)
        return name

    def _new_name(self) -> str:
        self._num_names += 1
        return f"{self._prefix}_{self._num_names}"

    def _add(self, name: str, body: str) -> None:
        self._num_chars += len(body)
        if self._num_chars > MAX_SCHEMA_BYTES:
            raise self._refusal("make it smaller")
        self.rules.append(f"{name}: {body}")

    def _refusal(self, fix: str) -> BadRequest:
        field = self._tool.field
        return BadRequest(f"{field} cannot be enforced in this model's tool format; {fix}.", field=field)


def _properties(branch: Branch) -> dict[str, Any]:
    """A key may be required without being listed."""
    unlisted = dict.fromkeys(branch.get("required", ()), branch.get("additionalProperties", True))
    return {**unlisted, **branch.get("properties", {})}


def _other_properties(branch: Branch) -> Any:
    return branch.get("additionalProperties", "properties" not in branch)


def _is_plain_object(branch: Branch) -> bool:
    return (
        limits(branch) <= {"properties", "required", "additionalProperties"}
        and len(branch.get("required", ())) <= _MAX_TRACKED_KEYS
        and all(re.fullmatch(_KEY, key) for key in _properties(branch))
    )


def _text_regex(branch: Branch) -> str | None:
    """A Lark terminal for the texts that a string schema allows, if there is one."""
    pattern = branch.get("pattern", "^$")
    inner = pattern.removeprefix("^").removesuffix("$")
    if "format" in branch or re.search(r"\$|(?<!\[)\^", inner):
        return None
    conditions = [_ANY_TEXT]
    if "enum" in branch:
        conditions.append(f"({' | '.join(map(literal, branch['enum']))})")
    if limits(branch) & {"minLength", "maxLength"}:
        conditions.append(f"/(?s:.{{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}})/")
    if "pattern" in branch:
        before, after = ("" if anchored else _ANY_TEXT for anchored in (pattern[:1] == "^", pattern[-1:] == "$"))
        conditions.append(f"({before} /(?:{regex_to_lark(inner, '')})/ {after})")
    return " & ".join(conditions)
