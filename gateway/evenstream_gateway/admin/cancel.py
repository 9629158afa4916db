"""Ends a request by its id, on whichever backend has it."""

from fastapi import APIRouter, Request
from pydantic import Field
from typing_extensions import TypedDict

from evenstream.errors import NotFound
from evenstream_gateway.http.body import read_json
from evenstream_gateway.http.exchange import Exchange
from evenstream_gateway.http.openapi import takes
from evenstream_gateway.http.validation import Shape
from evenstream_gateway.translate.errors import ERROR_RESPONSES

router = APIRouter(tags=["Operations"], responses=ERROR_RESPONSES)


class CancelRequest(Shape):
    request_id: str = Field(min_length=1, max_length=128, description="Its `x-request-id`, as /status shows it.")


class Cancellation(TypedDict):
    request_id: str
    num_cancelled: int


@router.post("/cancel", openapi_extra=takes(CancelRequest))
async def cancel(request: Request) -> Cancellation:
    """Ends a running or waiting request. A key can cancel its own requests, and an admin's key any."""
    exchange = Exchange.of(request.scope)
    request_id = (await read_json(request, CancelRequest.check)).request_id
    backends = exchange.gateway.backends
    if num_cancelled := await backends.cancel(request_id, exchange.metadata, own_only=not exchange.key.admin):
        return Cancellation(request_id=request_id, num_cancelled=num_cancelled)
    raise NotFound(
        f"No backend has a request {request_id!r}. It may have ended, belong to another API key, "
        "or run behind a balancer on a replica that --backend-replicas does not reach.",
        field="request_id",
        code="request_not_found",
    )
