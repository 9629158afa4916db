"""What embeddings and rerank share."""

from typing import Any, Self

from pydantic import ConfigDict, Field
from typing_extensions import TypedDict

from evenstream_gateway.http.validation import Shape
from evenstream_gateway.translate.unsupported import Option, refuse_unsupported

_USE_TRUNCATE = Option((), '"truncate": true cuts a text to the model\'s context.')
_ALWAYS_NORMAL = "Vectors always have length 1."
_UNSUPPORTED = {
    "truncate_prompt_tokens": _USE_TRUNCATE,
    "max_tokens_per_doc": _USE_TRUNCATE,
    "max_chunks_per_doc": Option((1,), _USE_TRUNCATE.instead),
    "rank_fields": Option((["text"], []), "Put what should be ranked in each document's text."),
    "normalize": Option((True,), _ALWAYS_NORMAL),
    "embd_normalize": Option((2,), _ALWAYS_NORMAL),
    "add_special_tokens": Option((True,)),
}
"""Options of Cohere, llama.cpp and vLLM that would change the numbers."""


class Options(Shape):
    model_config = ConfigDict(extra="allow")

    model: str | None = Field(None, description="A model or an alias. With one model for this job, any name.")
    truncate: bool = Field(False, description="Cut a text that is over the context, instead of refusing the request.")
    user: str = Field("", description="The end user. Waiting requests take turns by API key, then by user.")

    @classmethod
    def check_supported(cls, value: dict[str, Any]) -> Self:
        body = cls.check(value)
        refuse_unsupported(body.model_extra or {}, _UNSUPPORTED)
        return body


class Usage(TypedDict):
    prompt_tokens: int
    total_tokens: int


def usage_of(num_tokens: int) -> Usage:
    return Usage(prompt_tokens=num_tokens, total_tokens=num_tokens)
