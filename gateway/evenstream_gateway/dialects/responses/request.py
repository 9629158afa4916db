"""A request for a response, and its translation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field
from typing_extensions import TypedDict

from evenstream.errors import BadRequest
from evenstream.v1 import inference_pb2 as pb
from evenstream_gateway.dialects.responses import tools
from evenstream_gateway.dialects.responses.items import Input, ItemReference, ToolsItem, to_conversation
from evenstream_gateway.dialects.responses.references import not_found
from evenstream_gateway.dialects.responses.tools import (
    AnyTool,
    Callee,
    Choice,
    FlatTools,
    UncheckedChoice,
    UncheckedTools,
)
from evenstream_gateway.http.validation import Int32, Items, Label, Shape
from evenstream_gateway.pipeline.fields import FieldNames
from evenstream_gateway.pipeline.generate import Call
from evenstream_gateway.translate.flat_formats import FlatFormat, FormatField, UncheckedFormat
from evenstream_gateway.translate.options import (
    LIMIT_NAMES,
    PRIORITY_BY_TIER,
    Effort,
    Sampling,
    Stops,
    foreign_options,
    to_effort,
)
from evenstream_gateway.translate.parts import Conversation
from evenstream_gateway.translate.unsupported import Option, ignored_keys, refuse_unsupported

MAX_METADATA_KEYS = 64

_FORMAT = FormatField("text", ("name", "schema", "strict"))
_RENAMES = tools.RENAMES | {
    "truncate_history": "truncation",
    r"messages(\[.*)?": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
}
_LOGPROBS = "message.output_text.logprobs"
_PACKED_REASONING = "reasoning.encrypted_content"
_UNSUPPORTED = foreign_options(thinking_field="reasoning.effort", limit_field="max_output_tokens") | {
    "logprobs": Option((False,), f'Use "include": ["{_LOGPROBS}"].'),
    "messages": Option(([],), "Use input."),
    "system": Option(("",), "Use instructions."),
    "background": Option((False,), "Work stops when its caller hangs up."),
    "conversation": Option((), "Use previous_response_id."),
    "prompt": Option((), "Use instructions and input."),
}
_EXAMPLE: dict[str, Any] = {"input": "Name a river.", "max_output_tokens": 32}


def _few_keys(value: object) -> object:
    if isinstance(value, dict) and len(value) > MAX_METADATA_KEYS:
        raise ValueError(f"has {len(value)} keys; the limit is {MAX_METADATA_KEYS}")
    return value


class TextOptions(Shape):
    model_config = ConfigDict(extra="allow")

    format: UncheckedFormat = None
    verbosity: str | None = Field(default=None, description="It has no effect.")


class ReasoningOptions(Shape):
    model_config = ConfigDict(extra="allow")

    effort: Effort | None = None
    mode: str | None = Field(default=None, description="It has no effect.")


class ResponseRequest(Sampling):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    input: Input = Field(default_factory=list)
    instructions: str | None = Field(None, description="A system message, which later responses do not inherit.")
    previous_response_id: str | None = Field(None, description="Continues a response that this gateway stores.")
    store: bool = True
    max_output_tokens: Int32 | None = Field(
        None, validation_alias=AliasChoices("max_output_tokens", *LIMIT_NAMES.choices)
    )
    stop: Stops = Field(default_factory=list)
    truncation: Literal["auto", "disabled"] = Field("disabled", description="`auto` drops the oldest turns to fit.")
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    tools: UncheckedTools = Field(default_factory=list)
    tool_choice: UncheckedChoice = "auto"
    parallel_tool_calls: bool = True
    include: Items[str] = Field(
        default_factory=list, description=f"Only `{_LOGPROBS}` and `{_PACKED_REASONING}` add anything."
    )
    top_logprobs: Int32 = 0
    metadata: Annotated[dict[Label, Label], BeforeValidator(_few_keys)] = Field(default_factory=dict, fail_fast=True)
    service_tier: Literal["auto", "default", "scale", "flex", "priority", "fast"] = Field(
        "auto", description="`flex` is low priority; `priority` and `fast` are high."
    )
    prompt_cache_key: Label | None = Field(None, description="Requests with one key are steered to one replica.")
    user: str = Field("", description="The end user. Waiting requests take turns by API key, then by user.")
    safety_identifier: Label = Field("", description="The same as `user`.")

    @property
    def wants_logprobs(self) -> bool:
        return _LOGPROBS in self.include or self.top_logprobs != 0

    @property
    def ignored(self) -> list[str]:
        hints = {"text.verbosity": self.text.verbosity, "reasoning.mode": self.reasoning.mode}
        extras = [f"include={one}" for one in self.include if one not in (_LOGPROBS, _PACKED_REASONING)]
        return ignored_keys(self) + [name for name, value in hints.items() if value] + extras

    @property
    def wants_packed_reasoning(self) -> bool:
        return _PACKED_REASONING in self.include


class TextEcho(TypedDict):
    format: FlatFormat


class ReasoningEcho(TypedDict):
    effort: Effort | None
    summary: None


class Echo(TypedDict):
    """The part of a response that repeats its request."""

    instructions: str | None
    previous_response_id: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    text: TextEcho
    reasoning: ReasoningEcho
    tools: list[AnyTool]
    tool_choice: Choice
    parallel_tool_calls: bool
    metadata: dict[str, str]
    truncation: Literal["auto", "disabled"]
    presence_penalty: float
    frequency_penalty: float
    top_logprobs: int
    max_tool_calls: None
    background: Literal[False]
    service_tier: str
    safety_identifier: str | None
    prompt_cache_key: str | None


@dataclass(frozen=True)
class Translation:
    """All but the stored history, which only the event loop may look up."""

    body: ResponseRequest
    options: Call
    input: Sequence[pb.Message]
    echo: Echo
    callees: Mapping[str, Callee] = field(default_factory=dict)
    source: Conversation = field(default_factory=Conversation)
    """What built `input`."""

    def call(self, conversation: Sequence[pb.Message]) -> Call:
        request = pb.GenerateRequest()
        if self.body.instructions:
            request.messages.add(role="system", content=self.body.instructions)
        request.messages.extend(conversation)
        request.MergeFrom(self.options.request)
        names = self.options.field_names
        origins = {**names.origins, **self.source.origins(request.messages)}
        return replace(self.options, request=request, field_names=replace(names, origins=origins))


def translate(value: dict[str, Any]) -> Translation:
    return translate_checked(ResponseRequest.check(value))


def translate_checked(body: ResponseRequest) -> Translation:
    """Its references to items are resolved by now."""
    for index, item in enumerate(body.input):
        if isinstance(item, ItemReference):
            raise not_found(index)
    _FORMAT.refuse_strays(body.extras, body.text.model_extra or {})
    refuse_unsupported(body.extras, _UNSUPPORTED)
    if not (body.input or body.previous_response_id or body.instructions):
        raise BadRequest("input is required: a string, or at least one item.", field="input")

    choice = tools.read_tool_choice(body.tool_choice)
    toolbox = FlatTools(_tools_by_field(body), choice)
    echo = _echo(body, toolbox.echo, choice)
    answer_format = _FORMAT.translate(echo["text"]["format"])
    request = body.to_request(
        max_tokens=body.max_output_tokens,
        stop=body.stop,
        truncate_history=body.truncation == "auto",
        top_logprobs=body.top_logprobs if body.wants_logprobs else None,
        response_format=answer_format.message,
        reasoning_effort=to_effort(body.reasoning.effort),
        tools=toolbox.tools,
        tool_choice=toolbox.choose(choice),
        parallel_tool_calls=body.parallel_tool_calls,
        priority=PRIORITY_BY_TIER.get(body.service_tier, pb.PRIORITY_NORMAL),
        user=body.user or body.safety_identifier,
    )
    renames = _RENAMES | answer_format.renames | {"user": "user" if body.user else "safety_identifier"}
    call = Call(request, FieldNames(renames, toolbox.origins), body.ignored + toolbox.ignored)
    conversation = to_conversation(body.input)
    return Translation(body, call, conversation.messages, echo, toolbox.callees, conversation)


def _tools_by_field(body: ResponseRequest) -> dict[str, object]:
    lists = {"tools": body.tools}
    lists |= {
        f"input[{index}].tools": item.tools for index, item in enumerate(body.input) if isinstance(item, ToolsItem)
    }
    return {f"{name}[{index}]": value for name, values in lists.items() for index, value in enumerate(values)}


def _echo(body: ResponseRequest, offered: list[AnyTool], choice: Choice) -> Echo:
    return Echo(
        instructions=body.instructions,
        previous_response_id=body.previous_response_id,
        max_output_tokens=body.max_output_tokens,
        temperature=1 if body.temperature is None else body.temperature,
        top_p=1 if body.top_p is None else body.top_p,
        text={"format": _FORMAT.read(body.text.format)},
        reasoning={"effort": body.reasoning.effort, "summary": None},
        tools=offered,
        tool_choice=choice,
        parallel_tool_calls=body.parallel_tool_calls,
        metadata=body.metadata,
        truncation=body.truncation,
        presence_penalty=body.presence_penalty or 0,
        frequency_penalty=body.frequency_penalty or 0,
        top_logprobs=body.top_logprobs,
        max_tool_calls=None,
        background=False,
        service_tier="default" if body.service_tier == "auto" else body.service_tier,
        safety_identifier=body.safety_identifier or None,
        prompt_cache_key=body.prompt_cache_key,
    )
