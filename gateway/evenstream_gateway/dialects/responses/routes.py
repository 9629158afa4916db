"""The routes of the Responses API."""

from collections.abc import Sequence
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json
from typing_extensions import TypedDict

from evenstream.errors import BadRequest, NotFound
from evenstream.v1 import inference_pb2 as pb
from evenstream_gateway.dialects.responses.reply import Keep, ResponseObject, ResponseWriter
from evenstream_gateway.dialects.responses.request import ResponseRequest, Translation, translate
from evenstream_gateway.dialects.responses.store import Key, ResponseStore
from evenstream_gateway.http.body import read_json
from evenstream_gateway.http.exchange import Exchange
from evenstream_gateway.http.openapi import or_stream, takes
from evenstream_gateway.http.relay import Relay
from evenstream_gateway.pipeline.generate import Generation
from evenstream_gateway.pipeline.unary import count_prompt_tokens
from evenstream_gateway.translate.errors import ERROR_RESPONSES

router = APIRouter(prefix="/v1/responses", tags=["Responses"], responses=ERROR_RESPONSES)

_OR_STREAM = or_stream(
    "With `stream`, typed events from `response.created` to `response.completed`, `.incomplete` or `.failed`."
)


class InputTokens(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int


class DeletedResponse(TypedDict):
    id: str
    object: Literal["response"]
    deleted: Literal[True]


@router.post("", response_model=ResponseObject, responses=_OR_STREAM, openapi_extra=takes(ResponseRequest))
async def create_response(request: Request) -> Relay:
    """Answers `input`, after the conversation of `previous_response_id` if there is one."""
    exchange = Exchange.of(request.scope)
    translation = await read_json(request, translate)
    body, conversation = translation.body, _conversation(request, translation)

    def keep(response: ResponseObject, answer: pb.Message) -> bool:
        response_json = to_json(response, by_alias=True)
        return _store(request).put(_key(request, response["id"]), response_json, [*conversation, answer])

    exchange.affinity_key = body.prompt_cache_key
    return _generation(translation, conversation, keep if body.store else None).response(exchange)


@router.post("/input_tokens", response_model=InputTokens, openapi_extra=takes(ResponseRequest))
async def count_input_tokens(request: Request) -> Relay:
    """Counts the prompt of such a request."""
    translation = await read_json(request, translate)
    call = translation.call(_conversation(request, translation))

    async def work(_: Relay) -> bytes:
        count = await count_prompt_tokens(Exchange.of(request.scope), translation.body.model, call)
        return to_json(InputTokens(object="response.input_tokens", input_tokens=count))

    return Relay(work)


@router.get("/{response_id}", response_model=ResponseObject)
async def retrieve_response(request: Request, response_id: str) -> Response:
    """A finished response that this gateway stores for the caller's API key."""
    if request.query_params.get("stream", "false").lower() != "false":
        message = "stream is not supported: a response's events are not stored. Leave it out."
        raise BadRequest(message, field="stream", code="unsupported_parameter")
    if (stored := _store(request).get(_key(request, response_id))) is None:
        raise NotFound(_not_stored(response_id), code="response_not_found")
    return Response(stored.response_json, media_type="application/json")


@router.delete("/{response_id}")
async def delete_response(request: Request, response_id: str) -> DeletedResponse:
    """Forgets a response. Those that continued it keep their own copies of the conversation."""
    if not _store(request).delete(_key(request, response_id)):
        raise NotFound(_not_stored(response_id), code="response_not_found")
    return DeletedResponse(id=response_id, object="response", deleted=True)


def translate_unstored(value: dict[str, Any]) -> Generation:
    """For a caller without this gateway's store, such as a batch. It neither continues a response nor keeps one."""
    translation = translate(value)
    if translation.body.previous_response_id:
        message = "previous_response_id cannot be used here. Send the whole conversation as input."
        raise BadRequest(message, field="previous_response_id", code="unsupported_parameter")
    return _generation(translation, translation.input, None)


def _generation(translation: Translation, conversation: Sequence[pb.Message], keep: Keep | None) -> Generation:
    body = translation.body
    writer = ResponseWriter(translation.echo, keep, streams=body.stream)
    return Generation(body.model, [translation.call(conversation)], writer, writer if body.stream else None)


def _conversation(request: Request, translation: Translation) -> Sequence[pb.Message]:
    if not (previous_id := translation.body.previous_response_id):
        return translation.input
    if (previous := _store(request).get(_key(request, previous_id))) is None:
        message = f"previous_response_id: {_not_stored(previous_id)} Send the whole conversation as input."
        raise BadRequest(message, field="previous_response_id", code="previous_response_not_found")
    return [*previous.conversation, *translation.input]


def _store(request: Request) -> ResponseStore:
    store: ResponseStore = request.app.state.response_store
    return store


def _key(request: Request, response_id: str) -> Key:
    return Exchange.of(request.scope).api_key, response_id


def _not_stored(response_id: str) -> str:
    return f"Response {response_id[:100]!r} is not found. It may have expired, or be stored by another gateway."
