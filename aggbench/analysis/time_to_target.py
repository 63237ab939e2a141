"""When each strategy of a training run reached the target loss."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from aggbench.analysis.conditions import grouped
from aggbench.analysis.rows import Row

#: The loss to reach, for each seed that has one.
Target = dict[int, float]
Test = Callable[[dict[str, Any]], bool]

_MARGIN = 0.02
PLACE = ("world_size", "hosts", "device", "backend", "link", "cluster", "layout")


def _is_plain(case: dict[str, Any]) -> bool:
    return Row(case).is_baseline


@dataclass(frozen=True)
class Runs:
    """One strategy at one learning rate, with each of the seeds."""

    rows: list[Row]

    @property
    def ok(self) -> bool:
        return all(row.ok for row in self.rows)

    def finals(self, key: str) -> list[float]:
        return [row["curve"][-1][key] for row in self.rows if row.ok and key in row["curve"][-1]]

    @property
    def loss(self) -> float:
        return statistics.fmean(self.finals("loss")) if self.ok else math.inf

    def first_at_target(self, target: Target) -> list[dict[str, Any]]:
        """The first point at or below the target, for each seed that has one."""
        points = (
            [p for p in row["curve"] if p["loss"] <= target.get(row["seed"], -math.inf)]
            for row in self.rows
        )
        return [below[0] for below in points if below]

    def to_target(self, target: Target, key: str) -> float | None:
        """The mean over the seeds, if all of them got there."""
        if key == "seconds" and any(row.escaped_the_link for row in self.rows):
            return None
        values = [point[key] for point in self.first_at_target(target) if point[key] is not None]
        return statistics.fmean(values) if self.ok and len(values) == len(self.rows) else None

    @property
    def aggregating_share(self) -> float | None:
        parts, whole = [row["aggregating_s"] for row in self.rows], sum(self.finals("seconds"))
        return sum(parts) / whole if self.ok and whole and None not in parts else None


@dataclass(frozen=True)
class Comparison:
    """The strategies on one group of ranks, each at the rate with the lowest final loss."""

    best: list[Runs]
    given_target: float | None
    baseline: Runs | None

    @classmethod
    def all_in(cls, document: dict[str, Any], is_baseline: Test = _is_plain) -> list["Comparison"]:
        def best_of(rows: list[Row]) -> Runs:
            return min(map(Runs, grouped(rows, ["lr"])), key=lambda runs: runs.loss)

        found = []
        for rows in grouped(map(Row, document["cases"]), PLACE):
            best = [*map(best_of, grouped(rows, ["spec"]))]
            baselines = (runs for runs in best if runs.ok and is_baseline(runs.rows[0].case))
            found.append(cls(best, document.get("target_loss"), next(baselines, None)))
        return found

    @property
    def baseline_name(self) -> str:
        return str(self.baseline.rows[0]["spec"]) if self.baseline else "allreduce"

    def narrowed(self, keep: Test, sort: str) -> "Comparison":
        """`sort` is `time` or `bytes` to the target, `name`, or else the final loss."""
        key = {"time": "seconds", "change": "seconds", "bytes": "wire_bytes"}.get(sort)

        def order(runs: Runs) -> tuple[Any, ...]:
            needed = runs.to_target(self.target, key) if key else None
            return runs.rows[0]["spec"] * (sort == "name"), needed is None, needed or 0, runs.loss

        kept = [runs for runs in self.best if keep(runs.rows[0].case)]
        return replace(self, best=sorted(kept, key=order))

    @property
    def target(self) -> Target:
        """By default each seed has its own, since a seed shifts all strategies' losses alike."""
        if self.given_target is not None:
            return {row["seed"]: self.given_target for runs in self.best for row in runs.rows}
        rows = self.baseline.rows if self.baseline else []
        losses = {row["seed"]: row["curve"][-1]["loss"] for row in rows}
        return {seed: loss + _MARGIN * abs(loss) for seed, loss in losses.items()}

    def speedup(self, runs: Runs) -> float | None:
        ours = runs.to_target(self.target, "seconds")
        theirs = self.baseline and self.baseline.to_target(self.target, "seconds")
        return theirs / ours if ours and theirs else None
