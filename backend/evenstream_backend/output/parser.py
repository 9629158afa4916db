"""Sorts one choice's tokens into reasoning, answer text and tool calls.

    OPENING ──► REASONING ──► OPENING ──► TEXT ──► CALLS

Any phase may be skipped. In OPENING the first characters are held until they show what follows.
"""

from codecs import utf_8_decode
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from evenstream_backend.output.calls import CallReader, Signature
from evenstream_backend.output.formats import ReasoningFormat, ToolFormat
from evenstream_backend.output.pieces import Piece, Reasoning, Text
from evenstream_backend.output.scanner import Scanner


class Section(Enum):
    OPENING = auto()
    REASONING = auto()
    TEXT = auto()
    CALLS = auto()


@dataclass(frozen=True)
class Layout:
    """What one request's output may hold. The default is plain text."""

    stops: tuple[str, ...] = ()
    drops_first_space: bool = False
    """SentencePiece spells a turn's first word with a space that is no part of it."""
    reasoning: ReasoningFormat | None = None
    may_reason: bool = False
    """The model may open a reasoning block."""
    starts_reasoning: bool = False
    """The prompt has opened one."""
    tools: ToolFormat | None = None
    signatures: Mapping[str, Signature] = field(default_factory=dict)
    is_bound: bool = False
    """A grammar binds the answer from its first character, so markers inside it are only text."""

    @property
    def call_openings(self) -> list[str]:
        """An answer that begins with one of these is a call."""
        if self.tools is None:
            return []
        if self.tools.bare and self.is_bound:
            # A JSON answer may well begin as a bare call does.
            return [self.tools.opening(name).rstrip() for name in self.signatures]
        return [self.tools.trigger]

    @property
    def framing(self) -> list[str]:
        """Texts around the answer that are no part of it."""
        return (
            [text for text in (self.reasoning.answer_open, *self.reasoning.framing) if text] if self.reasoning else []
        )

    @property
    def text_markers(self) -> list[str]:
        if self.is_bound:
            return []
        return self.framing + (self.call_openings if self.tools and not self.tools.bare else [])


