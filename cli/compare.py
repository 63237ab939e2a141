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
    "--baseline", metavar="SPEC", help="What one file is ranked against; by default allreduce."
)
@click.option(
    "--across", type=Name(ACROSS), help="Set cases that differ only in this side by side."
)
@click.option(
    "--fail-if",
    "limits",
    type=Parsed("figure:n%", Limit.parse),
    multiple=True,
    help="* Exit with 1 if a figure really rose by more, or a case that passed no longer does: "
    "median:10%, or wire_bytes, relative_error, accumulated_error, peak_memory_bytes or loss.",
)
@click.option("--sort", type=Name(command.SORTS), help="The order of each table's rows.")
@format_option
def compare(**options: Any) -> None:
    """Rank the strategies of one result file, or show the change from the first file to others.

    A folder stands for its files, oldest first. Options marked * can be repeated.
    """
    answer = command.compare(command.Request(**options))
    click.echo(answer.output, nl=False)
    for warning in answer.warnings if options["style"] == "csv" else ():
        click.echo(printable(f"Warning: {warning}"), err=True)
    if regressions := answer.regressions:
        more = f", and {len(regressions) - 1:,} more" * (len(regressions) > 1)
        click.echo(printable(f"The gate tripped: {regressions[0]}{more}."), err=True)
        sys.exit(1)
