"""Throughput against the number of callers: a line for each server."""

from matplotlib.figure import Figure

from evenstream_cli.bench.charts.style import INK, WIDTH_IN, colour_of
from evenstream_cli.bench.report import Row, format_number
from evenstream_cli.bench.scenarios.speed import CALLER_COUNTS, CALLERS

DASHES = ("-", "-", "--", ":", "-.")


def draw_callers(rows: list[Row], servers: list[str], model: str) -> Figure | None:
    """Lines join the medians, and bands span the least and the greatest round."""
    by_figure = {row.figure: row for row in rows}
    if not by_figure.keys() >= set(CALLERS.figures.values()):
        return None
    chart = Figure(figsize=(WIDTH_IN, 3.8), layout="constrained")
    axes = chart.add_subplot()
    for place, server in enumerate(servers):
        cells = [by_figure[figure].cells.get(server) for figure in CALLERS.figures.values()]
        points = {count: cell for count, cell in zip(CALLER_COUNTS, cells, strict=True) if cell and cell.values}
        colour, dashes = colour_of(server, servers), DASHES[place % len(DASHES)]
        medians = [cell.median for cell in points.values()]
        axes.plot(list(points), medians, dashes, marker="o", markersize=4, color=colour, label=server)
        lows, highs = ([pick(cell.values) for cell in points.values()] for pick in (min, max))
        axes.fill_between(list(points), lows, highs, color=colour, alpha=0.15, linewidth=0)
        for count, cell in points.items() if place == 0 else ():
            label = format_number(cell.median)
            axes.annotate(label, (count, cell.median), (0, 7), textcoords="offset points", ha="center", weight="bold")
    axes.set(xscale="log", xlabel="Callers at once", ylim=(0, 1.1 * axes.get_ylim()[1]))
    axes.set_xticks(CALLER_COUNTS, [str(count) for count in CALLER_COUNTS])
    axes.minorticks_off()
    axes.grid(axis="y", color=INK, alpha=0.2)
    axes.legend(frameon=False, loc="upper left")
    axes.set_title(f"Tokens a second for all callers together: {model}", loc="left", weight="bold", color=INK)
    return chart
