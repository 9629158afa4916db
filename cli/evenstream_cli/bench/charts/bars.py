"""A small bar chart for each headline figure."""

from math import ceil

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from evenstream_cli.bench.charts.style import ALARM, INK, WIDTH_IN, colour_of
from evenstream_cli.bench.report import Row, format_number

COLUMNS = 2
BAR_IN = 0.24
HEADING_IN = 0.7


def draw_bars(rows: list[Row], servers: list[str]) -> Figure | None:
    charted = [row for row in rows if row.figure.charted]
    if not charted:
        return None
    num_lines = ceil(len(charted) / COLUMNS)
    num_bars = max(len(row.cells) for row in charted)
    chart = Figure(figsize=(WIDTH_IN, num_lines * (HEADING_IN + num_bars * BAR_IN)), layout="constrained")
    for place, row in enumerate(charted, start=1):
        axes = chart.add_subplot(num_lines, COLUMNS, place)
        _draw_panel(axes, row, servers)
        axes.set_ylim(num_bars - 0.3, -0.6)
    return chart


def _draw_panel(axes: Axes, row: Row, servers: list[str]) -> None:
    """Bars are medians; a line spans the least and the greatest round."""
    longest = max((value for cell in row.cells.values() for value in cell.values), default=0) or 1
    for line, (server, cell) in enumerate(row.cells.items()):
        if not cell.values:
            axes.text(0, line, "failed" if cell.num_failed else "no figure", color=ALARM, va="center", size=9)
            continue
        axes.barh(line, cell.median, height=0.68, color=colour_of(server, servers))
        axes.hlines(line, min(cell.values), max(cell.values), color=INK, linewidth=1.2)
        axes.text(max(cell.values) + 0.02 * longest, line, format_number(cell.median), va="center", weight="bold")
    axes.set(xlim=(0, 1.25 * longest), xticks=[])
    axes.set_yticks(range(len(row.cells)), list(row.cells), size=9)
    axes.set_title(row.figure.label, loc="left", size=10, weight="bold", color=INK, pad=16)
    axes.text(0, 1.02, f"{row.figure.unit}, {row.figure.better} is better", transform=axes.transAxes, size=8.5)
