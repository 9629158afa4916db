"""How much a model reasons, in each spelling that chat clients use."""

from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field

from evenstream.v1 import inference_pb2 as pb
from evenstream_gateway.http.validation import Int32, Shape
from evenstream_gateway.translate.options import Effort, to_effort, unless_default


class ThinkingSwitch(Shape):
    """Anthropic's `thinking` and OpenRouter's `reasoning`."""

    model_config = ConfigDict(extra="allow")

    type: Literal["enabled", "adaptive", "auto", "disabled"] | None = None
    enabled: bool | None = None
    effort: Effort | None = None
    budget_tokens: Int32 | None = Field(default=None, validation_alias=AliasChoices("budget_tokens", "max_tokens"))


def _as_switch(value: object) -> object:
    if isinstance(value, bool):
        return {"enabled": value}
    return {"effort": value or None} if isinstance(value, str) else value


Switch = Annotated[ThinkingSwitch, BeforeValidator(_as_switch, json_schema_input_type=bool | Effort | ThinkingSwitch)]


def to_reasoning(*switches: ThinkingSwitch | None, effort: str = "", budget: int | None = None) -> pb.GenerateRequest:
    """Any switch that is off turns reasoning off. Otherwise the first effort and the first budget count."""
    for switch in filter(None, switches):
        if switch.enabled is False or switch.type == "disabled":
            return pb.GenerateRequest(reasoning_budget=0)
        effort = effort or switch.effort or ""
        budget = switch.budget_tokens if budget is None else budget
    if not effort and any(switch and (switch.enabled or switch.type) for switch in switches):
        effort = "high"  # The least effort that sets no budget.
    return pb.GenerateRequest(reasoning_effort=to_effort(effort) or "", reasoning_budget=unless_default(budget))
