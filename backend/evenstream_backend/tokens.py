"""Prompts and runs of token ids, packed so that comparing and searching them never loops in Python."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Tokens: TypeAlias = "array[int]"

_MAX_MISALIGNED = 8  # Bytes can match across two ids, and a prompt could be made to do so all along.


def pack(tokens: Iterable[int] = ()) -> Tokens:
    return array("i", tokens)


@dataclass(frozen=True)
class Media:
    """What an encoder turns into rows of embeddings in one go, such as one tile of a picture."""

    digest: bytes
    """A full hash of all that decides the rows: the file, the size that it was scaled to, and the tile's index."""
    num_tokens: int
    source: Any = field(default=None, compare=False, repr=False)
    """What the encoder and the model need of it. The engine only hands it on."""
    is_indivisible: bool = False
    """Its rows attend to each other, so they must all go in one pass."""

    def stand_ins(self) -> Tokens:
        """Negative ids that spell out the digest, so that comparing two prompts compares their media too."""
        words = np.frombuffer(hashlib.shake_256(self.digest).digest(4 * self.num_tokens), "<i4")
        return pack((words | np.int32(-(2**31))).tolist())


class MediaSpan(NamedTuple):
    start: int
    media: Media

    @property
    def stop(self) -> int:
        return self.start + self.media.num_tokens


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    """An id for each place in the context. Those inside `spans` are stand-ins, not the vocabulary's."""
    spans: tuple[MediaSpan, ...] = ()

    @classmethod
    def join(cls, parts: Iterable[Sequence[int] | Media]) -> "Prompt":
        tokens, spans = pack(), []
        for part in parts:
            if isinstance(part, Media):
                spans.append(MediaSpan(len(tokens), part))
            tokens.extend(part.stand_ins() if isinstance(part, Media) else part)
        return cls(tokens, tuple(spans))

    def __len__(self) -> int:
        return len(self.tokens)


def common_prefix(a: Tokens, b: Tokens) -> int:
    length = min(len(a), len(b))
    if length == 0:
        return 0
    differs = np.frombuffer(a, np.intc, length) != np.frombuffer(b, np.intc, length)
    first = int(differs.argmax())
    return first if differs[first] else length


def outside_media(tokens: Tokens, length: int) -> int:
    """`length`, or where the stand-ins begin if it falls among them. Only whole media are compared or cut off."""
    if not 0 < length < len(tokens) or tokens[length] >= 0:
        return length
    text = np.flatnonzero(np.frombuffer(tokens, np.intc, length) >= 0)
    return int(text[-1]) + 1 if text.size else 0


def find_earlier(tokens: Tokens, length: int) -> int | None:
    """The position just after the latest earlier occurrence of the last `length` tokens."""
    data, size = tokens.tobytes(), tokens.itemsize
    needle = data[-length * size :]
    end = len(data) - size
    for _ in range(_MAX_MISALIGNED):
        if (start := data.rfind(needle, 0, end)) < 0:
            break
        if start % size == 0:
            return start // size + length
        end = start + len(needle) - 1
    return None
