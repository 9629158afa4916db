"""The requests of /api/chat and /api/generate, and their translation."""

from collections.abc import Sequence
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from evenstream.errors import BadRequest
from evenstream.v1 import inference_pb2 as pb
from evenstream_gateway.dialects.ollama.messages import OllamaMessages, parts, to_conversation, unpack_context
from evenstream_gateway.http.validation import Int32, Int64, Items, Label, Shape, unchecked
from evenstream_gateway.pipeline.fields import FieldNames
from evenstream_gateway.pipeline.generate import Call
from evenstream_gateway.translate import formats, mistakes
from evenstream_gateway.translate.messages import MESSAGE_RENAMES
from evenstream_gateway.translate.options import Stops, unless_default
from evenstream_gateway.translate.parts import Conversation
from evenstream_gateway.translate.thinking import Switch, to_reasoning
from evenstream_gateway.translate.tools import TOOL_RENAMES, Tools, to_toolbox
from evenstream_gateway.translate.unsupported import ignored_keys

_SAME_NAMES = {"temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "stop"}
_RENAMES = {
    f"({'|'.join(sorted(_SAME_NAMES))}|top_k|seed)": r"options.\1",
    "max_tokens": "options.num_predict",
    "repetition_penalty": "options.repeat_penalty",
    "reasoning_effort|reasoning_budget": "think",
    formats.SCHEMA_PATH: "format",
    formats.FIELD: "format",
}
_FORMAT_KEYS = ("format", "response_format", "schema", "json_schema", "grammar")
_NO_TEMPLATE = "{{.Prompt}}"


class OllamaOptions(Shape):
    model_config = ConfigDict(extra="allow")

    num_predict: Int32 = Field(default=-1, description="Most tokens. Below 1 there is no limit.")
    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    seed: Int64 | None = None
    stop: Stops = Field(default_factory=list)


class OllamaRequest(Shape):
    model_config = ConfigDict(extra="allow")

    model: Label = ""
    stream: bool = True
    format: Annotated[Any, unchecked(Literal["", "json"] | dict[str, Any])] = ""
    think: Switch | None = None
    options: OllamaOptions = Field(default_factory=OllamaOptions)
    truncate: bool = Field(True, description="Drop the oldest turns of a conversation that is over the context.")
    logprobs: bool = False
    top_logprobs: Int32 = 0

    @property
    def unloads(self) -> bool:
        return (self.model_extra or {}).get("keep_alive") in (0, "0", "0s", "0m", "0h")

    def to_request(self, **own_fields: Any) -> pb.GenerateRequest:
        options = self.options
        request = pb.GenerateRequest(
            max_tokens=options.num_predict if options.num_predict > 0 else None,
            top_k=unless_default(options.top_k),
            seed=unless_default(options.seed),
            # To Ollama a window of no tokens turns the penalty off. Any other is the whole text here.
            repetition_penalty=None
            if (options.model_extra or {}).get("repeat_last_n") == 0
            else options.repeat_penalty,
            response_format=self._format(),
            top_logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            **options.model_dump(include=_SAME_NAMES),
            **own_fields,
        )
        if request.messages:
            request.truncate_history = self.truncate
            request.MergeFrom(to_reasoning(self.think))
        return request

    def _format(self) -> pb.ResponseFormat | None:
        for prefix, holder in ("", self), ("options.", self.options):
            for key, value in islice((holder.model_extra or {}).items(), mistakes.MAX_KEYS):
                if value and mistakes.meant(key, _FORMAT_KEYS):
                    raise _correction(prefix + key, "is not a field of this API, and would have no effect", value)
        schema = mistakes.unquoted(self.format)
        if schema in ("", "json"):
            return formats.to_format({"type": "json_object"}).message if schema else None
        if not isinstance(schema, dict) or formats.find_schema_fault(schema, "format") or _is_openais(schema):
            raise _correction("format", 'must be "json" or a JSON Schema itself', schema)
        return formats.schema_format(schema, strict=False, field="format").message


def _is_openais(value: dict[str, Any]) -> bool:
    return value.get("type") in ("json_object", "json_schema")


def _correction(field: str, problem: str, value: object) -> BadRequest:
    schema = formats.intended_format(value).get("json_schema", {}).get("schema")
    return mistakes.correction(field, problem, "format", schema or "json")


class OllamaChatRequest(OllamaRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hi"}]}]})

    messages: OllamaMessages = Field(default_factory=list, description="With none, the model is only loaded.")
    tools: Tools = Field(default_factory=list)


class OllamaGenerateRequest(OllamaRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Name a river."}]})

    prompt: str = Field("", description="With none, the model is only loaded.")
    system: str = ""
    images: Items[str] = Field(default_factory=list, description="Files in base64.")
    raw: bool = Field(False, description="Apply no chat template.")
    suffix: str = Field("", description="The text after the answer, which fills the middle.")
    template: Label = Field("", description="Only `{{ .Prompt }}`, which is the same as `raw`.")
    context: Items[int] = Field(default_factory=list, description="From an earlier reply, which this one follows.")


def translate_chat(value: dict[str, Any]) -> tuple[OllamaRequest, Call]:
    body = OllamaChatRequest.check(value)
    if not body.messages and value.get("prompt"):
        raise BadRequest("messages is required. /api/generate takes a prompt.", field="messages")
    conversation, toolbox = to_conversation(body.messages), to_toolbox(body.tools)
    messages = conversation.messages
    goes_on = any(last.role == "assistant" and bool(last.content) and not last.tool_calls for last in messages[-1:])
    request = body.to_request(messages=messages, tools=toolbox.tools, continue_final_message=goes_on)
    names = FieldNames(_RENAMES | MESSAGE_RENAMES | TOOL_RENAMES, conversation.origins(messages) | toolbox.origins)
    return body, Call(request, names, ignored_keys(body) + toolbox.ignored)


def translate_generate(value: dict[str, Any]) -> tuple[OllamaRequest, Call]:
    body = OllamaGenerateRequest.check(value)
    if not body.prompt and value.get("messages"):
        raise BadRequest("prompt is required. /api/chat takes messages.", field="prompt")
    if body.template.replace(" ", "") not in ("", _NO_TEMPLATE):
        message = 'template is not supported. Send "raw": true with the whole prompt, or serve with --chat-template.'
        raise BadRequest(message, field="template", code="unsupported_parameter")
    conversation = Conversation()
    if body.raw or body.suffix or body.template:
        _refuse_without_template(body, ("images", "context"))
        request = body.to_request(prompt=body.prompt, suffix=body.suffix or None)
        unused = [name for name in ("system", "think") if getattr(body, name)]
    else:
        if body.prompt or body.images:
            earlier = unpack_context(body.context) if body.context else []
            if body.system:
                earlier = [pb.Message(role="system", content=body.system), *(m for m in earlier if m.role != "system")]
            conversation.messages += earlier
            conversation.add("user", parts(body.prompt, body.images, "images"))
        request, unused = body.to_request(messages=conversation.messages), []
    names = FieldNames(_RENAMES | {r"messages(\[.*)?": "prompt"}, conversation.origins(request.messages))
    return body, Call(request, names, ignored_keys(body) + unused)


def _refuse_without_template(body: OllamaGenerateRequest, names: Sequence[str]) -> None:
    for name in names:
        if getattr(body, name):
            raise BadRequest(f"{name} needs the chat template. Leave out raw, suffix and template.", field=name)
