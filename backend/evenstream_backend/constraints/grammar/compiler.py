"""Compiles Lark grammars for one vocabulary, under limits and with a cache."""

import threading
from collections import OrderedDict

from evenstream.limits import MAX_SCHEMA_BYTES
from evenstream_backend.constraints.grammar.lexicon import Lexicon
from evenstream_backend.constraints.grammar.matching import Grammar, Masker
from evenstream_backend.constraints.grammar.trial import try_grammar
from evenstream_backend.vocabulary import Vocabulary

_MAX_CACHED_GRAMMARS = 32
_MAX_CACHED_CHARS = MAX_SCHEMA_BYTES


class GrammarCompiler:
    """Thread-safe. Building one indexes the whole vocabulary, so do it once."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.lexicon = Lexicon(vocabulary)
        self._masker = Masker(len(vocabulary.pieces))
        self._cache: OrderedDict[tuple[str, str], Grammar] = OrderedDict()
        self._lock = threading.Lock()

    def spell(self, text: str) -> str:
        """A Lark expression for literal text, in which control and added tokens stand for themselves."""
        return self.lexicon.spell(text)

    def compile(self, lark: str, *, field: str) -> Grammar:
        """Raises `BadRequest`, naming `field`, for a grammar that is wrong or too costly."""
        with self._lock:
            grammar = self._cache.get((lark, field))
        if grammar is None:
            try_grammar(lark, field=field)
        if grammar is None or grammar.is_worn:
            grammar = Grammar(lark, self.lexicon, self._masker, field)
            grammar.check()
        self._remember((lark, field), grammar)
        return grammar

    def _remember(self, key: tuple[str, str], grammar: Grammar) -> None:
        with self._lock:
            self._cache[key] = grammar
            self._cache.move_to_end(key)
            while len(self._cache) > 1 and self._is_overfull():
                self._cache.popitem(last=False)

    def _is_overfull(self) -> bool:
        return len(self._cache) > _MAX_CACHED_GRAMMARS or sum(len(lark) for lark, _ in self._cache) > _MAX_CACHED_CHARS
