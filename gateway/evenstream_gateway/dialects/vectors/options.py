"""What embeddings and rerank share."""

from typing import Any, Self

from pydantic import AliasChoices, ConfigDict, Field
from typing_extensions import TypedDict

from evenstream.errors import BadRequest
from evenstream_gateway.http.validation import Int32, Shape
from evenstream_gateway.translate.options import unless_default
from evenstream_gateway.translate.unsupported import Option, refuse_unsupported

_ALWAYS_NORMAL = "Vectors always have length 1."
_UNSUPPORTED = {
    "max_chunks_per_doc": Option((1,), '"truncate": true cuts a text to the model\'s context.'),
    "rank_fields": Option((["text"], []), "Put what should be ranked in each document's text."),
    "normalize": Option((True,), _ALWAYS_NORMAL),
    "embd_normalize": Option((2,), _ALWAYS_NORMAL),
    "truncation_direction": Option(("Right", "right"), "A text is cut at its end."),
    "truncation_side": Option(("right",), "A text is cut at its end."),
    "add_special_tokens": Option((True,)),
}
"""Options of Cohere, llama.cpp and vLLM that would change the numbers."""


class Options(Shape):
    model_config = ConfigDict(extra="allow")

    model: str | None = Field(None, description="A model or an alias. With one model for this job, any name.")
    truncate: bool = Field(False, description="Cut a text that is over the context, instead of refusing the request.")
    truncate_prompt_tokens: Int32 | None = Field(
        None,
        validation_alias=AliasChoices("max_tokens_per_doc", "truncate_prompt_tokens"),
        description="Also `truncate_prompt_tokens`. Cut each text to this many tokens; -1 is the same as `truncate`.",
    )
    user: str = Field("", description="The end user. Waiting requests take turns by API key, then by user.")

    @property
    def truncates(self) -> bool:
        return self.truncate or self.truncate_prompt_tokens is not None

    @property
    def max_text_tokens(self) -> int | None:
        return unless_default(self.truncate_prompt_tokens)

    @classmethod
    def check_supported(cls, value: dict[str, Any]) -> Self:
        body = cls.check(value)
        refuse_unsupported(body.model_extra or {}, _UNSUPPORTED)
        if body.max_text_tokens is not None and body.max_text_tokens < 1:
            field = "max_tokens_per_doc" if "max_tokens_per_doc" in value else "truncate_prompt_tokens"
            raise BadRequest(f"{field} is {body.max_text_tokens}; it must be at least 1, or -1.", field=field)
        return body


class Usage(TypedDict):
    prompt_tokens: int
    total_tokens: int


def usage_of(num_tokens: int) -> Usage:
    return Usage(prompt_tokens=num_tokens, total_tokens=num_tokens)