class OutputParser:
    """A pure function of the token ids. `make_call_id` names a call by its index."""

    def __init__(
        self, pieces: Sequence[bytes], control_ids: frozenset[int], layout: Layout, make_call_id: Callable[[int], str]
    ) -> None:
        self._pieces = pieces
        self._control_ids = control_ids
        self._layout = layout
        self._stops = Scanner(filter(None, layout.stops))
        self._calls = CallReader(layout.tools, layout.signatures, make_call_id) if layout.tools else None
        self._undecoded = b""
        self._drops_space = layout.drops_first_space
        self._controls: set[str] = set()
        """Control tokens that the held text may hold. They can form markers, but are never released."""
        self._opening = ""
        self._blank: str | None = None
        """Whitespace that is dropped if a marker comes next. None until the reasoning has begun."""
        self._markers = Scanner(())
        self._out: list[Piece] = []
        self.phase = Section.OPENING
        self.may_reason = layout.may_reason
        self.stop: str | None = None
        self.num_reasoning_tokens = 0
        if layout.starts_reasoning:
            self._begin_reasoning()
        elif not (layout.reasoning or layout.tools):
            self._begin_text()

    @property
    def has_whole_calls(self) -> bool:
        return self._calls is not None and self._calls.is_whole

    @property
    def held(self) -> str:
        """The latest text, if it may be the start of a marker."""
        return self._opening or self._markers.held

    def feed(self, token: int) -> list[Piece]:
        if self.stop is not None:
            return []
        data = self._undecoded + self._pieces[token]
        text, num_used = utf_8_decode(data, "replace", False)
        self._undecoded = data[num_used:]
        if self._drops_space:
            text, self._drops_space = text.removeprefix(" "), False
        if self.phase is Section.REASONING:
            self.num_reasoning_tokens += 1
        if token in self._control_ids:
            if text in self._layout.stops and self.phase in (Section.OPENING, Section.TEXT):
                pieces = self.finish()
                self.stop = self.stop or text
                return pieces
            self._controls.add(self._pieces[token].decode(errors="replace"))
        while text:
            text = self._read(text)
        if self._controls and not self.held:
            self._controls.clear()
        return self._take()

    def finish(self) -> list[Piece]:
        """Releases what is held. The bytes of a character that was cut are dropped."""
        if self.stop is not None:
            return []
        held, self._opening = self._opening or self._markers.flush(), ""
        if self.phase is Section.REASONING:
            self._release_reasoning(held)
        elif self.phase is not Section.CALLS:
            self._release_text((self._blank or "") + self._visible(held))
        self._blank = ""
        if rest := self._stops.flush():
            self._out.append(Text(rest))
        return self._take()

    def _read(self, text: str) -> str:
        """Takes text in the present phase, and gives back what belongs to the next."""
        if self.phase is Section.TEXT:
            return self._read_text(text)
        if self.phase is Section.REASONING:
            return self._read_reasoning(text)
        if self.phase is Section.OPENING:
            return self._read_opening(text)
        assert self._calls
        self._out += self._calls.feed(text)
        return ""

    def _read_opening(self, piece: str) -> str:
        layout = self._layout
        text, self._opening = (self._opening + piece).lstrip(), ""
        reasoning_openings = [layout.reasoning.open] if layout.reasoning and self.may_reason else []
        markers = [*reasoning_openings, *layout.call_openings, *layout.framing]
        found = next((marker for marker in markers if text.startswith(marker)), None)
        if found is None:
            if any(marker.startswith(text) for marker in markers):
                self._opening = text
            elif control := next((control for control in self._controls if text.startswith(control)), None):
                return text.removeprefix(control)
            elif text:
                self._begin_text()
                return text
            return ""
        if found in layout.call_openings:
            self._begin_calls()
            return text
        if found in reasoning_openings:
            self._begin_reasoning()
        return text.removeprefix(found)

    def _read_reasoning(self, piece: str) -> str:
        text, close, rest = self._markers.feed(piece)
        self._release_reasoning(text)
        if close:
            self.phase, self._blank = Section.OPENING, ""
        return rest

    def _read_text(self, piece: str) -> str:
        text, marker, rest = self._markers.feed(piece)
        if self._controls:
            text = self._visible(text)
        self._release_text(self._hold_blank(text) if self._calls else text)
        if self.stop is not None:
            return ""
        if marker and marker in self._layout.call_openings:
            self._begin_calls()
            return marker + rest
        return rest

    def _begin_reasoning(self) -> None:
        assert self._layout.reasoning
        self.phase, self.may_reason = Section.REASONING, False
        self._markers = Scanner([self._layout.reasoning.close])

    def _begin_text(self) -> None:
        self.phase = Section.TEXT
        self._markers = Scanner(self._layout.text_markers)

    def _begin_calls(self) -> None:
        self.phase = Section.CALLS
        if held := self._stops.flush():
            self._out.append(Text(held))

    def _release_reasoning(self, text: str) -> None:
        text = self._visible(text)
        if self._blank is None and not (text := text.lstrip()):
            return
        if text := self._hold_blank(text):
            self._out.append(Reasoning(text))

    def _release_text(self, text: str) -> None:
        text, self.stop, _ = self._stops.feed(text)
        if text:
            self._out.append(Text(text))

    def _hold_blank(self, text: str) -> str:
        held, solid = self._blank or "", text.rstrip()
        if not solid:
            self._blank = held + text
            return ""
        self._blank = text[len(solid) :]
        return held + solid

    def _visible(self, text: str) -> str:
        for control in sorted(self._controls):
            text = text.replace(control, "")
        return text

    def _take(self) -> list[Piece]:
        pieces, self._out = self._out, []
        return pieces


# Released names.
Phase = Section
