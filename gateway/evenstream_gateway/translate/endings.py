"""Why a choice ended, in OpenAI's words."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from evenstream.v1 import inference_pb2 as pb

FinishReason = Literal["stop", "length", "tool_calls"]
Guard = Literal["loop", "token_cap"]
_REASONS: dict[int, FinishReason] = {pb.FINISH_REASON_LENGTH: "length", pb.FINISH_REASON_TOOL_CALLS: "tool_calls"}
_GUARDS: dict[int, Guard] = {pb.GUARD_LOOP: "loop", pb.GUARD_TOKEN_CAP: "token_cap"}


class Ending(TypedDict):
    finish_reason: FinishReason
    finish_guard: NotRequired[Guard]


def ending(finished: pb.Finished) -> Ending:
    result = Ending(finish_reason=_REASONS.get(finished.reason, "stop"))
    if guard := _GUARDS.get(finished.guard):
        result["finish_guard"] = guard
    return result
