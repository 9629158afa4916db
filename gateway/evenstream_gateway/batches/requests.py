"""Sends one line's request through its dialect, at idle priority, until it has a result."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Literal

from evenstream.errors import DRAINING, BadRequest, EvenstreamError, Overloaded, Unavailable
from evenstream.metadata import AUTHORIZATION, REQUEST_ID
from evenstream.v1 import inference_pb2 as pb
from evenstream_gateway.batches.lines import Line
from evenstream_gateway.batches.rows import Row
from evenstream_gateway.dialects.openai.chat import translate_chat
from evenstream_gateway.dialects.openai.completions import translate_completion
from evenstream_gateway.dialects.responses.routes import translate_unstored
from evenstream_gateway.dialects.vectors.embeddings import translate_embeddings
from evenstream_gateway.http.body import parse_object
from evenstream_gateway.http.errors import status_of, unexpected
from evenstream_gateway.http.exchange import Gateway
from evenstream_gateway.pipeline.caller import Caller, DetachedCaller

logger = logging.getLogger(__name__)

Endpoint = Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"]

_GENERATIONS = {
    "/v1/chat/completions": translate_chat,
    "/v1/completions": translate_completion,
    "/v1/responses": translate_unstored,
}
_MAX_FAILURES = 3
_PAUSES_S = 0.5, 10


async def answer(gateway: Gateway, batch: Row, line: Line) -> Line:
    request_id = f"{batch.id}-{line.number}"
    credentials = [(AUTHORIZATION, f"Bearer {batch.ticket}")] if batch.ticket else []
    caller = DetachedCaller(gateway, ((REQUEST_ID, request_id), *credentials))
    num_failures = 0
    while True:
        try:
            run = await asyncio.to_thread(_translate, gateway, batch.endpoint, line.data)
            return line.answered(request_id, await run(caller))
        except EvenstreamError as error:
            num_failures += not _will_pass(error)
            if num_failures == _MAX_FAILURES or (status_of(error) < 500 and not _will_pass(error)):
                return line.refused(error, request_id)
            await asyncio.sleep(min(error.retry_after_s or _PAUSES_S[0], _PAUSES_S[1]))
        except Exception:
            logger.exception("Request %s failed.", request_id)
            return line.refused(unexpected(), request_id)


def _will_pass(error: EvenstreamError) -> bool:
    """A full queue, a spent quota and a missing backend are no fault of the line's."""
    return isinstance(error, Overloaded) or error.code in (Unavailable.default_code, DRAINING)


def _translate(gateway: Gateway, endpoint: str, data: bytes) -> Callable[[Caller], Awaitable[bytes]]:
    body = parse_object(data.strip())["body"]
    if endpoint not in _GENERATIONS:
        embedding = translate_embeddings(body, takes_token_ids=gateway.settings.embedding_token_ids)
        embedding.request.priority = pb.PRIORITY_IDLE
        return embedding.run
    generation = _GENERATIONS[endpoint](body)
    if generation.stream:
        raise BadRequest(
            "stream cannot be used in a batch. Leave it out.", field="stream", code="unsupported_parameter"
        )
    for call in generation.calls:
        call.request.priority = pb.PRIORITY_IDLE
    return generation.run
