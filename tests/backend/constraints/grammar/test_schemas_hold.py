"""Whatever the model prefers, the document fits the schema that the caller sent."""

import datetime
import decimal
import enum
import ipaddress
import json
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import UUID4, BaseModel, Field, TypeAdapter

from evenstream_backend.constraints.grammar import guard
from evenstream_backend.engine.constraint import Verdict
from tests.support.grammars import CONTACT, accepts, compile_schema, generate, random_model, record


class Room(enum.Enum):
    HALL = "hall"
    ATTIC = "attic"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Annotated[int, Field(ge=1, le=9)] = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    room: Room | None = Field(None, description="Where it sleeps.")


class Sum(BaseModel):
    op: Literal["add"]
    left: "Sum | Leaf"
    right: "Sum | Leaf"


class Leaf(BaseModel):
    op: Literal["leaf"]


class Odds(BaseModel):
    pair: tuple[bool, float]
    by_room: dict[Room, int]
    anything: Any
    price: decimal.Decimal
    code: Annotated[str, Field(pattern=r"^\d{3}-\w{2}$")]


class Formats(BaseModel):
    at: datetime.datetime
    on: datetime.date
    id: uuid.UUID
    random_id: UUID4
    host: ipaddress.IPv4Address


PETS = list[Annotated[Cat | Dog, Field(discriminator="kind")]]
PYDANTIC = {"pets": PETS, "sum": Sum, "odds": Odds, "formats": Formats}
BY_HAND = {
    "contact": CONTACT,
    "reference through an index": record(
        a={"enum": ["x", 1, None]},
        b={"anyOf": [{"$ref": "#/properties/a"}, {"type": "boolean"}]},
        c={"$ref": "#/properties/b/anyOf/0"},
    ),
    "reference with siblings": {"$defs": {"n": {"type": "integer", "minimum": 3}}, "$ref": "#/$defs/n", "maximum": 5},
    "allOf of objects": {
        "definitions": {"base": {"type": "object", "properties": {"a": {"type": "null"}}, "required": ["a"]}},
        "allOf": [{"$ref": "#/definitions/base"}, {"properties": {"b": {"const": 2}}, "required": ["b"]}],
    },
    "typed keys": {"type": "object", "propertyNames": {"pattern": r"^k\d$"}, "additionalProperties": {"const": 1}},
    "minimum sizes": record(
        text={"type": "string", "minLength": 30},
        mails={"type": "array", "items": {"type": "string", "format": "email"}, "minItems": 3},
        tens={"type": "integer", "minimum": 95, "multipleOf": 10},
    ),
    "an unanchored pattern": {"type": "string", "pattern": "b"},
    "escapes": {"const": 'a "quote", a \\, a\nbreak, 鱒🦉 and <|im_end|>'},
    "older zod email": {
        "type": "string",
        "format": "email",
        "pattern": r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
    },
}
# What zod 4's `toJSONSchema` emits.
ZOD = json.loads(Path(__file__).with_name("zod_schemas.json").read_text())
# Python's `re` cannot read the first, and no ending can be guessed for the second.
UNCLOSED = {"emoji": ('"🦉"', '"a"'), "affixes": ('"a.b-/z"', '"a.b/z"')}
SCHEMAS = {
    **BY_HAND,
    **{f"pydantic {name}": TypeAdapter(kind).json_schema() for name, kind in PYDANTIC.items()},
    **{f"zod {name}": schema for name, schema in ZOD.items() if name not in UNCLOSED},
}


def closed(grammar, seed, max_tokens, haste=1.5):
    constraint = guard(grammar.start(), max_tokens=max_tokens, close=True, in_answer=lambda: True)
    return generate(constraint, random_model(seed, haste), max_tokens)


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_output_validates(name):
    grammar = compile_schema(SCHEMAS[name])
    for seed in range(3):
        # The first is steered all the way; the others have a free hand until they near their limit.
        output = closed(grammar, seed, max_tokens=600 if seed else 150, haste=2)
        assert output.verdict in (Verdict.COMPLETE, Verdict.CLOSED), output.data
        jsonschema.validate(json.loads(output.text), SCHEMAS[name])


@pytest.mark.parametrize("name", ["contact", "pydantic pets", "pydantic sum", "zod tree", "zod json", "zod email"])
def test_closing_validates_at_every_budget_that_fits(name):
    grammar = compile_schema(SCHEMAS[name])
    outputs = [closed(grammar, budget, budget, haste=0) for budget in range(1, 40)]
    first = next(at for at, output in enumerate(outputs) if output.verdict)
    assert first < 30
    for output in outputs[first + 1 :]:
        assert output.verdict, output.data
        jsonschema.validate(json.loads(output.text), SCHEMAS[name])


