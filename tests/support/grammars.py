"""Drives a constraint as the engine does, with a made-up model."""

import json
from dataclasses import dataclass
from functools import cache

import numpy as np

from evenstream_backend.constraints.grammar import GrammarCompiler, answer_rule
from evenstream_backend.engine.constraint import Verdict
from evenstream_backend.llama.weights import Weights
from evenstream_backend.models import resolve
from evenstream_backend.request import FormatKind, ResponseFormat
from evenstream_backend.settings import STARTER_MODEL

SHORT_TEXT = {"type": "string", "minLength": 1, "maxLength": 24}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


CONTACT = record(first_name=SHORT_TEXT, last_name=SHORT_TEXT, birthplace=SHORT_TEXT)


@cache
def vocabulary():
    return Weights(resolve(STARTER_MODEL).path, vocabulary_only=True).vocabulary


@cache
def compiler():
    return GrammarCompiler(vocabulary())


def compile_format(kind, source="", **options):
    rule = answer_rule(ResponseFormat(FormatKind(kind), source, **options))
    return compiler().compile(f"start: {rule.expression}", field="response_format")


def compile_schema(schema, strict=True):
    return compile_format("json_schema", json.dumps(schema), strict=strict)


def allowed(constraint, size=None):
    logits = np.zeros(size or len(vocabulary().pieces), dtype=np.float32)
    constraint.restrict(logits)
    return set(np.flatnonzero(logits == 0).tolist())


def accepts(grammar, text):
    tokens = [*grammar.lexicon.tokenize(text), min(grammar.lexicon.end_ids)]
    return grammar.start().matcher.validate_tokens(tokens) == len(tokens)


@cache
def _noise():
    return np.random.default_rng(0).standard_normal(2 * len(vocabulary().pieces), dtype=np.float32)


@cache
def _punctuation():
    return np.array([any(mark in piece for mark in b'"]},') for piece in vocabulary().pieces], dtype=np.float32)


def random_model(seed, haste=1.5):
    """Seeded noise. `haste` is its liking for the punctuation that ends values."""
    rng, size = np.random.default_rng(seed), len(vocabulary().pieces)
    return lambda _: _noise()[(start := rng.integers(size)) : start + size] + haste * _punctuation()


def scripted_model(text):
    """Wants to write `text`, then to end."""
    script, pieces = text.encode(), vocabulary().pieces

    def logits_after(written):
        logits = np.zeros(len(pieces), dtype=np.float32)
        rest = script[len(written) :][:40].decode(errors="ignore") if script.startswith(written) else ""
        logits[vocabulary().tokenize(rest)[0] if rest else vocabulary().eos_id] = 30
        return logits

    return logits_after


@dataclass
class Output:
    tokens: list[int]
    num_sampled: int
    verdict: Verdict | None
    data: bytes

    @property
    def text(self):
        return self.data.decode()


def generate(constraint, model, max_tokens):
    """An end token counts as the verdict COMPLETE."""
    output = Output([], 0, None, b"")
    while not output.verdict and len(output.tokens) < max_tokens:
        tokens = constraint.forced_tokens()
        if not tokens:
            logits = model(output.data)
            constraint.restrict(logits)
            tokens = [int(logits.argmax())]
            output.num_sampled += 1
        for token in tokens[: max_tokens - len(output.tokens)]:
            if token in vocabulary().end_ids:
                output.verdict = Verdict.COMPLETE
                break
            constraint.advance(token)
            output.tokens.append(token)
            output.data += vocabulary().pieces[token]
            output.verdict = constraint.verdict
    return output
