"""The cases of `run` and of `train` in one form that can be matched and compared."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from aggbench.analysis.compare.change import Times
from aggbench.analysis.conditions import PHRASES, grouped
from aggbench.analysis.rows import Row

#: With the strategy and its options, these identify an entry.
IDENTITY = tuple(PHRASES)

_SHORTEST_S = 1e-12


@dataclass(frozen=True)
class Entry:
    """A case of `run`, or the runs of `train` that differ only in their seed."""

    rows: list[Row]

    @property
    def row(self) -> Row:
        """The first that is not ok, if there is one."""
        return next((row for row in self.rows if not row.ok), self.rows[0])

    @property
    def ok(self) -> bool:
        return self.row.ok

    @property
    def is_timed(self) -> bool:
        """Whether it succeeded, with a time that covers its traffic."""
        return self.ok and not any(row.escaped_the_link for row in self.rows)

    def conditions(self, without: tuple[str, ...] = ()) -> tuple[Any, ...]:
        return tuple(self.row[key] for key in IDENTITY if key not in without)

    def key(self, without: tuple[str, ...] = ()) -> tuple[Any, ...]:
        strategy, options, *_ = self.row.method
        return strategy, options, self.conditions(without)

    @property
    def seeds(self) -> set[int]:
        """Of a training run."""
        return {row["seed"] for row in self.rows if row.is_training}

    @cached_property
    def times(self) -> Times:
        """Seconds per step. A training run counts as a launch, and its curve gives the samples."""
        row = self.row
        if not row.is_training:
            return _times_of_run(row)
        curves = [each["curve"] for each in self.rows]
        launches = [_per_step(curve[0], curve[-1]) for curve in curves]
        samples = [_per_step(*pair) for curve in curves for pair in pairwise(curve)]
        return Times(statistics.median(launches), launches, samples)

    def figure(self, name: str) -> float | None:
        """For training, the mean over the seeds of its final value."""
        if not self.ok:
            return None
        if name == "median_s":
            return self.times.median_s if self.is_timed else None
        if name == "sent_bytes":
            return self.figure("wire_bytes") if self.row.is_training else self.row.sent_bytes
        if name == "error":
            return self.figure("loss") if self.row.is_training else self.row.error
        values = [row["curve"][-1].get(name) if row.is_training else row[name] for row in self.rows]
        return statistics.fmean(values) if all(type(v) in (int, float) for v in values) else None


def _times_of_run(row: Row) -> Times:
    launches, samples = [] if row.is_recording else row["launches"] or [], row["samples_s"]
    ends = list(accumulate([int(launch["samples"]) for launch in launches], initial=0))
    if len(launches) < 2 or ends[-1] != len(samples):
        return Times(row["median_s"], [row["median_s"]], samples)
    medians = [statistics.median(samples[start:end]) for start, end in pairwise(ends)]
    on_one_cpu = (row["device"], row["hosts"]) == ("cpu", 1) and not row.is_emulated
    calibrations_s = [launch["yardstick_s"] for launch in launches] if on_one_cpu else None
    return Times(row["median_s"], medians, samples, calibrations_s)


def _per_step(start: dict[str, Any], end: dict[str, Any]) -> float:
    return max(
        _SHORTEST_S, (end["seconds"] - start["seconds"]) / max(1, end["step"] - start["step"])
    )


def entries_of(document: dict[str, Any]) -> list[Entry]:
    rows = [Row(case) for case in document["cases"]]
    if document["kind"] != "train":
        return [Entry([row]) for row in rows]
    return [*map(Entry, grouped(rows, lambda row: Entry([row]).key()))]


def _by(figure: str) -> Callable[[Entry], Any]:
    return lambda entry: (entry.figure(figure) is None, entry.figure(figure) or 0)


#: Orders of `--sort`, each with the unknown last.
ORDERS: dict[str, Callable[[Entry], Any]] = {
    "time": _by("median_s"),
    "bytes": _by("sent_bytes"),
    "error": _by("error"),
    "memory": _by("peak_memory_bytes"),
    "name": lambda entry: entry.row["spec"].casefold(),
}
