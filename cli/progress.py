"""Progress on stderr: a bar on a terminal, and otherwise a line now and then."""

import sys
import time
from typing import Any, Self

import click

from aggbench.analysis.text import printable

_LINE_PERIOD_S = 5


class Progress:
    """Counts `total` cases, each with a name and perhaps notes on how it is going."""

    def __init__(self, total: int, unit: str = "") -> None:
        self._unit = unit
        self._total, self._begun, self._name, self._last_line = total, 0, "", 0.0
        self._bar: Any = None

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            from rich import progress as bars
            from rich.console import Console

            columns = (
                bars.SpinnerColumn(),
                bars.BarColumn(12),
                bars.TextColumn(f"{{task.completed}}/{{task.total}}{self._unit}"),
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

    def begin(self, name: str, total: int, done: int | None = None) -> None:
        """The total may have grown. `done` is for a count of something other than cases."""
        self._begun = self._begun + 1 if done is None else done
        self._name, self._total = printable(name), total
        self._show(self._name)

    def note(self, text: str, done: int | None = None) -> None:
        self._begun = self._begun if done is None else done
        if self._bar is not None or time.monotonic() - self._last_line > _LINE_PERIOD_S:
            self._show(f"{self._name}: {text}")

    def _show(self, text: str) -> None:
        if self._bar is None:
            click.echo(f"[{self._begun}/{self._total}{self._unit}] {text}", err=True)
            self._last_line = time.monotonic()
        else:
            self._bar.update(
                self._task,
                completed=self._begun - (not self._unit),
                total=self._total,
                description=text,
            )
