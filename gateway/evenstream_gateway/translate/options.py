"""The request fields that dialects share, under the same names."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field

from evenstream.limits import MAX_STOPS
from evenstream.v1 import inference_pb2 as pb
from evenstream_gateway.http.validation import Int32, Int64, Items, Label, Shape, at_most, to_struct
from evenstream_gateway.translate import unsupported
from evenstream_gateway.translate.unsupported import Option

PRIORITY_BY_TIER = {"flex": pb.PRIORITY_LOW, "priority": pb.PRIORITY_HIGH, "fast": pb.PRIORITY_HIGH}

LLAMA_CPP_DEFAULT = -1
"""How llama.cpp and vLLM say "random" for a seed, "all" for top_k and "no limit" for a count of tokens."""

_JSON_OVERFLOWS = {None: None, "cut": pb.JSON_OVERFLOW_CUT, "close": pb.JSON_OVERFLOW_CLOSE}
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_USE_CHAT = "/v1/chat/completions has it."
_CHAT_ONLY = {
    "n": Option((1,), _USE_CHAT),
    "logit_bias": Option(({}, []), _USE_CHAT),
    "logprobs": Option((False,), _USE_CHAT),
    "top_logprobs": Option((0,), _USE_CHAT),
    "n_probs": Option((0,), "/v1/chat/completions has logprobs."),
    "repeat_penalty": Option((1,), "Use repetition_penalty."),
    "repeat_last_n": Option((-1,)),
}
_THINKING_KEYS = ("reasoning", "reasoning_effort", "reasoning_budget", "thinking", "think", "enable_thinking")
_LIMIT_KEYS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
LIMIT_NAMES = AliasChoices(*_LIMIT_KEYS)


def _as_stops(stop: object) -> object:
    """An empty stop is how some wrappers say "none"."""
    stops = [stop] if isinstance(stop, str) else stop
    return [text for text in stops if text not in ("", None)] if isinstance(stops, list) else stops


Stops = Annotated[Items[str], at_most(MAX_STOPS), BeforeValidator(_as_stops, json_schema_input_type=str | list[str])]


class CommonOptions(Shape):
    model_config = ConfigDict(extra="allow")

    model: Label | None = Field(None, description="A model, an alias or an adapter. With one chat model, any name.")
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = Field(None, description="0 or -1 means all tokens.")
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(None, description="1 is off.")
    seed: Int64 | None = Field(None, description="-1 means random.")
    ignore_eos: bool = Field(False, description="Never end the answer early.")
    json_overflow: Literal["cut", "close"] | None = Field(
        None, description="`close` steers the last tokens so that JSON which runs out of them still validates."
    )
    cache_salt: str = Field("", description="Requests share cached prompts only if their salts are equal.")

    @property
    def extras(self) -> dict[str, Any]:
        return self.model_extra or {}

    def to_request(self, **own_fields: Any) -> pb.GenerateRequest:
        common: dict[str, Any] = {
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": unless_default(self.top_k),
            "min_p": self.min_p,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": self.repetition_penalty,
            "seed": unless_default(self.seed),
            "ignore_eos": self.ignore_eos,
            "json_overflow": _JSON_OVERFLOWS[self.json_overflow],
            "cache_salt": self.cache_salt,
        }
        return pb.GenerateRequest(**common | own_fields)


def unless_default(value: int | None) -> int | None:
    return None if value == LLAMA_CPP_DEFAULT else value


def foreign_options(*, thinking_field: str, limit_field: str) -> dict[str, Option]:
    """What other APIs have and these lack. A dialect's own fields are never looked up here."""
    thinking = dict.fromkeys(_THINKING_KEYS, Option((), f"Use {thinking_field}."))
    limits = dict.fromkeys(_LIMIT_KEYS, Option((), f"Use {limit_field}."))
    return unsupported.EVERYWHERE | _CHAT_ONLY | thinking | limits


def to_effort(effort: str | None) -> str | None:
    return "xhigh" if effort == "max" else effort


class Sampling(CommonOptions):
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict, description="Variables for the chat template.")

    def to_request(self, **own_fields: Any) -> pb.GenerateRequest:
        kwargs = to_struct(self.chat_template_kwargs, field="chat_template_kwargs")
        return super().to_request(chat_template_kwargs=kwargs, **own_fields)
