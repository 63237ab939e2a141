"""Progress on stderr: a bar on a terminal, and otherwise a line for each step."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from aggbench.analysis.text import printable


@contextmanager
def progress(total: int) -> Iterator[Callable[[int, str], None]]:
    """Gives a function to call with the number of steps done, and the name of the next."""
    if not sys.stderr.isatty():
        yield lambda done, name: click.echo(f"[{done + 1}/{total}] {printable(name)}", err=True)
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.SpinnerColumn(),
        bars.BarColumn(20),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", markup=False),
    )
    # Few redraws, since each takes a core from a rank that is being timed.
    with bars.Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=1
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, name: bar.update(
            task, completed=done, description=printable(name), refresh=True
        )
