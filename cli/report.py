"""`aggbench report`."""

from pathlib import Path

import click

from aggbench.analysis import sources
from aggbench.analysis.report import export, makers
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
@click.option("--chart", type=Name(makers.MAKERS), help="Save this chart alone.")
@click.option(
    "--label",
    "labels",
    metavar="LABEL=SPEC",
    multiple=True,
    help="* Show a strategy under another name: 'Ours=my.py:Mean'.",
)
def report(
    files: tuple[Path, ...],
    strategies: tuple[str, ...],
    models: tuple[str, ...],
    output: Path,
    chart: str | None,
    labels: tuple[str, ...],
) -> None:
    """Draw result files as one page that opens offline, or save one of its charts.

    A folder stands for its files, and allreduce is always kept. Options marked * can be repeated.
    The page has the advice or the finding, the summary that train printed, the charts that the
    files support (for at most 12 workloads each), a sortable table, and each file's machine and
    command. A file of advise is never narrowed. An existing output is replaced.

    \b
    --chart        shows                                            needs
    winner         the predicted winner over bandwidth and hosts    advise, or train
    loss-steps     validation loss against steps, with the target   advise, or train
    loss-time      the same against time                            train
    loss-bytes     the same against bytes                           train
    sweep          final loss against an option, and against --lr   train with a sweep
    time           time to aggregate: compute and communication     run
    error          error against bytes, with the Pareto front       two strategies
    bandwidth      predicted time against bandwidth, break-even     two ranks
    size, ranks    throughput against message size, or ranks        several of those
    consensus      disagreement against rounds                      a gossip strategy
    recorded-time  a whole training step, with its waiting          training.record
    recorded-loss  training loss against time                       training.record
    """
    found = sources.load(files)
    keep = sources.selection(found, strategies, models)
    with_baseline = sources.selection(found, [], models)
    found = sources.narrowed(found, lambda c: keep(c) or (Row(c).is_baseline and with_baseline(c)))
    export.save(sources.labelled(found, labels), chart, output)
    click.echo(printable(f"Saved {output}"), err=True)
