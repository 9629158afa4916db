"""Masks, forced tokens, markers and the formats other than JSON Schema."""

import json

import pytest

from evenstream.errors import BadRequest
from evenstream_backend.constraints.grammar import GrammarCompiler, json_rule
from evenstream_backend.engine.constraint import Verdict
from tests.support.grammars import (
    CONTACT,
    accepts,
    allowed,
    compile_format,
    compile_schema,
    generate,
    scripted_model,
    vocabulary,
)


def after(grammar, text):
    constraint = grammar.start()
    for token in grammar.lexicon.tokenize(text):
        constraint.advance(token)
    return constraint


def test_keys_are_forced_in_the_models_own_tokens_and_the_end_costs_no_step():
    text = json.dumps({"first_name": "Mara", "last_name": "Holm", "birthplace": "Oslo"})
    output = generate(compile_schema(CONTACT).start(), scripted_model(text), 100)
    assert output.tokens == vocabulary().tokenize(text)
    assert output.verdict is Verdict.COMPLETE
    assert output.num_sampled <= len(output.tokens) / 2


def test_no_control_token_is_allowed_inside_a_string():
    tokens = allowed(after(compile_schema({"type": "string"}), '"a'))
    assert len(tokens) > 40_000
    assert tokens.isdisjoint(vocabulary().control_tokens.values())


def test_a_constant_that_looks_like_a_control_token_stays_text():
    output = generate(compile_schema({"const": "<|im_start|>"}).start(), scripted_model(""), 30)
    assert output.text == '"<|im_start|>"'
    assert set(output.tokens).isdisjoint(vocabulary().control_tokens.values())


def test_every_end_token_is_allowed_exactly_when_the_grammar_accepts():
    grammar, end_ids = compile_format("regex", "[0-9]{2,3}"), vocabulary().end_ids
    assert allowed(after(grammar, "1")).isdisjoint(end_ids)
    assert allowed(after(grammar, "12")) > end_ids
    assert after(grammar, "12").verdict is None
    assert allowed(after(grammar, "123")) == end_ids
    assert after(grammar, "123").verdict is Verdict.COMPLETE


def test_a_token_that_the_grammar_forbids_is_refused_and_harms_no_other_output():
    grammar = compile_schema({"type": "boolean"})
    with pytest.raises(BadRequest, match="does not allow token"):
        after(grammar, "maybe")
    assert after(grammar, "true").verdict is Verdict.COMPLETE


@pytest.mark.parametrize(
    ("kind", "source", "good", "bad"),
    [
        ("json_object", "", '{"a": 1}', "[1]"),
        ("regex", r"^\d+/\w\n$", "12/a\n", "٣/a\n"),
        ("gbnf", 'root ::= word "s"\nword ::= [a-z]+  # a comment', "cats", "cat"),
        ("gbnf", 'root ::= "(" root ")" | "x"', "((x))", "(x"),
        ("gbnf", 'root ::= list\nlist ::= "[" list? "]"', "[[]]", "[[]"),
        ("lark", 'start: item ("," item)* // a comment\nitem: /[a-z]+/', "a,bc", "a,"),
    ],
)
def test_other_formats(kind, source, good, bad):
    grammar = compile_format(kind, source)
    assert accepts(grammar, good)
    assert not accepts(grammar, bad)


def test_choices_may_share_a_start_and_hold_any_character():
    choices = ("yes", "yes, but", 'a "b" \\ /c/\n\x7f🦉', *(f"label {number}" for number in range(3000)))
    grammar = compile_format("choices", choices=choices)
    assert all(accepts(grammar, choice) for choice in choices[:10])
    assert not accepts(grammar, "yes,")


DEEP_TERMINALS = "start: T0\n" + "".join(f'T{n}: "a" T{n + 1}?\n' for n in range(30_000)) + 'T30000: "a"'


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        ("regex", "[a-", "response_format.regex cannot be compiled: .*unclosed character class"),
        ("regex", "(?=a)b", "response_format.regex cannot be compiled: .*look-around"),
        ("regex", "", "response_format.regex is empty"),
        ("regex", "a" * (2**20 + 1), "the limit is 1048576"),
        ("choices", "", "response_format.choices needs at least one"),
        ("gbnf", "root ::= missing", "response_format.gbnf cannot be compiled: Rule 'missing' not found"),
        ("gbnf", "root ::= " + "(" * 5000, "response_format.gbnf cannot be compiled"),
        ("lark", 'start: "a"\nitem "b"', r"response_format.lark cannot be compiled: 2\(6\)"),
        ("lark", 'start: again\nagain: again "x"', "dead end"),
        ("lark", "start: <|no_such_token|>", "no_such_token"),
        ("lark", DEEP_TERMINALS, "response_format.lark cannot be compiled"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_grammar_is_refused_by_name(kind, source, message):
    with pytest.raises(BadRequest, match=message):
        compile_format(kind, source)


def test_a_schema_that_multiplies_out_is_refused():
    pair = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]
    with pytest.raises(BadRequest, match="response_format"):
        compile_schema({"type": "object", "allOf": pair})


def test_an_output_that_breaks_a_shared_grammar_fails_alone():
    source = "x[0-9]{3}|y(((a{1000}){1000}){1000})"
    grammar = compile_format("regex", source)
    assert compile_format("regex", source) is grammar
    bystander = after(grammar, "x1")
    with pytest.raises(BadRequest, match="too complex to follow"):
        generate(after(grammar, "y"), scripted_model(""), 10**6)
    assert generate(bystander, scripted_model("23"), 5).text == "23"
    assert bystander.verdict is Verdict.COMPLETE
    assert compile_format("regex", source) is not grammar


class SentencePieceLike:
    """Bytes, with a space before any text, and added tokens that match anywhere."""

    words = (b"</s>", b"<think>", b"<b>", b"   ")
    pieces = (*(bytes([byte]) for byte in range(256)), *words)
    end_ids = frozenset({256})
    adds_space_prefix = True

    def __init__(self):
        self.control_tokens = {"</s>": 256}
        self.added_tokens = {"<think>": 257, "<b>": 258, "   ": 259}

    def tokenize(self, text, parse_special=False):
        first, *rest = f" {text}".encode().split(b"<think>")
        return [*first, *(token for part in rest for token in (257, *part))]


def test_forced_text_gains_no_space_and_no_marker():
    small = SentencePieceLike()
    grammar = GrammarCompiler(small).compile(f"start: {json_rule({'const': 'a<think>'})}", field="f")
    assert bytes(grammar.start().forced_tokens()) == b'"a<think>"'


def test_markers_are_spelt_by_id_and_kept_out_of_free_text():
    small = GrammarCompiler(SentencePieceLike())
    assert small.spell('<think>\n"<b>') == r'<[257]> "\n\"<b>"'
    constraint = small.compile(f"start: {small.spell('<think>')} /.+/", field="f").start()
    assert constraint.forced_tokens() == [257]
    constraint.advance(257)
    assert allowed(constraint, 260) & {256, 257, 258, 259} == {258, 259}
