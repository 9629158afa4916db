"""The engine's record of what each of the model's slots holds. Every change to a slot goes through here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from evenstream_backend.engine.model import Model, State
from evenstream_backend.engine.sequence import Sequence
from evenstream_backend.tokens import Tokens, pack

Clock = Callable[[], float]

_FIRST_COPY_RATE = 1e9  # Bytes a second, until one is measured.
_COPY_MEMORY = 0.8


@dataclass(eq=False)
class Slot:
    index: int
    tokens: Tokens = field(default_factory=pack)
    """Recorded only once the model has computed them. They outlive their sequence, as a cache."""
    cache_key: tuple[str, ...] = ()
    max_shareable: int | None = None
    """How many of `tokens` others may reuse, if not all."""
    used_at: float = float("-inf")

    sequence: Sequence | None = None
    leader: Sequence | None = None
    """The sequence that is reading this one's first `fork` tokens, so that they are computed once."""
    fork: int = 0
    checkpoints: list[int] = field(default_factory=list)
    """Lengths still to come at which the state is worth saving, in order."""

    @property
    def shareable(self) -> Tokens:
        return self.tokens if self.max_shareable is None else self.tokens[: self.max_shareable]


class Slots:
    def __init__(self, model: Model, clock: Clock) -> None:
        self.model = model
        self._clock = clock
        self._slots = [Slot(index) for index in range(model.num_slots)]
        self._copied_bytes, self._copying_s = _FIRST_COPY_RATE / 100, 1 / 100

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._slots)

    def __getitem__(self, index: int) -> Slot:
        return self._slots[index]

    def busy(self) -> list[tuple[Slot, Sequence]]:
        return [(slot, sequence) for slot in self._slots if (sequence := slot.sequence)]

    def free(self) -> list[Slot]:
        return [slot for slot in self._slots if slot.sequence is None]

    def truncate(self, slot: Slot, length: int) -> None:
        """The slot may end up shorter than asked. Its sequence then reads the missing tokens again."""
        self.model.truncate(slot.index, length)
        del slot.tokens[self.model.length(slot.index) :]

    def copy_s(self, num_bytes: int) -> float:
        """The time that one save or one restore of this size takes."""
        return num_bytes * self._copying_s / self._copied_bytes

    def save(self, slot: Slot) -> State:
        started_at = self._clock()
        state = self.model.save(slot.index)
        self._copied_bytes = self._copied_bytes * _COPY_MEMORY + state.data.size
        self._copying_s = self._copying_s * _COPY_MEMORY + self._clock() - started_at
        return state

    def restore(self, slot: Slot, state: State, tokens: Tokens) -> None:
        """`tokens` are those of the state, or as many of the first ones as are wanted."""
        self.model.restore(slot.index, state)
        slot.tokens = tokens
        self.truncate(slot, len(tokens))

    def swap_s(self, a: Slot, b: Slot) -> float:
        return 2 * self.copy_s(self.model.state_size(a.index) + self.model.state_size(b.index))

    def swap(self, a: Slot, b: Slot) -> None:
        """Two slots change places in the model, with all that they hold."""
        states = self.save(a), self.save(b)
        a.index, b.index = b.index, a.index
        for slot, state in zip((a, b), states, strict=True):
            self._slots[slot.index] = slot
            self.restore(slot, state, slot.tokens)
