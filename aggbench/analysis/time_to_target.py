"""When each strategy of a training run reached the target loss."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from aggbench.analysis.conditions import grouped
from aggbench.analysis.rows import Row

#: The loss to reach, for each seed that has one.
Target = dict[int, float]
Point = dict[str, Any]
Test = Callable[[dict[str, Any]], bool]

MARGIN, _SHARE_OF_THE_WAY = 0.02, 0.05
#: The factor by which the steps of a single seed are taken to be off.
ONE_SEED_ERROR = 1.1
_TOTALS = ("step", "seconds", "wire_bytes")
PLACE = ("world_size", "hosts", "device", "backend", "link", "cluster", "layout")


def _is_plain(case: dict[str, Any]) -> bool:
    return Row(case).is_baseline


def search_margin(first: float, last: float) -> float:
    """How far the target of `advise` is above all-reduce's last loss.

    In fine-tuning, 2% of the loss can be most of the way back to the first.
    """
    return min(MARGIN * abs(last), _SHARE_OF_THE_WAY * abs(first - last))


def crossing(curve: list[Point], loss: float) -> Point | None:
    """Where a curve first falls to a loss, on the line between two evaluations."""
    if curve and curve[0]["loss"] <= loss:
        return curve[0]
    for old, new in pairwise(curve):
        if new["loss"] <= loss:
            share = (old["loss"] - loss) / (old["loss"] - new["loss"])
            known = [key for key in _TOTALS if None not in (old[key], new[key])]
            return new | {key: old[key] + share * (new[key] - old[key]) for key in known}
    return None


def _at_target(row: Row, target: Target) -> Point | None:
    return crossing(row["curve"], target.get(row["seed"], -math.inf))


@dataclass(frozen=True)
class Runs:
    """One strategy at one learning rate and length, with each of the seeds.

    Attributes:
        rates: all that the strategy was tried at.
    """

    rows: list[Row]
    rates: tuple[float, ...] = ()

    @property
    def edge(self) -> str | None:
        """`lowest` or `highest`, if its rate is at that end of several."""
        ends = {min(self.rates): "lowest", max(self.rates): "highest"} if self.rates[1:] else {}
        return ends.get(self.rows[0]["lr"]) if self.ok else None

    @property
    def seeds(self) -> set[int]:
        return {row["seed"] for row in self.rows}

    @property
    def ok(self) -> bool:
        return all(row.ok for row in self.rows)

    def finals(self, key: str) -> list[float]:
        return [row["curve"][-1][key] for row in self.rows if row.ok and key in row["curve"][-1]]

    @property
    def loss(self) -> float:
        return statistics.fmean(self.finals("loss")) if self.ok else math.inf

    def first_at_target(self, target: Target) -> list[Point]:
        """The point at which it reached the target, for each seed that did."""
        return [point for row in self.rows if (point := _at_target(row, target))]

    def least_steps(self, target: Target) -> float:
        """The mean steps to the target, in which a seed that fell short counts for all its run."""
        ends = (_at_target(row, target) or row["curve"][-1] for row in self.rows)
        return statistics.fmean(point["step"] for point in ends)

    def ties_with(self, other: "Runs", target: Target) -> bool:
        """Whether their times to the target differ by less than their spreads over the seeds.

        These are measured times, whose noise two runs with the same seed do not share.
        """
        both = [[p["seconds"] for p in runs.first_at_target(target)] for runs in (self, other)]
        if min(map(len, both)) < 2:
            return False
        ours, theirs = map(statistics.fmean, both)
        return bool(abs(ours - theirs) <= sum(map(statistics.stdev, both)))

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


def _soonest(rows: list[Row], target: Target) -> Runs:
    """Of one strategy's runs in a search, those at the rate that needed the fewest steps.

    Each seed has the length of run that got it there soonest. A rate with fewer seeds than another
    must be clearly sooner with those that it has.
    """

    def merit(runs: Runs) -> tuple[Any, ...]:
        steps = runs.to_target(target, "step")
        return not runs.ok, steps is None, -len(runs.rows), steps or 0, runs.loss

    def is_clearly_sooner(runs: Runs, than: Runs) -> bool:
        same_seeds = Runs([row for row in than.rows if row["seed"] in runs.seeds] or than.rows)
        ours, theirs = (each.to_target(target, "step") for each in (runs, same_seeds))
        return bool(ours and theirs and ONE_SEED_ERROR * ours < theirs)

    rates = tuple({row["lr"] for row in rows})
    tried = [
        Runs(
            [min(same, key=lambda row: merit(Runs([row]))) for same in grouped(alike, ["seed"])],
            rates,
        )
        for alike in grouped(rows, ["lr"])
    ]
    best = min(tried, key=merit)
    # The baseline keeps its rate, since its seeds are the ones that all are compared on.
    sooner = [r for r in tried if is_clearly_sooner(r, best) and not rows[0].is_baseline]
    return min(sooner, key=merit, default=best)


def _with_comparable_seeds(rows: list[Row], target: Target) -> list[Row]:
    """A search's runs, without those of a later seed with which the baseline did not arrive."""
    arrived = [row for row in rows if row.is_baseline and Runs([row]).to_target(target, "step")]
    seeds = {row["seed"] for row in [rows[0], *arrived]}
    return [row for row in rows if row["seed"] in seeds]


