"""Small clients for the gRPC API. Both raise `EvenstreamError`s and resume a stream whose backend is lost."""

import itertools
import time
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, cast

import grpc

from evenstream.channel import ClientTls, open_async_channel, open_channel
from evenstream.errors import from_rpc_error
from evenstream.metadata import AUTHORIZATION, REQUEST_ID, request_id_from
from evenstream.resume import follow, follow_async
from evenstream.v1 import inference_pb2 as pb
from evenstream.v1.inference_pb2_grpc import InferenceServiceStub

DEFAULT_TARGET = "127.0.0.1:50051"


def image_part(image: bytes | Path | str, *, low_detail: bool = False) -> pb.Part:
    """An item for a message's `parts`, from a picture's file or its bytes."""
    data = image if isinstance(image, bytes) else Path(image).read_bytes()
    return pb.Part(image=pb.Image(data=data, low_detail=low_detail))


class _BaseClient:
    def __init__(self, channels: list[Any], api_key: str | None, wait_s: float) -> None:
        self._channels = channels
        self._stubs: list[Any] = [InferenceServiceStub(channel) for channel in channels]
        self._turns = itertools.count()
        self._metadata = ((AUTHORIZATION, f"Bearer {api_key}"),) if api_key else ()
        self._wait_s = wait_s

    def _generate_calls(self, timeout_s: float | None, request_id: str | None) -> Any:
        """A function that starts one request's call, on the next replica each time, under one deadline."""
        turns = itertools.count(next(self._turns))
        metadata = (*self._metadata, (REQUEST_ID, request_id_from(request_id)))
        deadline = None if timeout_s is None else time.monotonic() + timeout_s

        def start(request: pb.GenerateRequest) -> Any:
            left_s = None if deadline is None else deadline - time.monotonic()
            return self._stubs[next(turns) % len(self._stubs)].Generate(request, metadata=metadata, timeout=left_s)

        return start

    def _unary(self, method: str, request: Any) -> Any:
        stub = self._stubs[next(self._turns) % len(self._stubs)]
        return getattr(stub, method)(request, metadata=self._metadata)


class Client(_BaseClient):
    """Talks to one backend, or to several replicas of one model in turn.

    `wait_s` is how long `generate` keeps trying while no backend answers.
    """

    def __init__(
        self, *targets: str, api_key: str | None = None, tls: ClientTls | None = None, wait_s: float = 30
    ) -> None:
        super().__init__([open_channel(target, tls) for target in targets or [DEFAULT_TARGET]], api_key, wait_s)

    def generate(
        self, request: pb.GenerateRequest, *, timeout_s: float | None = None, request_id: str | None = None
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Closing the generator cancels the request."""
        return follow(self._generate_calls(timeout_s, request_id), request, self._wait_s)

    def embed(self, request: pb.EmbedRequest) -> pb.EmbedResponse:
        with _own_errors():
            return cast(pb.EmbedResponse, self._unary("Embed", request))

    def rerank(self, request: pb.RerankRequest) -> pb.RerankResponse:
        with _own_errors():
            return cast(pb.RerankResponse, self._unary("Rerank", request))

    def tokenize(self, text: str) -> list[int]:
        with _own_errors():
            return list(self._unary("Tokenize", pb.TokenizeRequest(text=text)).token_ids)

    def detokenize(self, token_ids: Iterable[int]) -> str:
        with _own_errors():
            return str(self._unary("Detokenize", pb.DetokenizeRequest(token_ids=token_ids)).text)

    def status(self) -> pb.GetStatusResponse:
        with _own_errors():
            return cast(pb.GetStatusResponse, self._unary("GetStatus", pb.GetStatusRequest()))

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(_BaseClient):
    """`Client` for asyncio."""

    def __init__(
        self, *targets: str, api_key: str | None = None, tls: ClientTls | None = None, wait_s: float = 30
    ) -> None:
        super().__init__([open_async_channel(target, tls) for target in targets or [DEFAULT_TARGET]], api_key, wait_s)

    def generate(
        self, request: pb.GenerateRequest, *, timeout_s: float | None = None, request_id: str | None = None
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        """Closing the generator, or cancelling the task that reads it, cancels the request."""
        start = self._generate_calls(timeout_s, request_id)

        async def start_async(request: pb.GenerateRequest) -> Any:
            return start(request)

        return follow_async(start_async, request, self._wait_s)

    async def embed(self, request: pb.EmbedRequest) -> pb.EmbedResponse:
        with _own_errors():
            return cast(pb.EmbedResponse, await self._unary("Embed", request))

    async def rerank(self, request: pb.RerankRequest) -> pb.RerankResponse:
        with _own_errors():
            return cast(pb.RerankResponse, await self._unary("Rerank", request))

    async def tokenize(self, text: str) -> list[int]:
        with _own_errors():
            return list((await self._unary("Tokenize", pb.TokenizeRequest(text=text))).token_ids)

    async def detokenize(self, token_ids: Iterable[int]) -> str:
        with _own_errors():
            return str((await self._unary("Detokenize", pb.DetokenizeRequest(token_ids=token_ids))).text)

    async def status(self) -> pb.GetStatusResponse:
        with _own_errors():
            return cast(pb.GetStatusResponse, await self._unary("GetStatus", pb.GetStatusRequest()))

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


@contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as failure:
        raise from_rpc_error(failure) from None
