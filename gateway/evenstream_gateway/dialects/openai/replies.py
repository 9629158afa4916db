"""What the replies of chat completions and completions share: the envelope, usage, and the two ways to send."""

import secrets
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import ClassVar, NotRequired, Protocol

from pydantic_core import to_json
from typing_extensions import TypedDict

from evenstream.errors import EvenstreamError
from evenstream.v1 import inference_pb2 as pb
from evenstream_gateway.dialects.openai.options import Options
from evenstream_gateway.pipeline.generate import Call, Generation
from evenstream_gateway.translate.errors import error_body

Choice = Mapping[str, object]


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class Timings(TypedDict):
    """llama-server's, for the choice that ended last. The prompt's figures leave out what was cached."""

    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    timings: NotRequired[Timings]


class Choices(Protocol):
    """How one route writes its choices."""

    id_prefix: ClassVar[str]
    object_name: ClassVar[str]
    chunk_object_name: ClassVar[str]

    def opening(self) -> Sequence[Choice]: ...

    def blank(self) -> Choice:
        """A piece that adds nothing."""

    def piece(self, delta: pb.Delta) -> Choice | None: ...

    def closing(self, finished: pb.Finished) -> Choice: ...

    def whole(self, deltas: Sequence[pb.Delta], finished: pb.Finished) -> Choice: ...

    def billed(self, usage: pb.Usage) -> pb.Usage:
        """The part of the work that the reply shows."""


def generation(options: Options, calls: Sequence[Call], choices: Choices) -> Generation:
    if not options.stream:
        return Generation(options.model, calls, PlainWriter(choices), None)
    writer = StreamWriter(
        choices, include_usage=options.stream_options.include_usage, with_progress=options.return_progress
    )
    return Generation(options.model, calls, writer, writer, writer.progress if options.return_progress else None)


class PlainWriter:
    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self._deltas: dict[int, list[pb.Delta]] = defaultdict(list)
        self._done: dict[int, Choice] = {}

    def start(self, accepted: pb.Accepted) -> bytes:
        self._envelope = _envelope(self._choices.id_prefix, self._choices.object_name, accepted)
        return b""

    def delta(self, delta: pb.Delta) -> bytes:
        self._deltas[delta.index].append(delta)
        return b""

    def finished(self, finished: pb.Finished) -> bytes:
        self._done[finished.index] = self._choices.whole(self._deltas.pop(finished.index, []), finished)
        if finished.HasField("timings"):
            self._envelope["timings"] = _timings(finished)
        return b""

    def end(self, usage: pb.Usage) -> bytes:
        choices = [self._done[index] for index in sorted(self._done)]
        return to_json({**self._envelope, "choices": choices, "usage": _usage(self._choices.billed(usage))})


class StreamWriter:
    def __init__(self, choices: Choices, *, include_usage: bool, with_progress: bool = False) -> None:
        self._choices = choices
        self._include_usage = include_usage
        self._tail = b'],"usage":null}\n\n' if include_usage else b"]}\n\n"
        self._owes_progress = with_progress

    def start(self, accepted: pb.Accepted) -> bytes:
        self._envelope = _envelope(self._choices.id_prefix, self._choices.chunk_object_name, accepted)
        self._head = b'data: %b,"choices":[' % _ascii_json(self._envelope)[:-1]  # Written once, not for each chunk.
        self._num_prompt_tokens, self._started = accepted.prompt_tokens, time.monotonic()
        # With nothing to say yet, a comment still takes the status to the client.
        return b"".join(map(self._chunk, self._choices.opening())) or self.keep_alive()

    def delta(self, delta: pb.Delta) -> bytes:
        choice = self._choices.piece(delta)
        data = self._chunk(choice) if choice else b""
        if self._owes_progress:  # The first token tells that all is read.
            whole = pb.Progress(prompt_tokens_read=self._num_prompt_tokens, cached_tokens=delta.cached_tokens)
            data, self._owes_progress = self.progress(whole) + data, False
        return data

    def progress(self, progress: pb.Progress) -> bytes:
        if not self._owes_progress:
            return b""
        report = {
            "total": self._num_prompt_tokens,
            "cache": progress.cached_tokens,
            "processed": progress.prompt_tokens_read,
            "time_ms": round((time.monotonic() - self._started) * 1000),
        }
        return self._chunk_with(self._choices.blank(), prompt_progress=report)

    def finished(self, finished: pb.Finished) -> bytes:
        choice = self._choices.closing(finished)
        return (
            self._chunk_with(choice, timings=_timings(finished))
            if finished.HasField("timings")
            else self._chunk(choice)
        )

    def end(self, usage: pb.Usage) -> bytes:
        last = {**self._envelope, "choices": [], "usage": _usage(self._choices.billed(usage))}
        return (_event(last) if self._include_usage else b"") + b"data: [DONE]\n\n"

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def failure(self, error: EvenstreamError) -> bytes:
        return _event(error_body(error)) + b"data: [DONE]\n\n"

    def _chunk(self, choice: Choice) -> bytes:
        return self._head + _ascii_json(choice) + self._tail

    def _chunk_with(self, choice: Choice, **extras: object) -> bytes:
        usage = {"usage": None} if self._include_usage else {}
        return _event({**self._envelope, "choices": [choice], **usage, **extras})


def _event(value: object) -> bytes:
    return b"data: %b\n\n" % _ascii_json(value)


def _ascii_json(value: object) -> bytes:
    """Line readers such as httpx's also split at U+2028 and U+0085, which would cut an event in two."""
    return to_json(value, ensure_ascii=True)


def _envelope(id_prefix: str, object_name: str, accepted: pb.Accepted) -> Envelope:
    return Envelope(
        id=f"{id_prefix}-{secrets.token_hex(12)}",
        object=object_name,
        created=int(time.time()),
        model=accepted.model,
        system_fingerprint=f"fp_{accepted.model_fingerprint[:12]}",
    )


def _usage(usage: pb.Usage) -> Usage:
    return Usage(
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        total_tokens=usage.prompt_tokens + usage.completion_tokens,
        prompt_tokens_details={"cached_tokens": usage.cached_tokens},
        completion_tokens_details={"reasoning_tokens": usage.reasoning_tokens},
    )


def _timings(finished: pb.Finished) -> Timings:
    usage, times = finished.usage, finished.timings
    num_computed = usage.prompt_tokens - usage.cached_tokens
    prompt_ms_each = times.prompt_ms / max(num_computed, 1)
    predicted_ms_each = times.generation_ms / max(usage.completion_tokens - 1, 1)  # It runs from the first token.
    return Timings(
        cache_n=usage.cached_tokens,
        prompt_n=num_computed,
        prompt_ms=times.prompt_ms,
        prompt_per_token_ms=prompt_ms_each,
        prompt_per_second=prompt_ms_each and 1000 / prompt_ms_each,
        predicted_n=usage.completion_tokens,
        predicted_ms=times.generation_ms,
        predicted_per_token_ms=predicted_ms_each,
        predicted_per_second=predicted_ms_each and 1000 / predicted_ms_each,
    )
