"""The response object, its output items, and the numbered events that build it."""

import itertools
import secrets
import time
from collections.abc import Callable
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from evenstream.errors import EvenstreamError, Overloaded
from evenstream.v1 import inference_pb2 as pb
from evenstream_gateway.dialects.responses.request import Echo
from evenstream_gateway.translate.blocks import Block, BlockWriter, Event, Events, Kind, assistant_turn
from evenstream_gateway.translate.endings import Guard, ending
from evenstream_gateway.translate.errors import error_body
from evenstream_gateway.translate.logprobs import TokenLogprob, chat_logprobs

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: tuple[()]
    logprobs: list[TokenLogprob]


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class ItemBase(TypedDict):
    id: str
    status: ItemStatus


class OutputMessage(ItemBase):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class OutputReasoning(ItemBase):
    type: Literal["reasoning"]
    summary: tuple[()]
    content: list[ReasoningText]


class OutputCall(ItemBase):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


OutputItem = OutputMessage | OutputReasoning | OutputCall


class InputTokensDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class OutputTokensDetails(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class IncompleteDetails(TypedDict):
    reason: Literal["max_output_tokens"]
    finish_guard: NotRequired[Guard]


class ResponseFailure(TypedDict):
    code: Literal["server_error", "rate_limit_exceeded"]
    message: str


class ResponseObject(Echo):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: ItemStatus | Literal["failed"]
    output: list[OutputItem]
    usage: ResponseUsage | None
    incomplete_details: IncompleteDetails | None
    error: ResponseFailure | None
    store: bool


def to_item(block: Block, item_id: str, status: ItemStatus) -> OutputItem:
    base = ItemBase(id=item_id, status=status)
    match block.kind:
        case Kind.TEXT:
            return OutputMessage(**base, type="message", role="assistant", content=[_output_text(block)])
        case Kind.REASONING:
            return OutputReasoning(**base, type="reasoning", summary=(), content=[_reasoning_text(block)])
        case Kind.CALL:
            return OutputCall(
                **base, type="function_call", call_id=block.call_id, name=block.name, arguments=block.text
            )


def to_part(block: Block) -> OutputText | ReasoningText:
    return _output_text(block) if block.kind is Kind.TEXT else _reasoning_text(block)


def to_logprobs(block: Block) -> list[TokenLogprob]:
    return chat_logprobs(block.logprobs)["content"]


def to_usage(usage: pb.Usage) -> ResponseUsage:
    return ResponseUsage(
        input_tokens=usage.prompt_tokens,
        input_tokens_details={"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        output_tokens=usage.completion_tokens,
        output_tokens_details={"reasoning_tokens": usage.reasoning_tokens},
        total_tokens=usage.prompt_tokens + usage.completion_tokens,
    )


def _output_text(block: Block) -> OutputText:
    return OutputText(type="output_text", text=block.text, annotations=(), logprobs=to_logprobs(block))


def _reasoning_text(block: Block) -> ReasoningText:
    return ReasoningText(type="reasoning_text", text=block.text)


Keep = Callable[[ResponseObject, pb.Message], bool]
"""Stores a response and the turn that it made. False if there is no room."""

_ID_PREFIXES = {Kind.TEXT: "msg", Kind.REASONING: "rs", Kind.CALL: "fc"}
_SUBJECTS = {Kind.TEXT: "output_text", Kind.REASONING: "reasoning_text", Kind.CALL: "function_call_arguments"}


class ResponseWriter(BlockWriter):
    def __init__(self, echo: Echo, keep: Keep | None, *, streams: bool) -> None:
        super().__init__(streams=streams)
        self._echo = echo
        self._keep = keep
        self._token = secrets.token_hex(16)
        self._created_at = int(time.time())
        self._sequence_numbers = itertools.count()
        self._is_announced = False

    def conclude(self, usage: pb.Usage) -> ResponseObject:
        assert self.ending is not None
        response = self._snapshot(self._closing_status)
        response["usage"] = to_usage(usage)
        if response["status"] == "incomplete":
            response["incomplete_details"] = details = IncompleteDetails(reason="max_output_tokens")
            if guard := ending(self.ending).get("finish_guard"):
                details["finish_guard"] = guard
        if self._keep:
            response["store"] = self._keep(response, assistant_turn(self.blocks))
        return response

    def on_start(self) -> Events:
        return self.on_silence()

    def on_open(self, block: Block) -> Events:
        item = self._item(self._index, "in_progress")
        if block.kind is Kind.CALL:
            yield self._event("response.output_item.added", output_index=self._index, item=item)
        else:
            yield self._event("response.output_item.added", output_index=self._index, item={**item, "content": ()})
            yield self._item_event("content_part.added", content_index=0, part=to_part(block))

    def on_piece(self, more: Block) -> Events:
        yield self._item_event(f"{_SUBJECTS[more.kind]}.delta", **_part_fields(more), delta=more.text)

    def on_close(self, block: Block) -> Events:
        done = f"{_SUBJECTS[block.kind]}.done"
        if block.kind is Kind.CALL:
            yield self._item_event(done, name=block.name, arguments=block.text)
        else:
            yield self._item_event(done, **_part_fields(block), text=block.text)
            yield self._item_event("content_part.done", content_index=0, part=to_part(block))
        item = self._item(self._index, self._closing_status)
        yield self._event("response.output_item.done", output_index=self._index, item=item)

    def on_end(self, reply: Event) -> Events:
        yield self._event(f"response.{reply['status']}", response=reply)

    def on_silence(self) -> Events:
        """It holds the output so far, because a client may take it in place of what it has collected."""
        yield from self._creation()
        yield self._event("response.in_progress", response=self._snapshot("in_progress"))

    def on_failure(self, error: EvenstreamError) -> Events:
        """The event's type has its fields at the top, but the SDK raises only if it finds them under `error`."""
        yield from self._creation()
        yield self._event("error", code=error.code, message=error.message, param=error.field, **error_body(error))
        failure = ResponseFailure(
            code="rate_limit_exceeded" if isinstance(error, Overloaded) else "server_error", message=error.message
        )
        response = {**self._snapshot("incomplete"), "status": "failed", "error": failure, "store": False}
        yield self._event("response.failed", response=response)

    @property
    def _index(self) -> int:
        return len(self.blocks) - 1

    @property
    def _closing_status(self) -> ItemStatus:
        return "incomplete" if self.ending and self.ending.reason == pb.FINISH_REASON_LENGTH else "completed"

    def _creation(self) -> Events:
        """No other event may come first."""
        if not self._is_announced:
            self._is_announced = True
            yield self._event("response.created", response=self._snapshot("in_progress"))

    def _snapshot(self, status: ItemStatus) -> ResponseObject:
        """`status` is that of the response and of its last item."""
        return ResponseObject(
            id=f"resp_{self._token}",
            object="response",
            created_at=self._created_at,
            model=self.accepted.model,
            status=status,
            output=[self._item(i, status if i == self._index else "completed") for i in range(len(self.blocks))],
            usage=None,
            incomplete_details=None,
            error=None,
            store=self._keep is not None,
            **self._echo,
        )

    def _item(self, index: int, status: ItemStatus) -> OutputItem:
        return to_item(self.blocks[index], self._item_id(index), status)

    def _item_id(self, index: int) -> str:
        return f"{_ID_PREFIXES[self.blocks[index].kind]}_{self._token}{index:x}"

    def _item_event(self, name: str, /, **fields: object) -> Event:
        return self._event(f"response.{name}", item_id=self._item_id(self._index), output_index=self._index, **fields)

    def _event(self, kind: str, **fields: object) -> Event:
        return {"type": kind, "sequence_number": next(self._sequence_numbers), **fields}


def _part_fields(block: Block) -> Event:
    if block.kind is Kind.CALL:
        return {}
    return {"content_index": 0, "logprobs": to_logprobs(block)} if block.kind is Kind.TEXT else {"content_index": 0}
