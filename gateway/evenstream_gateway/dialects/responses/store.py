"""Finished responses, in this gateway's memory. Only the event loop may touch it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cachetools import TTLCache

from evenstream.v1 import inference_pb2 as pb

Key = tuple[str | None, str]
"""The API key that made a response, and its id. To any other key it does not exist."""

_OVERHEAD_BYTES = 600
"""An allowance for an entry's Python objects."""


@dataclass(frozen=True, slots=True)
class Stored:
    """Bytes, so that its size is known. It has its whole conversation, and so outlives the responses before it."""

    response_json: bytes
    packed_conversation: bytes

    @property
    def conversation(self) -> Sequence[pb.Message]:
        return pb.GenerateRequest.FromString(self.packed_conversation).messages

    @property
    def num_bytes(self) -> int:
        return len(self.response_json) + len(self.packed_conversation) + _OVERHEAD_BYTES


class ResponseStore:
    """When it is full, the least recently used go first."""

    def __init__(self, max_bytes: int, lifetime_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._entries: TTLCache[Key, Stored] = TTLCache(max_bytes, lifetime_s, clock, lambda entry: entry.num_bytes)

    def put(self, key: Key, response_json: bytes, conversation: Sequence[pb.Message]) -> bool:
        """False if it is larger than the whole store."""
        entry = Stored(response_json, pb.GenerateRequest(messages=conversation).SerializeToString())
        if entry.num_bytes > self._entries.maxsize:
            return False
        self._entries[key] = entry
        return True

    def get(self, key: Key) -> Stored | None:
        return self._entries.get(key)

    def delete(self, key: Key) -> bool:
        return self._entries.pop(key, None) is not None