def test_pydantic_parses_a_union_whose_tags_have_defaults():
    grammar = compile_schema(SCHEMAS["pydantic pets"])
    assert accepts(grammar, '[{"kind": "cat"}, {"kind": "dog", "room": null}]')
    assert not accepts(grammar, "[{}]")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        *((ZOD[name], good, bad) for name, (good, bad) in UNCLOSED.items()),
        ({"type": "string", "enum": ["a"], "nullable": True}, "null", '"b"'),
        ({"properties": {"a": {"type": "integer"}}}, '{"a": 1}', '{"a": 1, "b": 2}'),
        ({"properties": {"a": {}}, "additionalProperties": True}, '{"a": 1, "b": 2}', "3"),
        ({"type": "object"}, '{"a": [1, {"b": null}]}', '{"a":  1}'),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**64}, "123456789012345678", "1.5"),
        ({"$defs": {"a": {"$anchor": "it", "const": 1}}, "$ref": "#it"}, "1", "2"),
        ({"$defs": {"a/b c": {"const": 1}}, "$ref": "#/$defs/a~1b%20c"}, "1", "2"),
        ({"type": "object", "additionalProperties": {"const": 1}, "minProperties": 1}, '{"a": 1}', "{}"),
        ({"type": "boolean", "x-guidance": {"whitespace_pattern": "a"}}, "true", "atrue"),
    ],
)
def test_what_a_schema_allows(schema, good, bad):
    grammar = compile_schema(schema)
    assert accepts(grammar, good)
    assert not accepts(grammar, bad)


NODE = {"$ref": "#/$defs/node"}
DEAD = {"type": "integer", "minimum": 2, "maximum": 1}


def linked(link):
    return NODE | {"$defs": {"node": {"type": ["object", "null"], "properties": {"id": {"const": 1}, "next": link}}}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (linked(NODE | {"type": "object"}), '{"next": {"next": {}}}', '{"next": {"next": null}}'),
        (linked(NODE | {"required": ["id"]}), '{"next": {"id": 1, "next": null}}', '{"next": {"id": 1, "next": {}}}'),
        (linked({"type": "object", "anyOf": [NODE]}), '{"next": {"id": 1}}', '{"next": null}'),
        ({"properties": {"a": DEAD, "b": {}}}, '{"b": 1}', '{"a": 1}'),
        ({"anyOf": [record(a=DEAD), {"type": "null"}]}, "null", '{"a": 1}'),
        ({"items": NODE, "$defs": {"node": record(next=NODE)}}, "[]", "[{}]"),
    ],
)
def test_what_a_schema_from_the_wild_allows(schema, good, bad):
    grammar = compile_schema(schema, strict=False)
    assert accepts(grammar, good)
    assert not accepts(grammar, bad)


@pytest.mark.parametrize("pattern", [r"\d{4}-\d{2}-\d{2}", r"^.*\.(png|gif)$"])
def test_closing_finds_a_pattern_behind_free_text(pattern):
    schema = record(when={"type": "string", "pattern": pattern})
    output = closed(compile_schema(schema), 1, 30, haste=0)
    jsonschema.validate(json.loads(output.text), schema)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\d\w$", "1_", "٣é"),
        (r"^[\d\w-.]+$", "a-.1", "é"),
        (r"^[1-4]\/[5-9]$", "1/5", "1\\/5"),
        (r"b", "abc", "ac"),
        (r"^a|b$", "axx", "xax"),
        (r"^.$", "a", "\r"),
        (r"^[^]$", "\n", "ab"),
        (r"^[[&&]{\<$", "&{<", "a{<"),
        (r"^\ud83e\udd89\u00e9$", "🦉é", "é"),
        (r"^(?<year>\d{4})$", "2024", "24"),
        (r"^(?=.*\d)(?=.*[A-Z]).{4,}$", "a1Bc", "abcD"),
        (r"^(?!\.)[a.]+$", "a.", ".a"),
        (r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$", "-.5", "-."),
    ],
)
def test_patterns_mean_what_they_do_in_javascript(pattern, good, bad):
    grammar = compile_schema({"type": "string", "pattern": pattern})
    assert accepts(grammar, json.dumps(good, ensure_ascii=False))
    assert not accepts(grammar, json.dumps(bad, ensure_ascii=False))
