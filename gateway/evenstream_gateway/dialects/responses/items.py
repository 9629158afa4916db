"""A request's `input` items, and the messages that they make."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Literal

from pydantic import Field

from evenstream.limits import MAX_MESSAGES
from evenstream.v1 import inference_pb2 as pb
from evenstream_gateway.http.validation import Items, Shape, at_most, by_type, or_string
from evenstream_gateway.translate.blocks import Block, Kind, assistant_turn
from evenstream_gateway.translate.messages import TextPart

Parts = Annotated[Items[TextPart], or_string(TextPart, lambda text: {"text": text})]


class MessageItem(Shape):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts = Field(default_factory=list)

    def translate(self) -> pb.Message | Block:
        text = _joined(self.content)
        return Block(Kind.TEXT, [text]) if self.role == "assistant" else pb.Message(role=self.role, content=text)


class FunctionCallItem(Shape):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = ""

    def translate(self) -> Block:
        return Block(Kind.CALL, [self.arguments], self.call_id, self.name)


class FunctionOutputItem(Shape):
    type: Literal["function_call_output"]
    call_id: str = ""
    output: Parts

    def translate(self) -> pb.Message:
        return pb.Message(role="tool", tool_call_id=self.call_id, content=_joined(self.output))


class ReasoningPart(Shape):
    text: str


class ReasoningItem(Shape):
    type: Literal["reasoning"]
    content: Items[ReasoningPart] = Field(default_factory=list)
    summary: Items[ReasoningPart] = Field(default_factory=list, description="Read if there is no `content`.")

    def translate(self) -> Block:
        return Block(Kind.REASONING, [_joined(self.content or self.summary)])


_Item = Annotated[
    MessageItem | FunctionCallItem | FunctionOutputItem | ReasoningItem,
    by_type(
        {
            "message": MessageItem,
            "function_call": FunctionCallItem,
            "function_call_output": FunctionOutputItem,
            "reasoning": ReasoningItem,
        },
        default="message",
        otherwise="Send whole items of the types message, function_call, function_call_output and reasoning",
    ),
]
Input = Annotated[Items[_Item], at_most(MAX_MESSAGES), or_string(_Item, lambda text: {"role": "user", "content": text})]


def to_messages(items: Input) -> Iterator[pb.Message]:
    """The assistant's items that follow one another are one turn."""
    for _, group in groupby((item.translate() for item in items), type):
        parts = list(group)
        if blocks := [part for part in parts if isinstance(part, Block)]:
            yield assistant_turn(blocks)
        yield from (part for part in parts if isinstance(part, pb.Message))


def _joined(parts: Iterable[TextPart | ReasoningPart]) -> str:
    return "\n".join(part.text for part in parts)
