"""The request fields that chat completions and completions share."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from evenstream.errors import BadRequest
from evenstream.v1 import inference_pb2 as pb
from evenstream_gateway.http.validation import Int32, Label, Shape, kind_of
from evenstream_gateway.translate import formats, mistakes, unsupported
from evenstream_gateway.translate.formats import FIELD, Format, ResponseFormat
from evenstream_gateway.translate.options import (
    LLAMA_CPP_DEFAULT,
    PRIORITY_BY_TIER,
    CommonOptions,
    Stops,
    unless_default,
)

_KIND_BY_KEY = {
    "grammar": "grammar",
    "json_schema": "json",
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
}
_STRUCTURED_OUTPUTS = "structured_outputs"
_LOOKALIKES = (FIELD, "response_schema", "output_format", "format", "schema", "regex", "ebnf", _STRUCTURED_OUTPUTS)
_BAN = -100
_UNSET: tuple[object, ...] = (None, "", [], {}, False)


def choose_format(given: object, extras: Mapping[str, Any]) -> Format:
    """The request's one format, from its `response_format` or from the keys that OpenAI's API does not have."""
    _refuse_lookalikes(extras)
    own = formats.to_format(given)
    named = {FIELD: own} if own.message is not None else {}
    named |= {field: _translate(field, kind, value) for field, kind, value in _foreign(extras)}
    if len(named) > 1:
        first, second, *_ = named
        raise BadRequest(f"{first} and {second} both constrain the answer. Give only one.", field=second)
    return next(iter(named.values()), own)


def _refuse_lookalikes(extras: Mapping[str, Any]) -> None:
    for key in (*islice(extras, mistakes.MAX_KEYS), *sorted(extras.keys() & _LOOKALIKES)):
        value = extras[key]
        if key in _KIND_BY_KEY or key == _STRUCTURED_OUTPUTS or value in _UNSET or value == "text":
            continue
        holds_format = key in ("text", "output_config") and isinstance(value, dict) and value.get("format")
        if holds_format or mistakes.meant(key, (*_LOOKALIKES, *_KIND_BY_KEY)):
            kind = {"regex": "regex", "ebnf": "gbnf"}.get(key)
            intended = formats.intended_format({"type": kind, kind: value} if kind else value)
            raise mistakes.correction(key, "is not a field of this API, and would have no effect", FIELD, intended)


def _foreign(extras: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Each constraint's field, kind and value. An empty schema counts: it asks for any JSON."""
    options = [(key, kind, extras.get(key)) for key, kind in _KIND_BY_KEY.items()]
    structured = extras.get(_STRUCTURED_OUTPUTS) or {}
    if not isinstance(structured, dict):
        raise BadRequest(f"{_STRUCTURED_OUTPUTS} must be an object.", field=_STRUCTURED_OUTPUTS, code="invalid_type")
    options += [(f"{_STRUCTURED_OUTPUTS}.{kind[:50]}", kind, value) for kind, value in structured.items()]
    return (option for option in options if option[2] not in _UNSET or option[1:] == ("json", {}))


def _translate(field: str, kind: str, value: Any) -> Format:
    renames = {r"response_format(\.(regex|gbnf|lark|choices(\.values)?))?": field}
    match kind, value:
        case "json", _:
            schema = mistakes.unquoted(value)
            if fault := formats.find_schema_fault(schema, field):
                raise mistakes.correction(*fault, FIELD, formats.intended_format({"json_schema": schema}))
            return formats.schema_format(schema, strict=False, field=field)
        case "json_object", True:
            return Format(pb.ResponseFormat(json_object=pb.JsonObject()), renames)
        case "regex", str():
            return Format(pb.ResponseFormat(regex=value), renames)
        case "grammar", str():
            return Format(pb.ResponseFormat(gbnf=value) if "::=" in value else pb.ResponseFormat(lark=value), renames)
        case "choice", list() if all(isinstance(choice, str) for choice in value):
            return Format(pb.ResponseFormat(choices=pb.Choices(values=value)), renames)
    expected = {"json_object": "true", "regex": "a string", "grammar": "a string", "choice": "an array of strings"}
    if kind in expected:
        raise BadRequest(f"{field} must be {expected[kind]}; it is {kind_of(value)}.", field=field, code="invalid_type")
    message = f"{field} is not supported. Use json, json_object, regex, choice or grammar."
    raise BadRequest(message, field=field, code="unsupported_parameter")


