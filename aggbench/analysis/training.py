"""The tables and sentences for a result of `aggbench train`."""

import json
import math
import statistics
from collections.abc import Callable
from typing import Any

from aggbench.analysis import conditions, findings, text
from aggbench.analysis.conditions import describe, varying
from aggbench.analysis.rows import Row
from aggbench.analysis.text import Table
from aggbench.analysis.time_to_target import PLACE, Comparison, Runs, Test
from aggbench.units import format_bytes, format_seconds

_NEAR_THE_END = 0.8
_TRAINING = ("steps", "batch_size", "accumulation_steps", "lora_rank", "skew")
_LEGEND = (
    "loss and acc.: final, on held-out data, of the ranks' averaged model; ± is the standard "
    "deviation over seeds. steps, time and sent: to the target, between two evaluations; after >, "
    "of a whole run that fell short. "
    "speed: that time against the baseline's. agg.: the share of all time spent aggregating."
)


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
        reached = len(runs.first_at_target(target))
        partly = f"{reached} of {len(runs.rows)} seeds" if reached else "not reached"
        shown = {"step": "{:,.0f}".format, "seconds": format_seconds, "wire_bytes": format_bytes}
        for key, show in shown.items():
            is_known = None not in (totals := runs.finals(key))
            cells.append("> " * bool(target) + show(statistics.fmean(totals)) if is_known else "?")
        return [*cells, partly if target else "?", share]
    sent, speedup = runs.to_target(target, "wire_bytes"), comparison.speedup(runs)
    is_timed = runs.to_target(target, "seconds") is not None
    seconds = [point["seconds"] for point in runs.first_at_target(target) if is_timed]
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
    if not seconds and any(runs.to_target(target, "step") is not None for runs in comparison.best):
        return "Nothing that reached the target can be ranked."
    if not seconds:
        return "None of these reached the target: raise the --max-steps or --target-loss of train."
    if min(seconds.values()) == 0:
        return (
            "The untrained model is at the target already: lower --target-loss, or raise --steps."
        )
    first, *others = (comparison.best[index] for index in sorted(seconds, key=seconds.__getitem__))
    sentence = f"{first.rows[0]['spec']} reached the target first"
    if (speedup := comparison.speedup(first)) and first is not baseline:
        sentence += f", {findings.times(speedup)} as fast as {comparison.baseline_name}"
    if ties := [runs.rows[0]["spec"] for runs in others if first.ties_with(runs, target)]:
        sentence += f", but within the seeds' spread that is a tie with {findings.listed(ties)}"
    elif others and sorted(seconds.values())[1] < 1.1 * min(seconds.values()):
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


def cautions(comparisons: list[Comparison]) -> list[str]:
    """What may have been unfair to a strategy."""
    best, notes = [runs for each in comparisons for runs in each.best], []
    for edge, beyond in (("lowest", "lower"), ("highest", "higher")):
        if names := findings.listed(runs.rows[0]["spec"] for runs in best if runs.edge == edge):
            notes.append(
                f"The best rate of {names} is the {edge} that was tried: add a {beyond} --lr."
            )
    longer = [runs.rows[0] for runs in best if runs.rows[0]["base_steps"]]
    if names := findings.listed(f"{row['spec']} ({row['steps']:,})" for row in longer):
        notes.append(f"Given more steps, on a schedule of that length: {names}.")
    if names := findings.listed(
        runs.rows[0]["spec"] for each in comparisons for runs in each.helped_by_schedule
    ):
        notes.append(
            f"{names} needed fewer steps than the baseline only on a longer schedule, which may "
            "help the baseline too: give all the same --steps and a --target-loss."
        )
    known = [each.progress for each in comparisons if each.progress is not None]
    if (progress := min(known, default=1)) < _NEAR_THE_END:
        notes.append(
            f"The target is only {progress:.0%} of the way from the first loss to the baseline's "
            "last, as is usual in fine-tuning: give a lower --target-loss."
        )
    return notes


def verdicts(document: dict[str, Any]) -> list[str]:
    keys = ["model", "world_size", "hosts", "link", "cluster"]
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
    first, around = min(rows, key=lambda row: row["steps"] or 0), varying(rows, PLACE)
    dtype = ["dtype"] * (first["dtype"] not in (None, "float32"))
    shared = describe(first, ["model", *dtype, *conditions.shared(rows, PLACE)])
    size = f"{first['elements']:,} parameters, " if first["elements"] else ""
    found: list[Table | str] = [f"{shared}; {size}{describe(first, _TRAINING)}"]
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
    found += cautions(comparisons)
    if not document.get("max_steps") and any(each.short_of_target for each in comparisons):
        found.append("With --max-steps, a strategy that needs more steps gets them.")
    for row in rows:
        if not row.ok:
            where = ", ".join(
                filter(None, [f"lr {row['lr']:g}", f"seed {row['seed']}", describe(row, around)])
            )
            found.append(f"{row['status'].capitalize()}: {row['spec']} ({where}): {row.reason}")
    found += findings.about_ranks(rows) + findings.about_hosts(rows) + findings.about_flaws(rows)
    for comparison in comparisons:
        where = describe(comparison.best[0].rows[0], around)
        found.append(conditions.prefixed(where, _verdict(comparison)))
    return found


def records(
    document: dict[str, Any], comparisons: list[Comparison] | None = None
) -> list[dict[str, Any]]:
    """One for each run, at every rate and seed."""
    targets = {
        tuple(c.best[0].rows[0][key] for key in PLACE): c.target
        for c in comparisons or Comparison.all_in(document)
    }
    found = []
    for row in map(Row, document["cases"]):
        runs, target = Runs([row]), targets[tuple(row[key] for key in PLACE)]
        final = row["curve"][-1] if row.ok else {}
        found.append(
            {
                "strategy": row["strategy"],
                "options": row["options"],
                **row.pick(["model", *PLACE, "emulated", "skew", "lr", "seed", "status", "error"]),
                **{key: final.get(key) for key in ("loss", "accuracy", "seconds", "wire_bytes")},
                "aggregating_s": row["aggregating_s"],
                "target_loss": target.get(row["seed"]),
                **{
                    f"{key}_to_target": runs.to_target(target, key)
                    for key in ("step", "seconds", "wire_bytes")
                },
                "steps": row["steps"],
            }
        )
    return found
