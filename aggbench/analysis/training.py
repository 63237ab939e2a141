"""Showing the result of `aggbench train`."""

import json
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from aggbench.analysis import conditions, findings, text
from aggbench.analysis.conditions import describe, grouped, varying
from aggbench.analysis.rows import Row
from aggbench.analysis.text import Table
from aggbench.units import format_bytes, format_seconds

#: The loss to reach, for each seed that has one.
Target = dict[int, float]
Test = Callable[[dict[str, Any]], bool]

_MARGIN = 0.02
_PLACE = ("world_size", "hosts", "device", "backend", "link", "layout")
_LEGEND = (
    "loss and acc.: final, on held-out data, of the ranks' averaged model; ± is the standard "
    "deviation over seeds. steps, time and sent: up to the first evaluation at or below the "
    "target. "
    "speed: that time against the baseline's. agg.: the share of all time spent aggregating."
)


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

    def arrivals(self, target: Target) -> list[dict[str, Any]]:
        """The first point at or below the target, for each seed that has one."""
        points = (
            [p for p in row["curve"] if p["loss"] <= target.get(row["seed"], -math.inf)]
            for row in self.rows
        )
        return [below[0] for below in points if below]

    def to_target(self, target: Target, key: str) -> float | None:
        """The mean over the seeds, if all of them got there."""
        values = [point[key] for point in self.arrivals(target) if point[key] is not None]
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
        for rows in grouped(map(Row, document["cases"]), _PLACE):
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
        """By default each seed has its own, since the strategies share that seed's luck."""
        if self.given_target is not None:
            return {row["seed"]: self.given_target for runs in self.best for row in runs.rows}
        rows = self.baseline.rows if self.baseline else []
        losses = {row["seed"]: row["curve"][-1]["loss"] for row in rows}
        return {seed: loss + _MARGIN * abs(loss) for seed, loss in losses.items()}

    def speedup(self, runs: Runs) -> float | None:
        ours = runs.to_target(self.target, "seconds")
        theirs = self.baseline and self.baseline.to_target(self.target, "seconds")
        return theirs / ours if ours and theirs else None


def _spread(
    values: list[float], show: Callable[[float], str], show_spread: Callable[[float], str]
) -> str:
    spread = f" ±{show_spread(statistics.stdev(values))}" if len(values) > 1 else ""
    return show(statistics.fmean(values)) + spread if values else "?"


def _cells(comparison: Comparison, runs: Runs, accuracy: bool) -> list[str]:
    start = [runs.rows[0]["spec"], f"{runs.rows[0]['lr']:g}"]
    if not runs.ok:
        return [*start, next(row["status"] for row in runs.rows if not row.ok)]
    cells = [*start, _spread(runs.finals("loss"), "{:#.4g}".format, lambda s: f"{s:.3f}")]
    if accuracy:
        cells.append(_spread(runs.finals("accuracy"), "{:.1%}".format, lambda s: f"{100 * s:.1f}"))
    target = comparison.target
    share = "?" if runs.aggregating_share is None else f"{runs.aggregating_share:.0%}"
    if (steps := runs.to_target(target, "step")) is None:
        reached = len(runs.arrivals(target))
        partly = f"{reached} of {len(runs.rows)} seeds" if reached else "not reached"
        outcome = partly if target else "?"
        return [*cells, outcome, "", "", "", share]
    sent, speedup = runs.to_target(target, "wire_bytes"), comparison.speedup(runs)
    seconds = [point["seconds"] for point in runs.arrivals(target)]
    return [
        *cells,
        f"{steps:,.0f}",
        _spread(seconds, format_seconds, lambda s: f"{s / (statistics.fmean(seconds) or 1):.0%}"),
        "?" if sent is None else format_bytes(sent),
        "?" if speedup is None else findings.times(speedup),
        share,
    ]


def _verdict(comparison: Comparison) -> str:
    target, baseline = comparison.target, comparison.baseline
    if not target:
        return (
            "There is no target without a finished run of the baseline: give train a --target-loss."
        )
    seconds = {
        i: s
        for i, runs in enumerate(comparison.best)
        if (s := runs.to_target(target, "seconds")) is not None
    }
    if not seconds:
        return "None of these reached the target: raise the --steps or --target-loss of train."
    if min(seconds.values()) == 0:
        return (
            "The untrained model is at the target already: lower --target-loss, or raise --steps."
        )
    first, *others = (comparison.best[index] for index in sorted(seconds, key=seconds.__getitem__))
    sentence = f"{first.rows[0]['spec']} reached the target first"
    if (speedup := comparison.speedup(first)) and first is not baseline:
        sentence += f", {findings.times(speedup)} as fast as {comparison.baseline_name}"
    if others and sorted(seconds.values())[1] < 1.1 * min(seconds.values()):
        sentence += f", though {others[0].rows[0]['spec']} is within 10% of it"
    sent = {
        runs.rows[0]["spec"]: runs.to_target(target, "wire_bytes") or math.inf
        for runs in (first, *others)
    }
    full, lightest = (
        baseline and baseline.to_target(target, "wire_bytes"),
        min(sent, key=sent.__getitem__),
    )
    if full and full > 1.15 * sent[lightest]:
        saving = findings.times(full / sent[lightest])
        sentence += (
            f". {lightest} needed the fewest bytes, {saving} fewer than {comparison.baseline_name}"
        )
    return f"{sentence}."