def _as_biases(biases: object) -> object:
    """llama-server also takes pairs, in which `false` bans the token."""
    if isinstance(biases, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in biases):
        biases = {str(token): _BAN if bias is False else bias for token, bias in biases}
    for key in biases if isinstance(biases, dict) else ():
        if not (key.isascii() and key.isdigit() and len(key) < 10):
            raise ValueError(f"has the key {key[:50]!r}, which is not a token id. /tokenize gives them")
    return biases


class StreamOptions(Shape):
    model_config = ConfigDict(extra="allow")

    include_usage: bool = False


class Options(CommonOptions):
    stream_options: StreamOptions = StreamOptions()

    max_completion_tokens: Int32 | None = Field(None, description="Most tokens for each choice. -1 means no limit.")
    max_tokens: Int32 | None = Field(None, description="The same as `max_completion_tokens`.")
    n_predict: Int32 | None = Field(None, description="The same as `max_completion_tokens`.")
    n: Int32 | None = None
    stop: Stops = Field(default_factory=list)
    repeat_penalty: float | None = Field(None, description="The same as `repetition_penalty`.")
    logit_bias: Annotated[dict[str, float], Field(fail_fast=True), BeforeValidator(_as_biases)] = Field(
        default_factory=dict
    )

    response_format: ResponseFormat = None
    n_probs: Int32 = Field(0, description="Give `logprobs` with this many likeliest tokens.")
    truncate_prompt_tokens: Int32 | None = Field(None, description="Keep this many last tokens; -1 keeps what fits.")
    return_progress: bool = Field(False, description="A stream gets chunks with `prompt_progress`.")

    service_tier: Literal["auto", "default", "scale", "flex", "priority", "fast"] = Field(
        "auto", description="`flex` is low priority; `priority` and `fast` are high."
    )
    prompt_cache_key: Label = Field("", description="Requests with the same key go to the same replica.")
    user: str = Field("", description="The end user. Waiting requests take turns by API key, then by user.")
    safety_identifier: str = Field("", description="The same as `user`.")

    @property
    def ignored(self) -> list[str]:
        keys = unsupported.ignored_keys(self, but=(*_KIND_BY_KEY, _STRUCTURED_OUTPUTS))
        return [*keys, "return_progress"] if self.return_progress and not self.stream else keys

    def translate_options(self) -> tuple[pb.GenerateRequest, dict[str, str]]:
        """The request so far, and the renames from its fields to those that the caller used."""
        answer_format = choose_format(self.response_format, self.extras)
        limit_name = self._name_in_use("max_completion_tokens", "max_tokens", "n_predict")
        penalty_name = self._name_in_use("repetition_penalty", "repeat_penalty")
        user_name = self._name_in_use("user", "safety_identifier")
        limit, penalty = getattr(self, limit_name), getattr(self, penalty_name)
        if penalty not in (None, 1) and self.extras.get("repeat_last_n", LLAMA_CPP_DEFAULT) != LLAMA_CPP_DEFAULT:
            message = "repeat_last_n is not supported: the penalty counts every token. Leave it out, or send -1."
            raise BadRequest(message, field="repeat_last_n", code="unsupported_parameter")

        request = self.to_request(
            max_tokens=unless_default(limit),
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            top_logprobs=self.n_probs or None,
            n=self.n,
            stop=self.stop,
            repetition_penalty=penalty,
            response_format=answer_format.message,
            priority=PRIORITY_BY_TIER.get(self.service_tier, pb.PRIORITY_NORMAL),
            user=getattr(self, user_name),
        )
        for token, bias in self.logit_bias.items():  # One by one: given a whole map, protobuf would keep the GIL.
            request.logit_bias[int(token)] = bias
        renames = {"max_tokens": limit_name, "repetition_penalty": penalty_name, "user": user_name}
        if self.n_probs:
            renames["top_logprobs"] = "n_probs"
        return request, renames | answer_format.renames

    def _name_in_use(self, *synonyms: str) -> str:
        """The first of them that has a value, which then overrules the rest."""
        return next((name for name in synonyms if getattr(self, name) not in (None, "")), synonyms[0])
