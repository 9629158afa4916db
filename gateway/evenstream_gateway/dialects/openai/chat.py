"""A chat completion: its request, its translation, and its choices whole and in chunks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NotRequired

from pydantic import ConfigDict, Field
from typing_extensions import TypedDict

from evenstream.errors import BadRequest
from evenstream.v1 import inference_pb2 as pb
from evenstream_gateway.dialects.openai import replies
from evenstream_gateway.dialects.openai.options import Options
from evenstream_gateway.dialects.openai.replies import Choice, Envelope, Usage
from evenstream_gateway.http.validation import Int32, to_struct
from evenstream_gateway.pipeline.fields import FieldNames
from evenstream_gateway.pipeline.generate import Call, Generation
from evenstream_gateway.translate import unsupported
from evenstream_gateway.translate.endings import Ending, ending
from evenstream_gateway.translate.logprobs import ChatLogprobs, chat_logprobs
from evenstream_gateway.translate.messages import MESSAGE_RENAMES, Messages, to_conversation
from evenstream_gateway.translate.thinking import Switch, to_reasoning
from evenstream_gateway.translate.tools import TOOL_RENAMES, ToolChoice, Tools, to_tool_choice, to_toolbox

_IN_CONTINUATIONS = unsupported.EVERYWHERE | {"add_generation_prompt": unsupported.Option((False, True))}
_SWITCHES = ("reasoning", "thinking", "think", "enable_thinking")
_EXAMPLE: dict[str, Any] = {"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 32}


class FunctionCall(TypedDict):
    name: str
    arguments: str


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: FunctionCall


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]


class ChatChoice(Ending):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(Envelope):
    choices: list[ChatChoice]
    usage: Usage


@dataclass(frozen=True)
class ChatChoices:
    id_prefix: ClassVar[str] = "chatcmpl"
    object_name: ClassVar[str] = "chat.completion"
    chunk_object_name: ClassVar[str] = "chat.completion.chunk"

    num_choices: int
    with_logprobs: bool

    def billed(self, usage: pb.Usage) -> pb.Usage:
        return usage

    def opening(self) -> list[Choice]:
        role = {"role": "assistant", "content": ""}
        return [{"index": i, "delta": role, "logprobs": None, "finish_reason": None} for i in range(self.num_choices)]

    def blank(self) -> Choice:
        return {"index": 0, "delta": {}, "logprobs": None, "finish_reason": None}

    def piece(self, delta: pb.Delta) -> Choice | None:
        parts: dict[str, Any] = {}
        if reasoning := delta.reasoning:
            parts["reasoning_content"] = reasoning
        if text := delta.text:
            parts["content"] = text
        if calls := delta.tool_calls:
            parts["tool_calls"] = [_call_piece(call) for call in calls]
        logprobs = chat_logprobs(delta.logprobs) if self.with_logprobs and delta.logprobs else None
        if not parts and not logprobs:
            return None
        return {"index": delta.index, "delta": parts, "logprobs": logprobs, "finish_reason": None}

    def closing(self, finished: pb.Finished) -> Choice:
        return {"index": finished.index, "delta": {}, "logprobs": None, **ending(finished)}

    def whole(self, deltas: Sequence[pb.Delta], finished: pb.Finished) -> ChatChoice:
        message = AssistantMessage(role="assistant", content="".join(delta.text for delta in deltas), refusal=None)
        if reasoning := "".join(delta.reasoning for delta in deltas):
            message["reasoning_content"] = reasoning
        if calls := _whole_calls(call for delta in deltas for call in delta.tool_calls):
            message["tool_calls"] = calls
            message["content"] = message["content"] or None
        logprobs = chat_logprobs(token for delta in deltas for token in delta.logprobs) if self.with_logprobs else None
        return {"index": finished.index, "message": message, "logprobs": logprobs, **ending(finished)}


def _call_piece(call: pb.ToolCallDelta) -> dict[str, Any]:
    if not call.id:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    return {"index": call.index, **_new_call(call)}


def _new_call(call: pb.ToolCallDelta) -> ToolCall:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _whole_calls(pieces: Iterable[pb.ToolCallDelta]) -> list[ToolCall]:
    calls: dict[int, ToolCall] = {}
    for piece in pieces:
        if piece.index in calls:
            calls[piece.index]["function"]["arguments"] += piece.arguments
        else:
            calls[piece.index] = _new_call(piece)
    return list(calls.values())


class ChatRequest(Options):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    messages: Messages
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict, description="Variables for the chat template.")
    tools: Tools = Field(default_factory=list)
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool | None = None
    logprobs: bool = False
    top_logprobs: Int32 = Field(0, description="Needs `logprobs`.")
    reasoning_effort: str = Field("", description="none, minimal, low, medium, high, xhigh or max.")
    reasoning_budget: Int32 | None = Field(None, description="Most tokens of reasoning. 0 is none; -1 is no limit.")
    reasoning: Switch | None = None
    thinking: Switch | None = None
    think: Switch | None = None
    enable_thinking: Switch | None = None
    continue_final_message: bool = Field(False, description="The answer goes on from the end of the last message.")


def translate_chat(value: dict[str, Any]) -> Generation:
    body = ChatRequest.check(value)
    unsupported.refuse_unsupported(
        body.extras, _IN_CONTINUATIONS if body.continue_final_message else unsupported.EVERYWHERE
    )
    if not body.messages:
        raise BadRequest("messages is empty. Give at least one.", field="messages")
    if body.top_logprobs and not body.logprobs:
        raise BadRequest('top_logprobs needs "logprobs": true.', field="top_logprobs")

    request, renames = body.translate_options()
    conversation, toolbox = to_conversation(body.messages), to_toolbox(body.tools)
    request.MergeFrom(
        pb.GenerateRequest(
            messages=conversation.messages,
            continue_final_message=body.continue_final_message,
            chat_template_kwargs=to_struct(body.chat_template_kwargs, field="chat_template_kwargs"),
            tools=toolbox.tools,
            tool_choice=to_tool_choice(body.tool_choice),
            parallel_tool_calls=body.parallel_tool_calls,
            top_logprobs=body.top_logprobs if body.logprobs and not body.n_probs else None,
        )
    )
    toolbox.check_choice(request.tool_choice)
    switches = {name: switch for name in _SWITCHES if (switch := getattr(body, name))}
    request.MergeFrom(to_reasoning(*switches.values(), effort=body.reasoning_effort, budget=body.reasoning_budget))
    for name in "reasoning_effort", "reasoning_budget":
        if switches and name not in body.model_fields_set:
            renames[name] = next(iter(switches))

    origins = conversation.origins(request.messages) | toolbox.origins
    call = Call(request, FieldNames(renames | MESSAGE_RENAMES | TOOL_RENAMES, origins), body.ignored + toolbox.ignored)
    return replies.generation(body, [call], ChatChoices(request.n or 1, with_logprobs=request.HasField("top_logprobs")))
