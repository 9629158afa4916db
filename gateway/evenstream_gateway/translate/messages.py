"""A chat request's messages."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, field_validator

from evenstream.limits import MAX_MESSAGES
from evenstream.v1 import inference_pb2 as pb
from evenstream_gateway.http.validation import Items, Shape, at_most, json_text, kind_of

MESSAGE_RENAMES = {r"(messages\[\d+\]\.tool_calls\[\d+\])\.(name|arguments)": r"\1.function.\2"}

_TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal")


class TextPart(Shape):
    type: str = Field("text", description="Only text. Images, audio and files are refused.")
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))

    @field_validator("type")
    @classmethod
    def _is_text(cls, kind: str) -> str:
        if kind not in _TEXT_PART_TYPES:
            raise ValueError(f"is {kind[:50]!r}, but this server reads only text: no images, audio or files")
        return kind


def _as_parts(content: object) -> object:
    if isinstance(content, str):
        return [{"text": content}]
    if not isinstance(content, list):
        raise ValueError(f"must be a string or an array of text parts, not {kind_of(content)}")
    return [{"text": part} if isinstance(part, str) else part for part in content]


def _as_json_text(arguments: object) -> object:
    """Ollama's clients keep a call's arguments as an object."""
    return json_text(arguments, field="messages") if isinstance(arguments, dict) else arguments


class CalledFunction(Shape):
    name: str
    arguments: Annotated[str, BeforeValidator(_as_json_text, json_schema_input_type=str | dict[str, Any])] = ""


class PastToolCall(Shape):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Shape):
    role: str = Field(description="system, developer, user, assistant or tool.")
    content: Annotated[Items[TextPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart])] = (
        Field(default_factory=list)
    )
    name: str = ""
    reasoning_content: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    refusal: str = ""
    tool_calls: Items[PastToolCall] = Field(default_factory=list)
    tool_call_id: str = ""
    function_call: Any = Field(None, description="Refused. Use `tool_calls`.")
    audio: Any = Field(None, description="Refused.")
    images: Any = Field(None, description="Refused.")

    @field_validator("function_call")
    @classmethod
    def _refuse_legacy_call(cls, call: object) -> None:
        if call:
            raise ValueError('is not supported. Send "tool_calls", and the result in a message with the role "tool"')

    @field_validator("audio", "images")
    @classmethod
    def _refuse_media(cls, media: object) -> None:
        if media:
            raise ValueError("is not supported: this server reads only text")


Messages = Annotated[Items[Message], at_most(MAX_MESSAGES)]


def to_messages(messages: Sequence[Message]) -> list[pb.Message]:
    return [
        pb.Message(
            role=message.role,
            content="\n".join(part.text for part in message.content) or message.refusal,
            name=message.name,
            reasoning_content=message.reasoning_content,
            tool_calls=[
                pb.ToolCall(id=call.id, name=call.function.name, arguments=call.function.arguments)
                for call in message.tool_calls
            ],
            tool_call_id=message.tool_call_id,
        )
        for message in messages
    ]
