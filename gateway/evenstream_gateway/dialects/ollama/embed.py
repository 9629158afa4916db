"""The requests of /api/embed and of the older /api/embeddings."""

from typing import Annotated, Any

from pydantic import ConfigDict, Field
from typing_extensions import TypedDict

from evenstream.limits import MAX_INPUTS
from evenstream.v1 import inference_pb2 as pb
from evenstream_gateway.http.validation import Int32, Items, Label, Shape, at_most, or_string
from evenstream_gateway.pipeline.caller import Caller, Sink
from evenstream_gateway.pipeline.fields import FieldNames
from evenstream_gateway.pipeline.unary import call_unary, load
from evenstream_gateway.translate.unsupported import ignored_keys


class OllamaEmbedRequest(Shape):
    model_config = ConfigDict(extra="allow")

    model: Label = ""
    input: Annotated[Items[str], at_most(MAX_INPUTS), or_string(str, str)] = Field(default_factory=list)
    truncate: bool = Field(True, description="Cut a text that is over the context, instead of refusing the request.")
    dimensions: Int32 = Field(0, description="Keep this many leading components, scaled to length 1.")


class OllamaEmbeddings(TypedDict):
    model: str
    total_duration: int
    prompt_eval_count: int
    embeddings: list[list[float]]


class OllamaEmbeddingRequest(Shape):
    model_config = ConfigDict(extra="allow")

    model: Label = ""
    prompt: str = ""


class OllamaEmbedding(TypedDict):
    embedding: list[float]


async def embed(caller: Caller, body: OllamaEmbedRequest | OllamaEmbeddingRequest, sink: Sink) -> pb.EmbedResponse:
    """With no text, the model is only loaded."""
    fields: dict[str, Any] = {"truncate": True}
    if isinstance(body, OllamaEmbedRequest):
        texts, names = body.input, FieldNames({r"inputs(\[\d+\])?(\.text)?": r"input\1"})
        fields = {"truncate": body.truncate, "dimensions": body.dimensions or None}
    else:
        texts, names = [body.prompt], FieldNames({"inputs.*": "prompt"})
    if texts in ([], [""]):
        await load(caller, body.model, sink, ignored_keys(body))
        return pb.EmbedResponse()
    request = pb.EmbedRequest(inputs=[pb.EmbedInput(text=text) for text in texts], **fields)
    reply: pb.EmbedResponse = await call_unary(caller, body.model, "Embed", request, names, sink, ignored_keys(body))
    caller.figures["prompt_tokens"] = reply.prompt_tokens
    return reply
