"""Draws the backends. What a server sent goes into `Text`, which reads no markup, with its control codes escaped."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Column, Table
from rich.text import Text

from evenstream.v1 import inference_pb2 as pb
from evenstream_cli.status.gateway import Backend
from evenstream_cli.status.history import CELL_BY_INCIDENT, Cell, History, cell_of
from evenstream_cli.terminal import harmless

_NUM_LISTED_INCIDENTS = 4
_MAX_IDLE_LANES = 8
_UNKNOWN = "-"


def draw(backends: Sequence[Backend], histories: Mapping[str, History], *, with_timeline: bool) -> Group:
    parts: list[RenderableType] = []
    for backend in backends:
        parts += [*_draw_backend(backend, histories[backend.address], with_timeline), ""]
    return Group(*parts, _legend()) if with_timeline else Group(*parts[:-1])


def _draw_backend(backend: Backend, history: History, with_timeline: bool) -> Iterator[RenderableType]:
    yield _heading(backend)
    if backend.problem and not backend.asleep:
        yield _plain(backend.problem, "yellow")
    if status := backend.status:
        if status.model.kernels:
            yield _plain(f"Kernels: {status.model.kernels}", "dim")
        yield _figures(status, history)
        yield _lanes(status, history, with_timeline)
        if status.waiting_request_ids:
            yield _plain(f"Waiting: {' '.join(status.waiting_request_ids)}")
        for incident in status.incidents[-_NUM_LISTED_INCIDENTS:]:
            if cell := CELL_BY_INCIDENT.get(incident.kind):
                age_s = status.uptime_s - incident.at_s
                yield _plain(f"{age_s:,.0f} s ago: {cell.name.lower()} {incident.request_id}", "dim")


def _heading(backend: Backend) -> Text:
    name = [_plain(backend.model, "bold")] if backend.model else []
    return Text("  ").join([*name, _plain(backend.address, "dim"), _state(backend)])


def _state(backend: Backend) -> Text:
    if backend.loading or backend.retiring:
        return Text("loading" if backend.loading else "finishing its streams", "green")
    if backend.asleep:
        return Text("asleep until asked for", "green")
    if backend.status and backend.status.draining:
        return Text("draining", "yellow")
    return Text("ready", "green") if backend.ready else Text("not ready", "yellow")


def _figures(status: pb.GetStatusResponse, history: History) -> Text:
    written, read = history.per_second("completion_tokens"), history.per_second("prompt_tokens")
    num_prompt_tokens = status.totals.cached_tokens + status.totals.prompt_tokens
    figures = {
        "tokens/s": _UNKNOWN if written is None else f"{written:,.1f}",
        "read/s": _UNKNOWN if read is None else f"{read:,.0f}",
        "worst gap": f"{status.worst_gap_ms:,.0f} ms" if status.worst_gap_ms else _UNKNOWN,
        "queue": str(status.num_waiting),
        "cache hits": f"{status.totals.cached_tokens / num_prompt_tokens:.0%}" if num_prompt_tokens else _UNKNOWN,
    }
    if status.limits.kv_pool_tokens:
        figures["KV pool"] = f"{status.limits.kv_pool_used_tokens:,} of {status.limits.kv_pool_tokens:,}"
    return Text("   ").join(Text.assemble(f"{name} ", (value, "bold")) for name, value in figures.items())


def _lanes(status: pb.GetStatusResponse, history: History, with_timeline: bool) -> Table:
    rows = [
        (f"slot {index}", lane, _doing(slot), slot.request_id)
        for index, (slot, lane) in enumerate(zip(status.slots, history.slots, strict=True))
        if len(status.slots) <= _MAX_IDLE_LANES or set(lane) - {Cell.IDLE, Cell.DOWN}
    ]
    if num_left_out := len(status.slots) - len(rows):
        rows.append(("", deque(), f"{num_left_out} slots idle", ""))
    rows.append(("queue", history.queue, f"{status.num_waiting} waiting", ""))
    # Fixed widths keep the timeline still. An id is never cut short, since it is there to be copied.
    timeline = [Column(ratio=1)] if with_timeline else []
    columns = Column(no_wrap=True), *timeline, Column(width=24), Column(min_width=28, overflow="fold")
    table = Table.grid(*columns, padding=(0, 1), expand=with_timeline)
    for label, lane, doing, request_id in rows:
        table.add_row(label, *([_Strip(lane)] if with_timeline else []), doing, _plain(request_id, "dim"))
    return table


def _doing(slot: pb.Slot) -> str:
    match cell := cell_of(slot):
        case Cell.IDLE:
            return f"idle, {slot.held_tokens:,} cached" if slot.held_tokens else "idle"
        case _ if not slot.request_id:
            return f"{cell.name.lower()} for another key"
        case Cell.ENCODING:
            return "encoding an image"
        case Cell.READING:  # A resumed request also reads back what it had written.
            return f"reading {slot.held_tokens:,} of {slot.prompt_tokens + slot.completion_tokens:,}"
        case _:
            return f"{cell.name.lower()}, {slot.completion_tokens:,} tokens"


@dataclass(frozen=True)
class _Strip:
    """As many of a lane's latest cells as its column has room for."""

    cells: Iterable[Cell]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Text.assemble(*(cell.value for cell in list(self.cells)[-options.max_width :]), justify="right")


def _legend() -> Text:
    return Text("  ").join(Text.assemble(cell.value, f" {cell.name.lower()}") for cell in Cell if cell is not Cell.IDLE)


def _plain(text: str, style: str = "") -> Text:
    return Text(harmless(text), style)
