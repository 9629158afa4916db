"""All the backends, grouped by the model that each serves. Backends of one name are replicas."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack
from typing import Any, Self, TypeVar

import grpc

from evenstream._shared.access import ApiKeys
from evenstream.errors import Unavailable, from_rpc_error
from evenstream.metadata import AFFINITY, AUTHORIZATION
from evenstream.resume import RETRY_PAUSE_S, follow_async
from evenstream.v1 import inference_pb2 as pb
from evenstream_gateway.backends import affinity
from evenstream_gateway.backends.catalog import Catalog, ServedModel, Task
from evenstream_gateway.backends.replica import LOAD_FAILED, Metadata, OnDemand, Replica
from evenstream_gateway.settings import GatewaySettings

Found = TypeVar("Found")
Reply = TypeVar("Reply")

_RETRY_AFTER_S = 2


class Backends:
    def __init__(self, settings: GatewaySettings, keys: ApiKeys, on_demand: Mapping[str, OnDemand]) -> None:
        metadata = ((AUTHORIZATION, f"Bearer {keys.first}"),) if keys.first else ()
        self.replicas = [
            Replica(address, settings.client_tls, metadata, self._regroup, on_demand.get(address))
            for address in dict.fromkeys(settings.backend)
        ]
        self._num_expected_models = settings.num_models
        self._wait_s = settings.backend_wait_s
        self._turns: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self._changed = asyncio.Event()
        self._regroup()

    async def __aenter__(self) -> Self:
        self._watches = [asyncio.create_task(replica.watch()) for replica in self.replicas]
        return self

    async def __aexit__(self, *exception: object) -> None:
        for watch in self._watches:
            watch.cancel()
        await asyncio.wait(self._watches)
        await asyncio.gather(*(replica.channel.close() for replica in self.replicas))

    @property
    def ready(self) -> bool:
        """Every model can answer."""
        groups = self.models.values()
        return self._knows_all_models and all(any(one.can_answer for one in group) for group in groups)

    async def select(self, name: str | None, task: Task | None) -> ServedModel:
        # An unknown name may be that of a model that is still loading.
        await self._wait_for(lambda: self._catalog.knows(name) or self._knows_all_models or None)
        return self._catalog.select(name, task)

    async def resolve(self, name: str | None, task: Task | None = pb.TASK_GENERATE) -> str:
        """The real name of the model or adapter that `name` selects."""
        return (await self.select(name, task)).name

    async def offers(self) -> list[ServedModel]:
        return await self._wait_for(lambda: list(self._catalog.offers.values()) or None)

    def is_asleep(self, model: str) -> bool:
        """A call to it will first wait, for as long as its load takes."""
        return any(replica.is_asleep for replica in self._replicas_of(model))

    def generate(
        self, model: str, request: pb.GenerateRequest, metadata: Metadata
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        """One unbroken stream, resumed on whichever replica is ready. Closing it cancels the call."""
        if (offer := self._catalog.offers.get(model)) and offer.parent:
            request.adapter = model
        metadata = affinity.with_affinity(metadata, request)

        async def start_call(request: pb.GenerateRequest) -> Any:
            ready = await self._ready_replicas(model)
            # Amid an upgrade, only the same weights can go on with a stream. An adapter's fingerprint ends in theirs.
            weights = request.resume.model_fingerprint
            same = [one for one in ready if one.model and weights.endswith(one.model.fingerprint)]
            replica = affinity.pick(same or ready, dict(metadata)[AFFINITY])
            return replica.track(replica.stub.Generate(request, metadata=metadata))

        return follow_async(start_call, request, self._wait_s)

    async def call(self, model: str, start_call: Callable[[Replica], Awaitable[Reply]]) -> Reply:
        """A unary call. It gets one more try if its backend is lost: the request itself may be the cause."""
        try:
            return await self._call_once(model, start_call)
        except Unavailable as error:
            if error.code == LOAD_FAILED:
                raise
            await asyncio.sleep(RETRY_PAUSE_S)
            return await self._call_once(model, start_call)

    async def _call_once(self, model: str, start_call: Callable[[Replica], Awaitable[Reply]]) -> Reply:
        ready = await self._ready_replicas(model)
        fewest_calls = min(replica.num_calls for replica in ready)
        idlest = [replica for replica in ready if replica.num_calls == fewest_calls]
        try:
            return await start_call(idlest[next(self._turns[model]) % len(idlest)])
        except grpc.RpcError as failure:
            raise from_rpc_error(failure) from None

    @property
    def _knows_all_models(self) -> bool:
        return len(self.models) >= self._num_expected_models

    def _replicas_of(self, model: str) -> list[Replica]:
        """Empty if its backends have come back with another model."""
        offer = self._catalog.offers.get(model)
        return offer.replicas if offer else []

    async def _ready_replicas(self, model: str) -> list[Replica]:
        async with AsyncExitStack() as stack:
            for replica in self._replicas_of(model):
                if replica.on_demand:
                    await stack.enter_async_context(replica.on_demand.awake())
            return await self._wait_for(lambda: [one for one in self._replicas_of(model) if one.ready] or None)

    async def _wait_for(self, find: Callable[[], Found | None]) -> Found:
        if (found := find()) is not None:
            return found
        try:
            async with asyncio.timeout(self._wait_s):
                while (found := find()) is None:
                    await self._changed.wait()
        except TimeoutError:
            message = f"No backend was ready within {self._wait_s:g} s. It may be loading its model; see /status."
            raise Unavailable(message, retry_after_s=_RETRY_AFTER_S) from None
        return found

    def _regroup(self) -> None:
        self._catalog = Catalog(self.replicas)
        self.models = {name: offer.replicas for name, offer in self._catalog.offers.items() if not offer.parent}
        self._changed.set()  # This wakes those who wait now; clearing it again does not put them back.
        self._changed.clear()
