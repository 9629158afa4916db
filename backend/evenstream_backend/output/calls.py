"""Reads tool calls in any family's format, and gives their arguments as JSON while they arrive.

A grammar has already held this text to its format, so the reader only looks for landmarks. Each step is
a generator that yields when it needs more text.
"""

import json
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from evenstream_backend.output.formats import Json, Quoted, Tagged, ToolFormat, words
from evenstream_backend.output.pieces import CallPiece
from evenstream_backend.output.scanner import Scanner

_T = TypeVar("_T")
_Step = Generator[None, None, _T]

PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
"""Many templates print these with Python's `str`, so their models write them so too."""

_TYPE_NAMES = {
    str: "string",
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}
JSON_TYPES = frozenset(_TYPE_NAMES.values())


def json_type(value: object) -> str:
    return _TYPE_NAMES[type(value)]


@dataclass(frozen=True)
class Signature:
    """The JSON types that each of a tool's arguments may have. A bare value does not show its own."""

    types: Mapping[str, frozenset[str]] = field(default_factory=dict)
    other_types: frozenset[str] = JSON_TYPES


class CallReader:
    """Takes the text from the format's trigger on."""

    def __init__(self, form: ToolFormat, signatures: Mapping[str, Signature], make_id: Callable[[int], str]) -> None:
        self._form = form
        self._signatures = signatures
        self._make_id = make_id
        self._text = ""
        self._pieces: list[CallPiece] = []
        self._index = 0
        self._steps = self._read_calls()
        self.is_whole = False

    def feed(self, text: str) -> list[CallPiece]:
        self._text += text
        next(self._steps)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _read_calls(self) -> _Step[None]:
        head, middle, tail = self._form.parts
        lead_in = self._form.before
        while True:
            yield from self._skip(lead_in + head)
            self.is_whole = False
            name = yield from self._read_name()
            self._pieces.append(CallPiece(self._index, id=self._make_id(self._index), name=name))
            yield from self._skip(middle)
            match self._form.arguments:
                case Json():
                    yield from self._read_json()
                    self.is_whole = True
                    yield from self._skip(tail)
                case Quoted(quote):
                    yield from self._read_quoted(quote)
                    self.is_whole = True
                    yield from self._skip(tail)
                case Tagged() as tagged:
                    yield from self._read_tagged(tagged, words(tail)[0], self._signatures[name])
                    self.is_whole = True
            lead_in = self._form.between or ""
            self._index += 1

    def _read_name(self) -> _Step[str]:
        name = ""
        while True:
            while not self._text:
                yield
            longer = (name + self._text[0]).lstrip()
            if not any(known.startswith(longer) for known in self._signatures):
                return name
            name, self._text = longer, self._text[1:]

    def _read_json(self) -> _Step[None]:
        yield from self._read_until("{")
        self._emit("{")
        depth = 1
        while depth:
            mark = yield from self._read_until(*'{}"', take=self._emit)
            if mark == '"':
                yield from self._read_json_string()
            else:
                self._emit(mark)
                depth += 1 if mark == "{" else -1

    def _read_json_string(self) -> _Step[None]:
        self._emit('"')
        while (mark := (yield from self._read_until('"', '\\"', "\\\\", take=self._emit))) != '"':
            self._emit(mark)
        self._emit('"')

    def _read_tagged(self, syntax: Tagged, end: str, signature: Signature) -> _Step[None]:
        before, between, after = syntax.parts
        first, *rest = words(before)
        key_end = words(between)[0]
        self._emit("{")
        comma = ""
        while (yield from self._read_until(first, end)) == first:
            yield from self._skip(" ".join(rest))
            key = yield from self._collect_until(key_end)
            yield from self._skip(between.partition(key_end)[2])
            if between.endswith("\n"):
                yield from self._read_until("\n")
            self._emit(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
            yield from self._read_bare_value(after, signature.types.get(key, signature.other_types))
            comma = ", "
        self._emit("}")

    def _read_bare_value(self, end: str, types: frozenset[str]) -> _Step[None]:
        if types == {"string"}:
            yield from self._read_string(end)
        elif types <= {"array", "object"}:
            yield from self._read_until(end, take=self._emit)
        else:
            self._emit(_as_json((yield from self._collect_until(end)), types))

    def _read_quoted(self, quote: str) -> _Step[None]:
        yield from self._read_until("{")
        self._emit("{")
        closers, wants_key = ["}"], True
        while closers:
            if wants_key:
                key: list[str] = []
                mark = yield from self._read_until(*':}"', take=key.append)
                if mark == ":":
                    self._emit(json.dumps("".join(key), ensure_ascii=False))
            else:
                mark = yield from self._read_until(quote[0], *'{}[],"', take=self._emit)
            if mark == quote[0]:
                yield from self._read_until(quote[1:])
                yield from self._read_string(quote)
            elif mark == '"':
                # The grammar falls back on JSON for a value whose schema it cannot express otherwise.
                yield from self._read_json_string()
            else:
                self._emit(mark)
            if mark in "{[":
                closers.append("}" if mark == "{" else "]")
            elif mark in "}]":
                closers.pop()
            wants_key = mark in "{," and closers[-1] == "}"

    def _read_string(self, end: str) -> _Step[None]:
        self._emit('"')
        yield from self._read_until(end, take=lambda text: self._emit(json.dumps(text, ensure_ascii=False)[1:-1]))
        self._emit('"')

    def _skip(self, pattern: str) -> _Step[None]:
        for word in words(self._form.loosen(pattern)):
            yield from self._read_until(word)

    def _collect_until(self, marker: str) -> _Step[str]:
        parts: list[str] = []
        yield from self._read_until(marker, take=parts.append)
        return "".join(parts)

    def _read_until(self, *markers: str, take: Callable[[str], None] | None = None) -> _Step[str]:
        """Passes the text before the first marker to `take`, and gives that marker."""
        scanner = Scanner(markers)
        while True:
            text, marker, self._text = scanner.feed(self._text)
            if take:
                take(text)
            if marker:
                return marker
            yield

    def _emit(self, arguments: str) -> None:
        if not arguments:
            return
        if self._pieces and (last := self._pieces[-1]).index == self._index:
            self._pieces[-1] = CallPiece(last.index, last.arguments + arguments, last.id, last.name)
        else:
            self._pieces.append(CallPiece(self._index, arguments))


def _as_json(bare: str, types: frozenset[str]) -> str:
    """A bare value is a string unless it reads as another type that the schema allows."""
    text = PYTHON_LITERALS.get(bare.strip(), bare.strip())
    if "string" not in types:
        return text
    try:
        value = json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        value = bare
    kind = json_type(value)
    allowed = kind in types or (kind == "integer" and "number" in types)
    return text if allowed and kind != "string" else json.dumps(bare, ensure_ascii=False)
