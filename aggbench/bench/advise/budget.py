"""The time that a search may take, and the progress that it shows."""

import math
import time
from typing import Protocol

from aggbench.launcher.pool import RankError
from aggbench.units import format_seconds


class Progress(Protocol):
    def begin(self, name: str, total: int, done: int | None = None) -> None: ...

    def note(self, text: str, done: int | None = None) -> None: ...


class OutOfTimeError(Exception):
    """The budget has ended, or is too small for what must come next."""


class Budget:
    """`seconds` from `began`, which is a reading of `time.monotonic`."""

    def __init__(self, seconds: float, began: float, progress: Progress) -> None:
        self._seconds, self._began, self._progress = seconds, began, progress
        self._limit_s, self._working_since = math.inf, math.inf

    @property
    def spent_s(self) -> float:
        return time.monotonic() - self._began

    @property
    def left_s(self) -> float:
        return self._seconds - self.spent_s

    @property
    def worked_s(self) -> float:
        """On the latest piece of work, since its first report. Starting the ranks is left out."""
        return max(0, self.spent_s - self._working_since)

    def begin(self, name: str, limit_s: float) -> None:
        """Show a new piece of work, which fails if it takes longer than the limit."""
        self._limit_s, self._working_since = limit_s, math.inf
        self.check()
        self._progress.begin(name, round(self._seconds), round(self.spent_s))

    def note(self, text: str) -> None:
        self._working_since = min(self._working_since, self.spent_s)
        self._progress.note(text, round(self.spent_s))

    def check(self) -> None:
        """Raise if the work must end."""
        if self.left_s < 0:
            raise OutOfTimeError
        if self.worked_s > self._limit_s:
            self._working_since = math.inf
            raise RankError(f"it was stopped after {format_seconds(self._limit_s)}, as too slow")
