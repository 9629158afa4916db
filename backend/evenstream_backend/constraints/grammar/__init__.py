"""Holds output to a grammar: Lark text goes in, and the engine's `Constraint` comes out."""

from evenstream_backend.constraints.grammar.compiler import GrammarCompiler
from evenstream_backend.constraints.grammar.guard import guard
from evenstream_backend.constraints.grammar.matching import Grammar, GrammarConstraint
from evenstream_backend.constraints.grammar.rules import AnswerRule, answer_rule, json_rule

__all__ = ["AnswerRule", "Grammar", "GrammarCompiler", "GrammarConstraint", "answer_rule", "guard", "json_rule"]
