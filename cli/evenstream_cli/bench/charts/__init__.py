"""SVG charts. They need matplotlib, from the `bench` extra."""

from pathlib import Path

import matplotlib

from evenstream_cli.bench.charts.bars import draw_bars
from evenstream_cli.bench.charts.callers import draw_callers
from evenstream_cli.bench.charts.style import STYLE
from evenstream_cli.bench.charts.timeline import draw_timeline
from evenstream_cli.bench.report import summarise
from evenstream_cli.bench.results import Results


def write_charts(results: Results, baseline: str, out: Path) -> None:
    """Write each chart for which there are samples."""
    with matplotlib.rc_context():
        matplotlib.rcParams.update(STYLE)
        rows = summarise(results, baseline)
        charts = {
            "timeline": draw_timeline(results),
            "summary": draw_bars(rows, results.servers),
            "callers": draw_callers(rows, results.servers, results.runs[0].model),
        }
        for name, chart in charts.items():
            if chart is not None:
                chart.savefig(out / f"{name}.svg", transparent=True, metadata={"Date": None, "Creator": None})
