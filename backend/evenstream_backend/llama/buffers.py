"""What llama.cpp has allocated, and where, read from the log of a load."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

RAM = "RAM"
WEIGHTS, CACHE, SCRATCH = "weights", "KV cache", "scratch"

Buffers: TypeAlias = Counter[tuple[str, str]]
"""Bytes by place and purpose. A place is `RAM` or a GPU's name."""

_PURPOSES = {"model": WEIGHTS, "KV": CACHE, "RS": CACHE, "compute": SCRATCH}
_BUFFER = re.compile(r"(\S+) +(model|KV|RS|compute) buffer size = +([\d.]+) MiB")
_IN_RAM = re.compile(r"CPU.*|AMX|BLAS|.*_Host")
_CACHE = re.compile(r"(llama_kv_cache|llama_memory_recurrent): size = +([\d.]+) MiB \( *(\d+) cells")
_WINDOW_FOLLOWS = re.compile(r"creating +SWA KV cache")


class CellBytes(NamedTuple):
    attention: int
    """A token in the layers that see the whole context."""
    window: int
    """A token in the layers that see a sliding window."""
    recurrent: int
    """A slot's state, whatever its length."""


def read_buffers(log: Iterable[str]) -> Buffers:
    buffers: Buffers = Counter()
    for line in log:
        if match := _BUFFER.search(line):
            place = RAM if _IN_RAM.fullmatch(match[1]) else match[1].removesuffix("_Mapped")
            buffers[place, _PURPOSES[match[2]]] += _bytes(match[3])
    return buffers


def read_cell_bytes(log: Iterable[str]) -> CellBytes:
    """Right for any architecture, which arithmetic on the header would not be."""
    sizes, kind = dict.fromkeys(CellBytes._fields, 0), "attention"
    for line in log:
        if _WINDOW_FOLLOWS.search(line):
            kind = "window"
        elif match := _CACHE.search(line):
            sizes["recurrent" if "recurrent" in match[1] else kind] += _bytes(match[2]) // int(match[3])
            kind = "attention"
    return CellBytes(**sizes)


def _bytes(mebibytes: str) -> int:
    return round(float(mebibytes) * 2**20)
