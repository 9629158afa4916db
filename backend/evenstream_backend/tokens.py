"""Runs of token ids, packed so that comparing and searching them never loops in Python."""

from array import array
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

Tokens: TypeAlias = "array[int]"


def pack(tokens: Iterable[int] = ()) -> Tokens:
    return array("i", tokens)


def common_prefix(a: Tokens, b: Tokens) -> int:
    length = min(len(a), len(b))
    if length == 0:
        return 0
    differs = np.frombuffer(a, np.intc, length) != np.frombuffer(b, np.intc, length)
    first = int(differs.argmax())
    return first if differs[first] else length


def find_earlier(tokens: Tokens, length: int) -> int | None:
    """The position just after the latest earlier occurrence of the last `length` tokens."""
    data, size = tokens.tobytes(), tokens.itemsize
    needle = data[-length * size :]
    end = len(data) - size
    while (start := data.rfind(needle, 0, end)) >= 0:
        if start % size == 0:
            return start // size + length
        end = start + len(needle) - 1
    return None
