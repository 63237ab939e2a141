"""Progress on stderr: a bar on a terminal, and otherwise a line now and then."""

import sys
import time
from typing import Any, Self

import click

from aggbench.analysis.text import printable

_LINE_PERIOD_S = 5


class Progress:
    """Counts `total` cases, each with a name and perhaps notes on how it is going."""

    def __init__(self, total: int) -> None:
        self._total, self._begun, self._name, self._last_line = total, 0, "", 0.0
        self._bar: Any = None

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            from rich import progress as bars
            from rich.console import Console

            columns = (
                bars.SpinnerColumn(),
                bars.BarColumn(12),
                bars.MofNCompleteColumn(),
                bars.TimeElapsedColumn(),
                bars.TextColumn("{task.description}", markup=False),
            )
            # Few redraws, since each takes a core from a rank that is being timed.
            console = Console(stderr=True)
            self._bar = bars.Progress(
                *columns, console=console, transient=True, refresh_per_second=1
            )
            self._task = self._bar.add_task("", total=self._total)
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def begin(self, name: str, total: int) -> None:
        """The total may have grown."""
        self._begun, self._name, self._total = self._begun + 1, printable(name), total
        self._show(self._name)

    def note(self, text: str) -> None:
        if self._bar is not None or time.monotonic() - self._last_line > _LINE_PERIOD_S:
            self._show(f"{self._name}: {text}")

    def _show(self, text: str) -> None:
        if self._bar is None:
            click.echo(f"[{self._begun}/{self._total}] {text}", err=True)
            self._last_line = time.monotonic()
        else:
            self._bar.update(
                self._task, completed=self._begun - 1, total=self._total, description=text
            )
