"""Ranking the files of `training.record` against a baseline among them."""

from collections.abc import Callable
from typing import Any

from aggbench.analysis import conditions, findings
from aggbench.analysis.compare import change
from aggbench.analysis.compare.entries import Entry
from aggbench.analysis.conditions import describe, grouped
from aggbench.analysis.recordings import cells, final_loss, in_words, passes_s, warnings_about
from aggbench.analysis.rows import Row
from aggbench.analysis.sources import Source
from aggbench.analysis.text import Table

#: What recordings must share to be ranked together.
SETTING = ("model", "world_size", "hosts", "device", "dtype", "shards", "link", "cluster")

LEGEND = (
    "step: the median, on rank 0. waiting: the part of it in which training stood still for the "
    "aggregation. sent: all that rank 0 sent in a mean step. error: relative, of one exchange, "
    "estimated from samples; for weights it is relative to the weights, so far smaller. loss: as "
    "it was given, in the last tenth of the steps. ?: unknown."
)


class RecordedRanking:
    """The recordings of one setting, each against the baseline among them."""

    def __init__(self, rows: list[Row], is_baseline: Callable[[Row], bool]) -> None:
        self.rows = rows
        candidates = sorted(rows, key=lambda row: not row["stock"])
        self.baseline = next((row for row in candidates if row.ok and is_baseline(row)), None)
        self._repeated = {each[0]["spec"] for each in grouped(rows, ["spec"]) if each[1:]}

    @classmethod
    def all_in(
        cls, rows: list[Row], is_baseline: Callable[[Row], bool] = lambda row: row.is_baseline
    ) -> list["RecordedRanking"]:
        return [cls(group, is_baseline) for group in grouped(rows, [*SETTING, "elements"])]

    def label(self, row: Row) -> str:
        return f"{row['spec']} ({row['file']})" if row["spec"] in self._repeated else row["spec"]

    def change(self, row: Row) -> change.Change | None:
        if self.baseline is None or row is self.baseline or not row.ok:
            return None
        return change.between(Entry([self.baseline]).times, Entry([row]).times)

    def speed(self, row: Row) -> float | None:
        return self.baseline["median_s"] / row["median_s"] if self.baseline and row.ok else None

    def table(self, title: str) -> Table:
        body = [
            [self.label(row), *cells(row).values(), findings.format_speed(self.speed(row))]
            for row in self.rows
        ]
        return Table(title, ["strategy", *cells(self.rows[0]), "speed"], body)

    def verdicts(self) -> list[str]:
        found = []
        for row in self.rows:
            if self.baseline is not None and (moved := self.change(row)):
                name, other = self.label(row), self.label(self.baseline)
                times = " against ".join(cells(each)["step"] for each in (row, self.baseline))
                if moved.verdict == "faster":
                    lead = f"is {findings.times(1 / moved.ratio)} faster than"
                else:
                    lead = "saves no time over" if moved.ratio >= 1 else "is about as fast as"
                found.append(f"{name} {lead} {other}: a step takes {times}.")
        return found or [in_words(row) for row in self.rows if row.ok]

    def notes(self) -> list[str]:
        """A measured baseline speaks in place of the estimate for all-reduce."""
        found = [in_words(row) for row in self.rows if not row.ok]
        for row in self.rows:
            said = warnings_about(row).items()
            found += [text for topic, text in said if topic != "time" or self.baseline is None]
            if row["closed"] is False:
                found.append(f"{row['file']} is of a job that was killed, or is still running.")
        return found


def rows_in(sources: list[Source]) -> list[Row]:
    """The cases of those that are recordings, each with the name of its `file`."""
    recorded = [each for each in sources if each.document["kind"] == "record"]
    return [Row(case | {"file": s.name}) for s in recorded for case in s.document["cases"]]


def blocks(rankings: list[RecordedRanking]) -> list[Table | str]:
    rows = [row for ranking in rankings for row in ranking.rows]
    found: list[Table | str] = []
    for ranking in rankings:
        keys = conditions.shared(ranking.rows, [*SETTING, "backend"])
        found.append(ranking.table(f"Recorded: {describe(ranking.rows[0], keys)}"))
    found += [LEGEND, *(note for ranking in rankings for note in ranking.notes())]
    if len(rankings) > 1:
        apart = ", ".join(conditions.varying(rows, [*SETTING, "elements"]))
        found.append(f"Recordings that differ in {apart} are not ranked against each other.")
    return found + [each for r in rankings if r.rows[1:] for each in r.verdicts()]


def records(rankings: list[RecordedRanking]) -> list[dict[str, Any]]:
    keys = (
        *("file", "strategy", "options", "spec", "target", *SETTING, "backend", "status", "error"),
        *("recorded_steps", "median_s", "waiting_s", "wire_bytes", "relative_error"),
    )
    return [
        row.pick(keys)
        | {"passes_s": passes_s(row) if row.ok else None, "loss": final_loss(row)}
        | {"speedup": ranking.speed(row), "verdict": getattr(ranking.change(row), "verdict", None)}
        for ranking in rankings
        for row in ranking.rows
    ]