def verdicts(document: dict[str, Any]) -> list[str]:
    keys = ["model", "world_size", "hosts", "link"]
    return [
        conditions.prefixed(describe(each.best[0].rows[0], keys), _verdict(each))
        for each in Comparison.all_in(document)
    ]


def ranked(
    document: dict[str, Any], style: str, is_baseline: Test, keep: Test, sort: str | None
) -> str:
    """As `train` shows it, but sorted, narrowed, and against any baseline."""
    everything = Comparison.all_in(document, is_baseline)
    shown = [c for each in everything if (c := each.narrowed(keep, sort or "time")).best]
    specs = dict.fromkeys(runs.rows[0]["spec"] for each in shown for runs in each.best)
    cases = sorted(filter(keep, document["cases"]), key=lambda case: [*specs].index(case["spec"]))
    document = document | {"cases": cases}
    if style == "json":
        return (
            json.dumps({"comparisons": records(document, shown), "warnings": []}, indent=2) + "\n"
        )
    if style == "csv":
        return text.comma_separated(records(document, shown))
    return text.lay_out(blocks(document, shown), style)


def blocks(
    document: dict[str, Any], comparisons: list[Comparison] | None = None
) -> list[Table | str]:
    rows = [Row(case) for case in document["cases"]]
    first, around = rows[0], varying(rows, _PLACE)
    shared = describe(first, ["model", *conditions.shared(rows, _PLACE)])
    size = f"{first['elements']:,} parameters, " if first["elements"] else ""
    found: list[Table | str] = [
        f"{shared}; {size}{describe(first, ['steps', 'batch_size', 'skew'])}"
    ]
    comparisons = comparisons or Comparison.all_in(document)
    for comparison in comparisons:
        accuracy = any(runs.finals("accuracy") for runs in comparison.best)
        header = [
            "strategy",
            "lr",
            "loss",
            *["acc."] * accuracy,
            "steps",
            "time",
            "sent",
            "speed",
            "agg.",
        ]
        origin = (
            ""
            if comparison.given_target is not None
            else f", within 2% of {comparison.baseline_name}'s final loss"
        )
        targets = comparison.target.values()
        aim = f"target loss {statistics.fmean(targets):.4g}{origin}" if targets else ""
        title = "; ".join(filter(None, [describe(comparison.best[0].rows[0], around), aim]))
        found.append(
            Table(title, header, [_cells(comparison, runs, accuracy) for runs in comparison.best])
        )
    found.append(_LEGEND)
    if varying(rows, ["lr"]):
        found.append(
            "Each strategy is shown at the learning rate that gave it the lowest final loss."
        )
    for row in rows:
        if not row.ok:
            where = ", ".join(
                filter(None, [f"lr {row['lr']:g}", f"seed {row['seed']}", describe(row, around)])
            )
            found.append(f"{row['status'].capitalize()}: {row['spec']} ({where}): {row.reason}")
    found += findings.about_ranks(rows)
    for comparison in comparisons:
        where = describe(comparison.best[0].rows[0], around)
        found.append(conditions.prefixed(where, _verdict(comparison)))
    return found


def records(
    document: dict[str, Any], comparisons: list[Comparison] | None = None
) -> list[dict[str, Any]]:
    """One for each run, at every rate and seed."""
    targets = {
        tuple(c.best[0].rows[0][key] for key in _PLACE): c.target
        for c in comparisons or Comparison.all_in(document)
    }
    found = []
    for row in map(Row, document["cases"]):
        runs, target = Runs([row]), targets[tuple(row[key] for key in _PLACE)]
        final = row["curve"][-1] if row.ok else {}
        found.append(
            {
                "strategy": row["strategy"],
                "options": row["options"],
                **{
                    key: row[key]
                    for key in (
                        "model",
                        *_PLACE,
                        "emulated",
                        "skew",
                        "lr",
                        "seed",
                        "status",
                        "error",
                    )
                },
                **{key: final.get(key) for key in ("loss", "accuracy", "seconds", "wire_bytes")},
                "aggregating_s": row["aggregating_s"],
                "target_loss": target.get(row["seed"]),
                **{
                    f"{key}_to_target": runs.to_target(target, key)
                    for key in ("step", "seconds", "wire_bytes")
                },
            }
        )
    return found
