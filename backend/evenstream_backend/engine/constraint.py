"""What the engine needs of a rule that limits one choice's output."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]


class Verdict(Enum):
    COMPLETE = auto()
    """Nothing but the end may follow."""
    CLOSED = auto()
    """Complete, but steered there because the tokens were running out."""
    LOOPING = auto()
    """The output repeats itself, though the rule does not require it to."""


class Constraint(Protocol):
    """Its state is a pure function of the tokens passed to `advance`, so a resume can replay them.

    The engine thread calls it for every token, so each call must be quick. An exception ends only
    the request that it belongs to.
    """

    def restrict(self, logits: Logits) -> None:
        """Sets the logit of every token that may not come next to minus infinity."""

    def forced_tokens(self) -> Sequence[int]:
        """Tokens that must come next, whatever the model thinks. Each is then passed to `advance`."""

    def advance(self, token: int) -> None:
        """Takes the next token, never an end-of-generation one. Raises `BadRequest` if it is not allowed."""

    @property
    def verdict(self) -> Verdict | None:
        """Why the output should end here, if it should."""


@runtime_checkable
class CostlyConstraint(Constraint, Protocol):
    """One whose masks may take long. Its sequence sits out each step for which it is not prepared."""

    @property
    def is_prepared(self) -> bool:
        """Whether `forced_tokens` and `restrict` are quick now. The engine calls neither until it is."""

    def prepare(self) -> None:
        """Does some of the work for the next token, on a worker thread, while nothing else is called.

        It is called until `is_prepared`, unless the request ends, so one call should take under 0.2 s.
        """
