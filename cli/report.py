"""`aggbench report`."""

from pathlib import Path

import click

from aggbench.analysis import sources
from aggbench.analysis.report import charts, export
from aggbench.analysis.rows import Row
from aggbench.analysis.text import printable
from aggbench_cli.options import FILE, Name, reading_results


@click.command(context_settings={"show_default": True})
@reading_results
@click.option(
    "--output",
    type=FILE,
    metavar="FILE",
    default="report.html",
    help="A .html page; or with --chart a .pdf, .svg or .png, or a .csv of its points.",
)
@click.option("--chart", type=Name(charts.MAKERS), help="Save this chart alone.")
def report(
    files: tuple[Path, ...],
    strategies: tuple[str, ...],
    models: tuple[str, ...],
    output: Path,
    chart: str | None,
) -> None:
    """Draw result files as one page that opens offline, or save one of its charts.

    A folder stands for its files, and allreduce is always kept. Options marked * can be repeated.
    """
    found = sources.load(files)
    keep = sources.selection(found, strategies, models)
    with_baseline = sources.selection(found, [], models)
    found = sources.narrowed(found, lambda c: keep(c) or (Row(c).is_baseline and with_baseline(c)))
    export.save(found, chart, output)
    click.echo(printable(f"Saved {output}"), err=True)
