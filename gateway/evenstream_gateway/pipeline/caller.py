"""What the pipeline needs of whoever asks. An `Exchange` and its `Relay` are one such pair; a batch has others."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from evenstream_gateway.backends.replica import Metadata
from evenstream_gateway.http.exchange import Gateway


class Caller(Protocol):
    @property
    def gateway(self) -> Gateway: ...

    @property
    def metadata(self) -> Metadata:
        """Goes with each RPC: the request's id and its key."""

    @property
    def figures(self) -> dict[str, int]:
        """The pipeline leaves its token counts and times here."""

    @property
    def elapsed_ms(self) -> int: ...


@dataclass(frozen=True)
class DetachedCaller:
    """For work with no connection behind it. Cancelling its task cancels the RPC."""

    gateway: Gateway
    metadata: Metadata
    figures: dict[str, int] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)

    @property
    def elapsed_ms(self) -> int:
        return round((time.monotonic() - self.started) * 1000)


class Sink(Protocol):
    def accept(self, headers: Mapping[str, str]) -> None:
        """The request is at work, or waits for its model to load."""

    async def write(self, data: bytes) -> None:
        """A part of a stream. A plain reply has none."""


class NoSink:
    def accept(self, headers: Mapping[str, str]) -> None:
        pass

    async def write(self, data: bytes) -> None:
        pass


NO_SINK = NoSink()
