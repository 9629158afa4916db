"""The engine's record of what each of the model's slots holds. Every change to a slot goes through here."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from evenstream_backend.engine.cache.pool import Pool
from evenstream_backend.engine.cache.ram_tier import Saved
from evenstream_backend.engine.model import Model, State
from evenstream_backend.engine.sequence import Sequence
from evenstream_backend.tokens import Tokens, outside_media, pack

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
    recall: Future[list[Saved]] | None = None
    """States that are being read from disk for its sequence, which waits for them."""
    prompt_length: int = 0
    is_unwritten: bool = False
    """It may hold tokens that the disk tier lacks."""

    @property
    def shareable(self) -> Tokens:
        return self.tokens if self.max_shareable is None else self.tokens[: self.max_shareable]


Running = list[tuple[Slot, Sequence]]


class Slots:
    def __init__(self, model: Model, clock: Clock) -> None:
        self.model = model
        self.clock = clock
        self._slots = [Slot(index) for index in range(model.num_slots)]
        pool_tokens = getattr(model, "pool_tokens", None)  # The released protocol has no pool.
        self.spares = [Slot(model.num_slots + index) for index in range(model.num_spare_slots if pool_tokens else 0)]
        self.pool = Pool(pool_tokens, len(self.holders)) if pool_tokens else None
        self._copied_bytes, self._copying_s = _FIRST_COPY_RATE / 100, 1 / 100

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._slots)

    def __getitem__(self, index: int) -> Slot:
        return self._slots[index]

    @property
    def holders(self) -> list[Slot]:
        """The slots, and the spares that only keep prefixes."""
        return self._slots + self.spares

    def busy(self) -> Running:
        return [(slot, sequence) for slot in self._slots if (sequence := slot.sequence)]

    def free(self) -> list[Slot]:
        return [slot for slot in self._slots if slot.sequence is None]

    def truncate(self, slot: Slot, length: int) -> None:
        """The slot may end up shorter than asked. Its sequence then reads the missing tokens again."""
        self.model.truncate(slot.index, outside_media(slot.tokens, length))
        self._record_cut(slot)

    def share(self, source: Slot, target: Slot, length: int) -> None:
        assert self.pool is not None
        self.truncate(target, 0)
        if length:
            self.model.share(source.index, target.index, length)
            target.tokens = source.tokens[:length]
            self.pool.share(source.index, target.index, length)
            self._record_cut(target)

    def save_checkpoint(self, slot: Slot) -> State | None:
        """None from a model of the released protocol."""
        return self.model.save_checkpoint(slot.index) if hasattr(self.model, "save_checkpoint") else None

    def rewind(self, slot: Slot, checkpoint: State, length: int) -> None:
        if len(slot.tokens) >= length:
            self.model.restore_checkpoint(slot.index, checkpoint, length)
            self._record_cut(slot)

    def copy_s(self, num_bytes: int) -> float:
        """The time that one save or one restore of this size takes."""
        return num_bytes * self._copying_s / self._copied_bytes

    def save(self, slot: Slot) -> State:
        started_at = self.clock()
        state = self.model.save(slot.index)
        self._copied_bytes = self._copied_bytes * _COPY_MEMORY + state.data.size
        self._copying_s = self._copying_s * _COPY_MEMORY + self.clock() - started_at
        return state

    def restore(self, slot: Slot, state: State, tokens: Tokens) -> None:
        """`tokens` are those of the state, or as many of the first ones as are wanted."""
        self.truncate(slot, 0)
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
            self.restore(slot, state, slot.tokens[:])

    def _record_cut(self, slot: Slot) -> None:
        del slot.tokens[self.model.length(slot.index) :]
        if self.pool:
            self.pool.cut(slot.index, len(slot.tokens))
