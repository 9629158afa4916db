import pytest

from evenstream_backend.constraints.grammar import compiler, walk
from evenstream_backend.constraints.output_plan import OutputPlanner


@pytest.fixture
def no_trial_process(monkeypatch):
    """These tests compile hundreds of harmless grammars, and need no process to try or to walk each one in."""
    compile_ = OutputPlanner._compile
    monkeypatch.setattr(compiler, "try_grammar", lambda lark, field: lark)
    monkeypatch.setattr(OutputPlanner, "_compile", lambda self, source, is_plain: compile_(self, source, is_plain=True))
    monkeypatch.setattr(walk, "_MAX_LOCAL_S", float("inf"))
