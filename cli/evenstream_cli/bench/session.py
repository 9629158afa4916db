"""A whole benchmark as its user sees it: progress, saved results and reports."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import typer
import uvloop
from rich.console import Console

from evenstream_cli.bench.errors import BenchError
from evenstream_cli.bench.report import choose_baseline, format_number, markdown_table, terminal_table
from evenstream_cli.bench.results import Results, Run, Sample
from evenstream_cli.bench.runner import Plan, measure
from evenstream_cli.bench.target import Target

RESULTS_FILE = "results.json"


def say(line: str) -> None:
    """Progress goes to stderr, so that stdout holds the table alone."""
    Console(stderr=True).print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (BenchError, OSError) as error:
        say(f"error: {error}")
        raise typer.Exit(1) from None


def require_unused(out: Path) -> None:
    if (out / RESULTS_FILE).exists():
        raise BenchError(f"{out / RESULTS_FILE} holds an earlier run. Give another --out, or delete it.")
    out.mkdir(parents=True, exist_ok=True)


def run_and_report(targets: Sequence[Target], plan: Plan, out: Path, baseline: str | None) -> None:
    baseline = choose_baseline([target.name for target in targets], baseline)
    require_unused(out)
    skipped = [scenario.name for scenario, _ in plan.scenarios if scenario.needs_pid]
    for target in targets:
        if skipped and target.pid is None:
            say(f"{target.name} has no --pid, so it skips {' and '.join(skipped)}.")

    def on_sample(run: Run) -> None:
        Results(runs=[run]).save(out / RESULTS_FILE)
        say(_progress_line(run.samples[-1]))

    report(Results(runs=[uvloop.run(measure(targets, plan, on_sample))]), out, baseline)


def merge_and_report(paths: Sequence[Path], out: Path, baseline: str | None) -> None:
    results = Results.load(paths)
    if (out / RESULTS_FILE).resolve() not in [path.resolve() for path in paths]:
        require_unused(out)
    report(results, out, choose_baseline(results.servers, baseline))


def report(results: Results, out: Path, baseline: str) -> None:
    results.save(out / RESULTS_FILE)
    (out / "results.md").write_text(markdown_table(results, baseline), encoding="utf-8")
    Console().print(terminal_table(results, baseline))
    if find_spec("matplotlib"):
        from evenstream_cli.bench.charts import write_charts

        write_charts(results, baseline, out)
    else:
        say(f"For charts, install evenstream[bench] and run: evenstream bench --load {out / RESULTS_FILE} --out {out}")
    say(f"Results are in {out}")


def _progress_line(sample: Sample) -> str:
    figures = " ".join(f"{key}={format_number(value)}" for key, value in sample.figures.items())
    outcome = f"failed: {sample.failure}" if sample.failure else figures
    cost = f"{sample.took_s:.1f} s, steal {sample.steal_share:.0%}"
    return f"{sample.scenario} #{sample.round + 1} {sample.server}: {outcome} ({cost})"
