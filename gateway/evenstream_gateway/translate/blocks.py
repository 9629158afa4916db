"""An assistant's turn as a row of blocks, which open, grow and close one after another."""

import base64
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from pydantic_core import to_json

from evenstream.errors import EvenstreamError
from evenstream.v1 import inference_pb2 as pb

Event = Mapping[str, object]
Events = Iterator[Event]

_PACKED = "evenstream.1."


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


@dataclass
class Block:
    kind: Kind
    pieces: list[str] = field(default_factory=list)
    call_id: str = ""
    name: str = ""
    logprobs: list[pb.TokenLogprobs] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


def blocks_in(delta: pb.Delta) -> Iterator[Block]:
    """Each has one piece. A call without an id is more of the call before it."""
    if delta.reasoning:
        yield Block(Kind.REASONING, [delta.reasoning])
    if delta.text:
        yield Block(Kind.TEXT, [delta.text])
    for call in delta.tool_calls:
        yield Block(Kind.CALL, [call.arguments], call.id, call.name)


def assistant_turn(blocks: Sequence[Block]) -> pb.Message:
    def text_of(kind: Kind) -> str:
        return "\n".join(filter(None, (block.text for block in blocks if block.kind is kind)))

    calls = [block for block in blocks if block.kind is Kind.CALL]
    return pb.Message(
        role="assistant",
        reasoning_content=text_of(Kind.REASONING),
        content=text_of(Kind.TEXT),
        tool_calls=[pb.ToolCall(id=call.call_id, name=call.name, arguments=call.text) for call in calls],
    )


def pack_reasoning(text: str) -> str:
    """For a field that a client sends back unread, so that no gateway need keep it. It is no secret."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """Empty for what another server wrote."""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED)).decode() if packed.startswith(_PACKED) else ""
    except ValueError:
        return ""


class BlockWriter(ABC):
    """The pipeline's `Writer` and the relay's `EventStream`. A dialect says which events each moment has.

    Those methods are generators, so a plain reply never builds an event.
    """

    def __init__(self, *, streams: bool) -> None:
        self.blocks: list[Block] = []
        """While the answer runs, the last one is open."""
        self.accepted = pb.Accepted()
        """Empty until `start`. While a model loads, silence and failure come before that."""
        self.ending: pb.Finished | None = None
        self._streams = streams
        self._has_ended = False
        self._held_logprobs: list[pb.TokenLogprobs] = []
        """Those of tokens whose text has yet to come."""

    def start(self, accepted: pb.Accepted) -> bytes:
        self.accepted = accepted
        return self._send(self.on_start())

    def delta(self, delta: pb.Delta) -> bytes:
        self._held_logprobs += delta.logprobs
        return b"".join(map(self._add, blocks_in(delta)))

    def finished(self, finished: pb.Finished) -> bytes:
        opening = b"" if self.blocks else self._open(Block(Kind.TEXT))  # Callers read the first block unchecked.
        self.ending = finished
        return opening + self._send(self.on_close(self.blocks[-1]))

    def end(self, usage: pb.Usage) -> bytes:
        self._has_ended = True
        reply = self.conclude(usage)
        return self._send(self.on_end(reply)) if self._streams else to_json(reply, by_alias=True, inf_nan_mode="null")

    def keep_alive(self) -> bytes:
        """One can fall due just as the last events are on their way out, and must not overtake them."""
        return b"" if self._has_ended else self._send(self.on_silence())

    def failure(self, error: EvenstreamError) -> bytes:
        return self._send(self.on_failure(error))

    @abstractmethod
    def conclude(self, usage: pb.Usage) -> Event:
        """The whole reply."""

    @abstractmethod
    def on_start(self) -> Events: ...

    @abstractmethod
    def on_open(self, block: Block) -> Events: ...

    @abstractmethod
    def on_piece(self, more: Block) -> Events:
        """`more` is what the open block has just gained."""

    @abstractmethod
    def on_close(self, block: Block) -> Events: ...

    @abstractmethod
    def on_end(self, reply: Event) -> Events: ...

    @abstractmethod
    def on_silence(self) -> Events: ...

    @abstractmethod
    def on_failure(self, error: EvenstreamError) -> Events: ...

    def _add(self, more: Block) -> bytes:
        data = b""
        if not self.blocks or self.blocks[-1].kind is not more.kind or more.call_id:
            if self.blocks:
                data += self._send(self.on_close(self.blocks[-1]))
            data += self._open(Block(more.kind, [], more.call_id, more.name))
        if more.text:
            more.logprobs, self._held_logprobs = self._held_logprobs, []
            self.blocks[-1].pieces += more.pieces
            self.blocks[-1].logprobs += more.logprobs
            data += self._send(self.on_piece(more))
        return data

    def _open(self, block: Block) -> bytes:
        self.blocks.append(block)
        return self._send(self.on_open(block))

    def _send(self, events: Events) -> bytes:
        return b"".join(map(_encode, events)) if self._streams else b""


def _encode(event: Event) -> bytes:
    """In ASCII, because some line readers also split at U+2028."""
    return b"event: %b\ndata: %b\n\n" % (str(event["type"]).encode(), to_json(event, by_alias=True, ensure_ascii=True))
