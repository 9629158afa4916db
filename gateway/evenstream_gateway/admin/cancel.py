"""Ends a request by its id, on whichever backend has it."""

import asyncio

import grpc
from fastapi import APIRouter, Request
from pydantic import Field
from typing_extensions import TypedDict

from evenstream.errors import EvenstreamError, NotFound, from_rpc_error
from evenstream.v1 import inference_pb2 as pb
from evenstream_gateway.backends.replica import Metadata, Replica
from evenstream_gateway.http.body import read_json
from evenstream_gateway.http.exchange import Exchange
from evenstream_gateway.http.openapi import takes
from evenstream_gateway.http.validation import Shape
from evenstream_gateway.translate.errors import ERROR_RESPONSES

router = APIRouter(tags=["Operations"], responses=ERROR_RESPONSES)

_ANSWER_TIMEOUT_S = 5


class CancelRequest(Shape):
    request_id: str = Field(min_length=1, max_length=128, description="Its `x-request-id`, as /status shows it.")


class Cancellation(TypedDict):
    request_id: str
    num_cancelled: int


@router.post("/cancel", openapi_extra=takes(CancelRequest))
async def cancel(request: Request) -> Cancellation:
    """Ends a running or waiting request. A key can cancel its own requests, and the server's first key any.

    Every backend address is asked. Where an address is a balancer, that reaches just one of its replicas.
    """
    exchange = Exchange.of(request.scope)
    request_id = (await read_json(request, CancelRequest.check)).request_id
    replicas = exchange.gateway.backends.replicas
    answers = await asyncio.gather(*(_ask(replica, request_id, exchange.metadata) for replica in replicas))
    if num_cancelled := sum(answer for answer in answers if isinstance(answer, int)):
        return Cancellation(request_id=request_id, num_cancelled=num_cancelled)
    for answer in answers:
        if isinstance(answer, EvenstreamError):
            raise answer  # That backend may have it, so "not found" could be untrue.
    raise NotFound(
        f"No backend has a request {request_id!r}. It may have ended, belong to another API key, "
        "or run on another replica behind a balancer.",
        field="request_id",
        code="request_not_found",
    )


async def _ask(replica: Replica, request_id: str, metadata: Metadata) -> int | EvenstreamError:
    """One that is not ready is asked too, since it may be draining. If it is down, it runs nothing."""
    call = pb.CancelRequest(request_id=request_id)
    try:
        reply: pb.CancelResponse = await replica.stub.Cancel(call, metadata=metadata, timeout=_ANSWER_TIMEOUT_S)
    except grpc.RpcError as failure:
        return from_rpc_error(failure) if replica.ready else 0
    return reply.num_cancelled
