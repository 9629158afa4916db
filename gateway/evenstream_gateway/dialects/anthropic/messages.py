"""A request's `system` and `messages`, and the contract's messages that they make."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field

from evenstream.errors import BadRequest
from evenstream.limits import MAX_MESSAGES
from evenstream.v1 import inference_pb2 as pb
from evenstream_gateway.http.validation import Items, Shape, at_most, by_type, json_text, or_string
from evenstream_gateway.translate.blocks import Block, Kind, assistant_turn

_TEXT_ONLY = "This server reads only text: no images, documents or built-in tools"


def _as_block(text: str) -> object:
    return {"text": text}


class TextBlock(Shape):
    type: Literal["text"] = "text"
    text: str


_OnlyText = Annotated[TextBlock, by_type({"text": TextBlock}, default="text", otherwise=_TEXT_ONLY)]
Text = Annotated[Items[_OnlyText], or_string(TextBlock, _as_block)]


class ThinkingBlock(Shape):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Shape):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = Field(default_factory=dict)


class ToolResultBlock(Shape):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Text = Field(default_factory=list)
    is_error: bool = Field(False, description='The model reads "Error: " before the content.')


_AnyBlock = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    by_type(
        {
            "text": TextBlock,
            "thinking": ThinkingBlock,
            "redacted_thinking": ThinkingBlock,
            "tool_use": ToolUseBlock,
            "tool_result": ToolResultBlock,
        },
        default="text",
        otherwise=_TEXT_ONLY,
    ),
]


class Turn(Shape):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[_AnyBlock], or_string(_AnyBlock, _as_block)]


Turns = Annotated[Items[Turn], at_most(MAX_MESSAGES)]


def to_messages(system: Text, turns: Turns) -> Iterator[pb.Message]:
    """Turns of one role that follow one another are one turn, as at Anthropic."""
    if text := _joined(system):
        yield pb.Message(role="system", content=text)
    for role, run in groupby(enumerate(turns), lambda numbered: numbered[1].role):
        blocks = {
            f"messages[{index}].content[{place}]": block
            for index, turn in run
            for place, block in enumerate(turn.content)
        }
        if role == "assistant":
            yield assistant_turn([_assistants_block(block, field) for field, block in blocks.items()])
        else:
            yield from _callers_messages(role, blocks)


def _assistants_block(block: _AnyBlock, field: str) -> Block:
    match block:
        case TextBlock():
            return Block(Kind.TEXT, [block.text])
        case ThinkingBlock():
            return Block(Kind.REASONING, [block.thinking])
        case ToolUseBlock():
            return Block(Kind.CALL, [json_text(block.input, field=f"{field}.input")], block.id, block.name)
        case ToolResultBlock():
            raise BadRequest(f'{field} is a tool_result, which belongs in a message with the role "user".', field=field)


def _callers_messages(role: str, blocks: dict[str, _AnyBlock]) -> Iterator[pb.Message]:
    """Results come first: chat templates want them right after their calls."""
    texts = []
    for field, block in blocks.items():
        match block:
            case TextBlock():
                texts.append(block)
            case ToolResultBlock():
                content = ("Error: " if block.is_error else "") + _joined(block.content)
                yield pb.Message(role="tool", tool_call_id=block.tool_use_id, content=content)
            case _:
                message = f'{field} is a {block.type} block, which belongs in a message with the role "assistant".'
                raise BadRequest(message, field=field)
    if texts or not blocks:
        yield pb.Message(role=role, content=_joined(texts))


def _joined(blocks: Iterable[TextBlock]) -> str:
    return "\n".join(block.text for block in blocks)
