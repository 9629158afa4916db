"""The routes of the Messages API."""

from fastapi import APIRouter, Request
from pydantic_core import to_json
from typing_extensions import TypedDict

from evenstream_gateway.dialects.anthropic import errors
from evenstream_gateway.dialects.anthropic.reply import MessageObject, MessageWriter
from evenstream_gateway.dialects.anthropic.request import MessageRequest, translate, translate_for_answer
from evenstream_gateway.http.body import read_json
from evenstream_gateway.http.exchange import Exchange
from evenstream_gateway.http.openapi import or_stream, takes
from evenstream_gateway.http.relay import Relay
from evenstream_gateway.pipeline.generate import Generation
from evenstream_gateway.pipeline.unary import count_prompt_tokens

router = APIRouter(prefix="/v1/messages", tags=["Anthropic"], responses=errors.ERROR_RESPONSES)
error_body = errors.error_body

_OR_STREAM = or_stream("With `stream`, typed events from `message_start` to `message_stop` or `error`.")


class MessageTokens(TypedDict):
    input_tokens: int


@router.post("", response_model=MessageObject, responses=_OR_STREAM, openapi_extra=takes(MessageRequest))
async def create_message(request: Request) -> Relay:
    """Answers a conversation."""
    body, call = await read_json(request, translate_for_answer)
    writer = MessageWriter(body)
    return Generation(body.model, [call], writer, writer if body.stream else None).response(Exchange.of(request.scope))


@router.post("/count_tokens", response_model=MessageTokens, openapi_extra=takes(MessageRequest))
async def count_tokens(request: Request) -> Relay:
    """Counts the prompt of such a request."""
    body, call = await read_json(request, translate)

    async def work(relay: Relay) -> bytes:
        count = await count_prompt_tokens(Exchange.of(request.scope), body.model, call, relay)
        return to_json(MessageTokens(input_tokens=count))

    return Relay(work)
