"""`aggbench compare`."""

import sys
from typing import Any

import click

from aggbench.analysis.compare import command
from aggbench.analysis.compare.gate import Limit
from aggbench.analysis.compare.matching import ACROSS
from aggbench.analysis.text import printable
from aggbench_cli.options import Name, Parsed, format_option, reading_results


@click.command()
@reading_results
@click.option(
    "--baseline",
    metavar="SPEC",
    help="The strategy that one file is ranked against. By default, allreduce.",
)
@click.option(
    "--across",
    type=Name(ACROSS),
    help="Pair the cases that differ only in this. link stands for the whole emulated cluster.",
)
@click.option(
    "--fail-if",
    "limits",
    type=Parsed("figure:n%", Limit.parse),
    multiple=True,
    help="* A limit on a figure's rise, such as median:10%. The figures are median (or time), "
    "wire_bytes (or bytes), relative_error, accumulated_error, peak_memory_bytes (or memory) and "
    "loss. A case that passed before and now fails or is missing also trips the gate.",
)
@click.option("--sort", type=Name(command.SORTS), help="The order of each table's rows.")
@format_option
def compare(**options: Any) -> None:
    """Rank the strategies of one result file, or show the change from the first file to others.

    For example: aggbench compare main.json branch.json --fail-if median:10%

    A folder stands for its files, oldest first. A change in time is called faster or slower only if
    it is over 5% and its 95% confidence interval leaves out zero. Cases that failed, or that only
    one side has, are listed. Cases on different emulated clusters are never ranked together.

    A case is not ranked if its traffic bypassed the backend, if its ranks exchange nothing and
    disagree, or if its error is 0.99 or more (0.9999 on synthetic values). Zeros have an error of
    1.

    One file from train is shown as train shows it, and judged by its loss. Between such files, the
    time is that of a mean step, and each seed counts as a launch. Recordings of different
    strategies are ranked, and those of one strategy are compared as before and after.

    With --fail-if, a time counts as risen only if its confidence interval lies above zero, or above
    half the limit where the machine's drift was corrected. A slowdown that another emulated
    transport explains does not count. An error must rise by more than 1e-6, and memory by more than
    64 KiB. A figure that is no longer known trips the gate.

    The exit status is 1 if the gate trips. It is 2 if the files have no case in common, or if no
    case has the figure that a limit names. Options marked * can be repeated.
    """
    answer = command.compare(command.Request(**options))
    click.echo(answer.output, nl=False)
    for warning in answer.warnings if options["style"] == "csv" else ():
        click.echo(printable(f"Warning: {warning}"), err=True)
    if regressions := answer.regressions:
        more = f", and {len(regressions) - 1:,} more" * (len(regressions) > 1)
        click.echo(printable(f"The gate tripped: {regressions[0]}{more}."), err=True)
        sys.exit(1)
