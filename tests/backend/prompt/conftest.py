import pytest

from evenstream_backend.constraints.grammar import compiler


@pytest.fixture
def no_trial_process(monkeypatch):
    """These tests compile hundreds of harmless grammars, and need no process to try each one in."""
    monkeypatch.setattr(compiler, "try_grammar", lambda lark, field: lark)
