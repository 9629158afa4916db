"""The loop guard, and steering to a valid end."""

import json

import pytest

from evenstream_backend.constraints.grammar import guard, json_rule
from evenstream_backend.constraints.grammar.endings import find_ending
from evenstream_backend.engine.constraint import Verdict
from tests.support.grammars import (
    CONTACT,
    allowed,
    compile_format,
    compile_schema,
    compiler,
    generate,
    random_model,
    record,
    scripted_model,
    vocabulary,
)

ZEROS = {"type": "array", "items": {"type": "integer"}}
PEOPLE = {"type": "array", "items": CONTACT}
MARA = {"first_name": "Mara", "last_name": "Holm", "birthplace": "Oslo"}


def guarded(grammar, max_tokens=5000, close=False, in_answer=True):
    return guard(grammar.start(), max_tokens=max_tokens, close=close, in_answer=lambda: in_answer)


def feed(constraint, tokens):
    """Replays tokens until there is a verdict. Returns it and their number."""
    for count, token in enumerate(tokens, 1):
        constraint.advance(token)
        if constraint.verdict:
            return constraint.verdict, count
    return None, len(tokens)


def tokens_of(document):
    return vocabulary().tokenize(json.dumps(document))


@pytest.mark.parametrize(
    ("schema", "document"),
    [
        ({"type": "string"}, "again and " * 1000),
        ({"type": "string", "maxLength": 20_000}, "Then the river rose, and the town waited for a boat. " * 100),
        ({"type": "number"}, 10**2000),
        (ZEROS, [0] * 1000),
        (PEOPLE, [MARA] * 100),
        ({"type": "object"}, {"a": [{"b": "c", "d": [1, 1, 1, 1, 1, 1, 1, 1, 1, 1]}] * 100}),
    ],
    ids=["words", "sentences", "digits", "zeros", "objects", "a cycle with a cycle inside"],
)
def test_a_loop_is_stopped_within_a_few_hundred_tokens(schema, document):
    verdict, num_tokens = feed(guarded(compile_schema(schema)), tokens_of(document))
    assert verdict is Verdict.LOOPING
    assert num_tokens < 500


@pytest.mark.parametrize(
    ("schema", "document"),
    [
        (ZEROS | {"minItems": 200, "maxItems": 200}, [0] * 200),
        (ZEROS | {"minItems": 200}, [0] * 230),
        (ZEROS | {"minItems": 1200}, [0] * 1200),
        (PEOPLE | {"minItems": 40}, [MARA] * 40),
        ({"const": "one red kite " * 300}, "one red kite " * 300),
        ({"type": "string", "minLength": 2000}, "la " * 667),
        (ZEROS, [0] * 100),
        (ZEROS, [int(number % 41 == 0) * number for number in range(1000)]),
        (PEOPLE, [MARA | {"birthplace": f"Ward {number}"} for number in range(60)]),
    ],
    ids=["exact", "at least", "very many", "objects", "const", "minLength", "a hundred", "sparse", "similar rows"],
)
def test_honest_repetition_passes(schema, document):
    tokens = tokens_of(document)
    assert feed(guarded(compile_schema(schema)), tokens) == (Verdict.COMPLETE, len(tokens))


def test_repetition_is_a_loop_once_the_schema_no_longer_requires_it():
    verdict, num_tokens = feed(guarded(compile_schema(ZEROS | {"minItems": 200})), tokens_of([0] * 1000))
    assert verdict is Verdict.LOOPING
    assert len(tokens_of([0] * 200)) < num_tokens < len(tokens_of([0] * 330))


def test_a_loop_in_reasoning_is_stopped():
    lark = f"start: /(.|\\n)*/ {compiler().spell('<|im_start|>')} {json_rule(CONTACT)}"
    constraint = guarded(compiler().compile(lark, field="f"), in_answer=False)
    assert feed(constraint, vocabulary().tokenize("Wait, no. " * 200))[0] is Verdict.LOOPING


def test_closing_keeps_what_was_written():
    grammar, text = compile_schema(record(story={"type": "string"}, done={"type": "boolean"})), "word " * 200
    output = generate(guarded(grammar, 40, close=True), scripted_model(json.dumps({"story": text})), 40)
    assert output.verdict is Verdict.CLOSED
    assert json.loads(output.text)["story"].startswith("word " * 25)


@pytest.mark.parametrize("max_tokens", range(30, 90, 7))
def test_a_list_that_is_cut_short_is_reported(max_tokens):
    constraint = guarded(compile_schema(PEOPLE), max_tokens, close=True)
    output = generate(constraint, scripted_model(json.dumps([MARA] * 9)), max_tokens)
    assert output.verdict is Verdict.CLOSED
    assert json.loads(output.text)[0]["first_name"] == "Mara"


def test_a_document_that_just_fits_is_untouched():
    tokens = tokens_of([MARA] * 2)
    constraint = guarded(compile_schema(PEOPLE), len(tokens) + 2, close=True)
    output = generate(constraint, scripted_model(json.dumps([MARA] * 2)), len(tokens) + 2)
    assert (output.tokens, output.verdict) == (tokens, Verdict.COMPLETE)


def test_a_document_that_cannot_fit_is_simply_cut():
    output = generate(guarded(compile_schema(CONTACT), 9, close=True), scripted_model(json.dumps(MARA)), 9)
    assert (output.tokens, output.verdict) == (tokens_of(MARA)[:9], None)


def test_nothing_is_steered_outside_the_answer():
    grammar = compile_schema({"type": "string"})
    output = generate(guarded(grammar, 20, close=True, in_answer=False), random_model(1, haste=-9), 20)
    assert output == generate(grammar.start(), random_model(1, haste=-9), 20)
    assert output.verdict is None


def test_a_regex_is_closed_too():
    output = generate(guarded(compile_format("regex", r"[a-z ]+\."), 12, close=True), random_model(3, haste=0), 12)
    assert (output.verdict, output.text[-1]) == (Verdict.CLOSED, ".")


def test_a_replay_of_the_tokens_reaches_the_same_state():
    grammar = compile_schema(PEOPLE | {"minItems": 2})
    whole = generate(guarded(grammar, 70, close=True), random_model(5, haste=0), 70)
    live = guarded(grammar, 70, close=True)
    for count, token in enumerate(whole.tokens):
        if count % 5 == 0:
            resumed = guarded(grammar, 70, close=True)
            feed(resumed, whole.tokens[:count])
            assert (resumed.forced_tokens(), allowed(resumed)) == (live.forced_tokens(), allowed(live))
        live.advance(token)
    assert live.verdict in (Verdict.COMPLETE, Verdict.CLOSED)


def test_a_replay_of_a_forced_ending_is_closed_too():
    grammar = compile_schema(record(story={"type": "string"}))
    whole = generate(guarded(grammar, 20, close=True), scripted_model(json.dumps({"story": "word " * 99})), 20)
    assert feed(guarded(grammar, 20, close=True), whole.tokens) == (Verdict.CLOSED, 20)


def test_a_search_for_an_ending_gives_up_when_its_work_is_done():
    grammar = compile_schema({"type": "array", "minItems": 3, "items": {"type": "string", "minLength": 100}})

    def ending(max_work):
        return find_ending(grammar.start().matcher, grammar.lexicon, b"", max_work=max_work)

    assert json.loads(grammar.lexicon.text_of(ending(10_000))) == ["x" * 100] * 3
    assert ending(1_000) is None
