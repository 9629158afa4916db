"""A request for a response, and its translation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field
from typing_extensions import TypedDict

from evenstream.errors import BadRequest
from evenstream.limits import MAX_TOOLS
from evenstream.v1 import inference_pb2 as pb
from evenstream_gateway.dialects.responses.items import Input, to_messages
from evenstream_gateway.http.validation import Int32, Items, Shape, at_most, unchecked
from evenstream_gateway.pipeline.fields import FieldNames
from evenstream_gateway.pipeline.generate import Call
from evenstream_gateway.translate import mistakes
from evenstream_gateway.translate.flat_formats import FlatFormat, FormatField, UncheckedFormat
from evenstream_gateway.translate.options import PRIORITY_BY_TIER, Effort, Sampling, foreign_options, to_effort
from evenstream_gateway.translate.tools import MODES, ToolLayout
from evenstream_gateway.translate.unsupported import Option, refuse_unsupported

_LAYOUT = ToolLayout("function", "parameters")
_FORMAT = FormatField("text", ("name", "schema", "strict"))
_RENAMES = {r"messages(\[.*)?": "input", "max_tokens": "max_output_tokens", "reasoning_effort": "reasoning.effort"}
_LOGPROBS = "message.output_text.logprobs"
_NEVER_CUT = "A prompt is never cut here."
_UNSUPPORTED = foreign_options(thinking_field="reasoning.effort", limit_field="max_output_tokens") | {
    "logprobs": Option((False,), f'Use "include": ["{_LOGPROBS}"].'),
    "messages": Option(([],), "Use input."),
    "system": Option(("",), "Use instructions."),
    "stop": Option(([], ""), "/v1/chat/completions has it."),
    "background": Option((False,), "Work stops when its caller hangs up."),
    "conversation": Option((), "Use previous_response_id."),
    "prompt": Option((), "Use instructions and input."),
    "truncation": Option(("disabled",), _NEVER_CUT),
    "context_management": Option(([],), _NEVER_CUT),
}
_EXAMPLE: dict[str, Any] = {"input": "Name a river.", "max_output_tokens": 32}


class FunctionTool(Shape):
    type: Literal["function"] = "function"
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = Field(False, description="Refuse the request if a keyword cannot be enforced.")


class FunctionChoice(Shape):
    type: Literal["function"]
    name: str


Choice = Literal["auto", "none", "required"] | FunctionChoice
UncheckedTools = Annotated[list[Annotated[Any, unchecked(FunctionTool)]], at_most(MAX_TOOLS)]
UncheckedChoice = Annotated[Any, unchecked(Choice)]


def read_tools(values: Sequence[object]) -> list[FunctionTool]:
    for index, value in enumerate(values):
        _LAYOUT.check(value, index)
    return [FunctionTool.check(value, at=("tools", index)) for index, value in enumerate(values)]


def to_tools(tools: Sequence[FunctionTool]) -> list[pb.Tool]:
    return [
        _LAYOUT.translate(index, tool.parameters, name=tool.name, description=tool.description, strict=tool.strict)
        for index, tool in enumerate(tools)
    ]


def read_tool_choice(value: object) -> Choice:
    match value:
        case "auto" | "none" | "required":
            return value
        case {"type": "function", "name": str(name)} if name:
            return FunctionChoice(type="function", name=name)
        case {"function": {"name": str(name)}} | {"type": "tool" | "function", "name": str(name)} | str(name):
            mode = "required" if value == "any" else mistakes.meant(value, MODES)
            intended = mode or {"type": "function", "name": name or "NAME"}
        case {"type": str(kind)} if kind not in ("function", *MODES):
            message = f"tool_choice.type {kind[:50]!r} is not supported. Send only the functions that may be called."
            raise BadRequest(message, field="tool_choice.type", code="unsupported_value")
        case {"type": str(kind)} if kind in MODES:
            intended = kind
        case _:
            intended = {"type": "function", "name": "NAME"}
    problem = 'must be "auto", "none", "required" or a named function'
    raise mistakes.correction("tool_choice", problem, "tool_choice", intended)


def to_tool_choice(choice: Choice) -> pb.ToolChoice:
    return pb.ToolChoice(mode=MODES[choice]) if isinstance(choice, str) else pb.ToolChoice(name=choice.name)


class TextOptions(Shape):
    model_config = ConfigDict(extra="allow")

    format: UncheckedFormat = None
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Shape):
    effort: Effort | None = None
    mode: Literal["standard"] | None = None


class ResponseRequest(Sampling):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    input: Input = Field(default_factory=list)
    instructions: str | None = Field(None, description="A system message, which later responses do not inherit.")
    previous_response_id: str | None = Field(None, description="Continues a response that this gateway stores.")
    store: bool = True
    max_output_tokens: Int32 | None = None
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    tools: UncheckedTools = Field(default_factory=list)
    tool_choice: UncheckedChoice = "auto"
    parallel_tool_calls: bool = True
    include: Items[str] = Field(default_factory=list, description=f"Only `{_LOGPROBS}` adds anything.")
    top_logprobs: Int32 = 0
    metadata: dict[str, str] = Field(default_factory=dict, fail_fast=True)
    service_tier: Literal["auto", "default", "scale", "flex", "priority", "fast"] = Field(
        "auto", description="`flex` is low priority; `priority` and `fast` are high."
    )
    prompt_cache_key: str | None = Field(None, description="Requests with one key are steered to one replica.")
    user: str = Field("", description="The end user. Waiting requests take turns by API key, then by user.")
    safety_identifier: str = Field("", description="The same as `user`.")

    @property
    def wants_logprobs(self) -> bool:
        return _LOGPROBS in self.include or self.top_logprobs != 0


class TextEcho(TypedDict):
    format: FlatFormat


class ReasoningEcho(TypedDict):
    effort: Effort | None


class Echo(TypedDict):
    """The part of a response that repeats its request."""

    instructions: str | None
    previous_response_id: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    text: TextEcho
    reasoning: ReasoningEcho
    tools: list[FunctionTool]
    tool_choice: Choice
    parallel_tool_calls: bool
    metadata: dict[str, str]


@dataclass(frozen=True)
class Translation:
    """All but the stored history, which only the event loop may look up."""

    body: ResponseRequest
    options: Call
    input: Sequence[pb.Message]
    echo: Echo

    def call(self, conversation: Sequence[pb.Message]) -> Call:
        request = pb.GenerateRequest()
        if self.body.instructions:
            request.messages.add(role="system", content=self.body.instructions)
        request.messages.extend(conversation)
        request.MergeFrom(self.options.request)
        return Call(request, self.options.field_names)


def translate(value: dict[str, Any]) -> Translation:
    body = ResponseRequest.check(value)
    _FORMAT.refuse_strays(body.extras, body.text.model_extra or {})
    refuse_unsupported(body.extras, _UNSUPPORTED)
    if not (body.input or body.previous_response_id or body.instructions):
        raise BadRequest("input is required: a string, or at least one item.", field="input")

    echo = _echo(body)
    answer_format = _FORMAT.translate(echo["text"]["format"])
    request = body.to_request(
        max_tokens=body.max_output_tokens,
        top_logprobs=body.top_logprobs if body.wants_logprobs else None,
        response_format=answer_format.message,
        reasoning_effort=to_effort(body.reasoning.effort),
        tools=to_tools(echo["tools"]),
        tool_choice=to_tool_choice(echo["tool_choice"]),
        parallel_tool_calls=body.parallel_tool_calls,
        priority=PRIORITY_BY_TIER.get(body.service_tier, pb.PRIORITY_NORMAL),
        user=body.user or body.safety_identifier,
    )
    renames = _RENAMES | answer_format.renames | {"user": "user" if body.user else "safety_identifier"}
    return Translation(body, Call(request, FieldNames(renames)), list(to_messages(body.input)), echo)


def _echo(body: ResponseRequest) -> Echo:
    return Echo(
        instructions=body.instructions,
        previous_response_id=body.previous_response_id,
        max_output_tokens=body.max_output_tokens,
        temperature=1 if body.temperature is None else body.temperature,
        top_p=1 if body.top_p is None else body.top_p,
        text={"format": _FORMAT.read(body.text.format)},
        reasoning={"effort": body.reasoning.effort},
        tools=read_tools(body.tools),
        tool_choice=read_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        metadata=body.metadata,
    )
