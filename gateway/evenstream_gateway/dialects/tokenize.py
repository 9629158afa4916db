"""Text to token ids and back. The routes take both llama-server's and vLLM's field names."""

from typing import Any

from fastapi import APIRouter, Request
from pydantic import AliasChoices, Field
from pydantic_core import to_json
from typing_extensions import TypedDict

from evenstream.errors import BadRequest
from evenstream.v1 import inference_pb2 as pb
from evenstream_gateway.http.body import read_json
from evenstream_gateway.http.exchange import Exchange
from evenstream_gateway.http.openapi import takes
from evenstream_gateway.http.relay import Relay
from evenstream_gateway.http.validation import Int32, Items, Shape, to_struct
from evenstream_gateway.pipeline.fields import FieldNames
from evenstream_gateway.pipeline.unary import call_unary
from evenstream_gateway.translate.errors import ERROR_RESPONSES
from evenstream_gateway.translate.messages import MESSAGE_RENAMES, Messages, to_messages
from evenstream_gateway.translate.tools import TOOL_RENAMES, Tools, to_tools

router = APIRouter(tags=["Tokens"], responses=ERROR_RESPONSES)

_FIELD_NAMES = FieldNames({**MESSAGE_RENAMES, **TOOL_RENAMES, "text": "prompt", "token_ids": "tokens"})


class TokenizeRequest(Shape):
    """Give `prompt` or `messages`."""

    model: str | None = None
    prompt: str | None = Field(
        None, validation_alias=AliasChoices("prompt", "content", "text", "input"), description="Also `content`."
    )
    add_special: bool = Field(
        False,
        validation_alias=AliasChoices("add_special", "add_special_tokens"),
        description="Begin as a prompt begins: with BOS, if the model uses one.",
    )
    parse_special: bool = Field(True, description="Read control-token text in `prompt` as control tokens.")
    messages: Messages = Field([], description="Gives the very tokens that a chat completion would read.")
    tools: Tools = Field([])
    chat_template_kwargs: dict[str, Any] = Field({})


class Tokens(TypedDict):
    tokens: list[int]
    count: int


class DetokenizeRequest(Shape):
    model: str | None = None
    tokens: Items[Int32]


class Text(TypedDict):
    """The text twice: llama-server's clients read `content`, and vLLM's `prompt`."""

    content: str
    prompt: str


@router.post("/tokenize", response_model=Tokens, openapi_extra=takes(TokenizeRequest))
async def tokenize(request: Request) -> Relay:
    """Turns text, or a conversation under the chat template, into token ids."""
    exchange = Exchange.of(request.scope)
    model, call = await read_json(request, _translate_tokenize)

    async def work(relay: Relay) -> bytes:
        reply: pb.TokenizeResponse = await call_unary(exchange, model, "Tokenize", call, _FIELD_NAMES, relay)
        return to_json(Tokens(tokens=list(reply.token_ids), count=len(reply.token_ids)))

    return Relay(work)


@router.post("/detokenize", response_model=Text, openapi_extra=takes(DetokenizeRequest))
async def detokenize(request: Request) -> Relay:
    """Turns token ids into text. Bytes that form no whole character become U+FFFD."""
    exchange = Exchange.of(request.scope)
    body = await read_json(request, DetokenizeRequest.check)

    async def work(relay: Relay) -> bytes:
        call = pb.DetokenizeRequest(token_ids=body.tokens)
        reply: pb.DetokenizeResponse = await call_unary(exchange, body.model, "Detokenize", call, _FIELD_NAMES, relay)
        return to_json(Text(content=reply.text, prompt=reply.text))

    return Relay(work)


def _translate_tokenize(value: dict[str, Any]) -> tuple[str | None, pb.TokenizeRequest]:
    body = TokenizeRequest.check(value)
    if (body.prompt is None) == (not body.messages):
        raise BadRequest("Give either prompt or messages.", field="prompt")
    if body.prompt is not None:
        return body.model, pb.TokenizeRequest(
            text=body.prompt, add_special=body.add_special, parse_special=body.parse_special
        )
    return body.model, pb.TokenizeRequest(
        messages=to_messages(body.messages),
        tools=to_tools(body.tools),
        chat_template_kwargs=to_struct(body.chat_template_kwargs, field="chat_template_kwargs"),
    )