@dataclass(frozen=True)
class Comparison:
    """The strategies on one group of ranks, each at the rate with the lowest final loss.

    One that was given more steps has its longest runs, unless those failed. In a file of `advise`,
    each has the runs that reached the target soonest, and the seeds' targets are stored.
    """

    best: list[Runs]
    given_target: float | None
    baseline: Runs | None
    stored_target: Target
    is_search: bool

    @classmethod
    def all_in(cls, document: dict[str, Any], is_baseline: Test = _is_plain) -> list["Comparison"]:
        def best_of(rows: list[Row]) -> Runs:
            rates = tuple({row["lr"] for row in rows})
            tried = [Runs(alike, rates) for alike in grouped(rows, ["lr", "steps"])]
            # A longer run counts once all its seeds have finished.
            seeds = max(len(runs.rows) for runs in tried)
            first = [runs for runs in tried if not runs.rows[0]["base_steps"]] or tried
            best = min(first, key=lambda runs: runs.loss)
            longer = [r for r in tried if r.rows[0]["base_steps"] and r.ok and len(r.rows) == seeds]
            return [best, *(runs for runs in longer if runs.rows[0]["lr"] == best.rows[0]["lr"])][
                -1
            ]

        given, found = document.get("target_loss"), []
        stored = {int(seed): loss for seed, loss in document.get("advice", {}).get("targets", ())}
        for rows in grouped(map(Row, document["cases"]), PLACE):
            target = stored if given is None else {row["seed"]: given for row in rows}
            if "advice" in document:
                by_spec = grouped(_with_comparable_seeds(rows, target), ["spec"])
                best = [_soonest(alike, target) for alike in by_spec]
            else:
                best = [best_of(alike) for alike in grouped(rows, ["spec"])]
            baselines = (runs for runs in best if runs.ok and is_baseline(runs.rows[0].case))
            found.append(cls(best, given, next(baselines, None), stored, "advice" in document))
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
        if self.stored_target:
            return self.stored_target
        rows = self.baseline.rows if self.baseline else []
        losses = {row["seed"]: row["curve"][-1]["loss"] for row in rows}
        return {seed: loss + MARGIN * abs(loss) for seed, loss in losses.items()}

    def scale_to_all_seeds(self, seeds: set[int]) -> float:
        """The baseline's mean steps with all its seeds, over those with only these.

        Without it, a strategy that was spared a hard seed would overtake one that was not.
        """
        rows, target = self.baseline.rows if self.baseline else [], self.target
        steps = {r["seed"]: p["step"] for r in rows if (p := _at_target(r, target))}
        if not (self.is_search and seeds < steps.keys()):
            return 1
        if not (some := statistics.fmean(steps[seed] for seed in seeds)):
            return 1
        return float(statistics.fmean(steps.values()) / some)

    @property
    def progress(self) -> float | None:
        """How far the default target lies on the way from the baseline's first loss to its last."""
        if self.given_target is not None or self.stored_target or self.baseline is None:
            return None
        first = statistics.fmean(row["curve"][0]["loss"] for row in self.baseline.rows)
        way = first - self.baseline.loss
        return max(0, first - statistics.fmean(self.target.values())) / way if way > 0 else None

    @property
    def short_of_target(self) -> list[Runs]:
        """Those that finished without reaching it with every seed."""
        finished = [runs for runs in self.best if runs.ok and self.target]
        return [runs for runs in finished if runs.to_target(self.target, "step") is None]

    @property
    def helped_by_schedule(self) -> list[Runs]:
        """Those that were given a longer run than the baseline, and arrived before it."""
        if self.baseline is None or not (theirs := self.baseline.to_target(self.target, "step")):
            return []
        longer = [
            r
            for r in self.best
            if (r.rows[0]["steps"] or 0) > (self.baseline.rows[0]["steps"] or 0)
        ]
        return [r for r in longer if (r.to_target(self.target, "step") or math.inf) < theirs]

    def speedup(self, runs: Runs) -> float | None:
        ours = runs.to_target(self.target, "seconds")
        theirs = self.baseline and self.baseline.to_target(self.target, "seconds")
        return theirs / ours if ours and theirs else None
