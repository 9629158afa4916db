"""Keeps a caller's text from becoming control tokens.

Before rendering, `SEAL` goes inside everything in the caller's strings that is, or could join up to be, a
control token. So every control token left in the rendered text is the template's own. The tokenizer
takes the seals out again.
"""

import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from evenstream.errors import BadRequest
from evenstream_backend.cancellation import check_cancelled
from evenstream_backend.vocabulary import Vocabulary

SEAL = f"0{secrets.randbits(64):020}"
"""Digits pass unchanged through a template's filters, such as `tojson`, `trim` and `upper`."""
_MAX_SEALS = 2**17


def turn_markers(vocabulary: Vocabulary) -> dict[str, int]:
    """Control tokens, and the added tokens that do their job, such as gpt-oss's `<|start|>`."""
    added = {
        text: token
        for text, token in vocabulary.added_tokens.items()
        if token in vocabulary.end_ids or re.fullmatch(r"<[|\uff5c].+>|<.+[|\uff5c]>", text)
    }
    return {**vocabulary.control_tokens, **added}


class TokenFinder:
    """Finds special tokens' texts. One regular expression would be slow with the thousands that some models have."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.texts = frozenset(filter(None, texts))
        self._prefixes = {text[:end] for text in self.texts for end in range(1, len(text) + 1)}
        first_chars = "|".join(re.escape(char) for char in {text[0] for text in self.texts})
        self.first_char = re.compile(first_chars or "(?!)")

    def beginnings(self, text: str, start: int = 0) -> Iterator[tuple[int, int, str | None]]:
        """Each span that is the beginning of a token, with the longest whole token in it."""
        for found in self.first_char.finditer(text, start):
            check_cancelled()
            start = end = found.start()
            whole = None
            while end < len(text) and (prefix := text[start : end + 1]) in self._prefixes:
                end += 1
                whole = prefix if prefix in self.texts else whole
            yield start, end, whole

    def tokens(self, text: str, start: int = 0) -> Iterator[tuple[int, str]]:
        """Each whole token and where it starts, none overlapping."""
        for position, _, whole in self.beginnings(text, start):
            if whole and position >= start:
                yield position, whole
                start = position + len(whole)


class SpecialTokenEscaper:
    def __init__(self, controls: Iterable[str]) -> None:
        self._finder = TokenFinder(controls)
        # Templates trim strings, join them, and cut tags such as <think> out of them.
        self._joint = re.compile(rf"\s*(?:\Z|{self._finder.first_char.pattern})")
        self._endings = {text[start:] for text in self._finder.texts for start in range(1, len(text))}
        self._ending_lengths = sorted({len(ending) for ending in self._endings})
        self._cores = {re.sub(r"^\W+|\W+$", "", text) for text in self._finder.texts}

    def text(self, text: str) -> str:
        check_cancelled()
        beginnings = self._finder.beginnings(text)
        risky = (start + 1 for start, end, whole in beginnings if whole or self._joint.match(text, end))
        if len(cuts := list(islice(risky, _MAX_SEALS + 1))) > _MAX_SEALS:
            message = f"A text spells or begins the model's control tokens more than {_MAX_SEALS} times. Send less."
            raise BadRequest(message, field="messages", code="limit_exceeded")
        # The template may have written a token's beginning just before this text.
        solid = text.lstrip()
        if any(solid[:length] in self._endings for length in self._ending_lengths):
            cuts = sorted([len(text) - len(solid), *cuts])
        return SEAL.join(text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))

    def name(self, name: str) -> str:
        """A template may put a name between brackets, as in `<|name|>`."""
        return name + SEAL if name and name in self._cores else self.text(name)

    def value(self, value: Any) -> Any:
        """Escapes every string of a JSON value, keys too."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, Mapping):
            return {self.text(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        return value
