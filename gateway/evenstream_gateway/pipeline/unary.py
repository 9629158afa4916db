"""A request that is one unary RPC. Run it as a `Relay`'s work, and a hang-up cancels it too."""

from typing import Any

from google.protobuf.message import Message

from evenstream.errors import EvenstreamError
from evenstream.v1 import inference_pb2 as pb
from evenstream_gateway.backends.replica import Replica
from evenstream_gateway.http.exchange import Exchange
from evenstream_gateway.http.relay import Relay
from evenstream_gateway.pipeline.fields import FieldNames
from evenstream_gateway.pipeline.generate import Call

_TASK_BY_METHOD = {"Embed": pb.TASK_EMBED, "Rerank": pb.TASK_RERANK}


async def call_unary(
    exchange: Exchange, model: str | None, method: str, request: Message, names: FieldNames, relay: Relay | None = None
) -> Any:
    """Given a `relay`, it lets that keep the connection alive once the model is at work or loading."""
    backends = exchange.gateway.backends

    def start_call(replica: Replica) -> Any:
        if relay:
            relay.accept({})
        return replica.track(getattr(replica.stub, method)(request, metadata=exchange.metadata))

    try:
        model = await backends.resolve(model, _TASK_BY_METHOD.get(method))
        if relay and backends.is_asleep(model):
            relay.accept({})
        return await backends.call(model, start_call)
    except EvenstreamError as error:
        raise names.error(error) from None


async def count_prompt_tokens(exchange: Exchange, model: str | None, call: Call) -> int:
    request = call.request
    shown_tools = () if request.tool_choice.mode == pb.ToolChoice.MODE_NONE else request.tools
    prompt = pb.TokenizeRequest(
        messages=request.messages, tools=shown_tools, chat_template_kwargs=request.chat_template_kwargs
    )
    reply: pb.TokenizeResponse = await call_unary(exchange, model, "Tokenize", prompt, call.field_names)
    return len(reply.token_ids)
