"""Predicted times to a loss, as tables, sentences and records."""

import json
import statistics
from collections.abc import Sequence
from typing import Any

from aggbench.analysis import findings, text, training
from aggbench.analysis.conditions import describe, grouped
from aggbench.analysis.findings import listed
from aggbench.analysis.predict.prediction import LEAD
from aggbench.analysis.predict.to_target import Estimate, TargetRanking
from aggbench.analysis.text import Table
from aggbench.network import TRANSPORTS
from aggbench.units import format_bytes, format_seconds

LEGEND = (
    "steps: measured, to the target; ± is the standard deviation over the seeds, > a run that fell "
    "short, and ~ an estimate from fewer seeds, scaled by what allreduce needed with all. step and "
    "time: predicted. range: where the real time is expected, if the steps hold. speed: against "
    "allreduce."
)


def target_loss(ranking: TargetRanking) -> float | None:
    losses = ranking.comparison.target.values()
    return statistics.fmean(losses) if losses else None


def speedup(each: Estimate, other: Estimate | None) -> float | None:
    return (
        other.seconds / each.seconds if other and other.time and each.time and each.steps else None
    )


def _cells(each: Estimate, ranking: TargetRanking) -> list[str]:
    rows = each.runs.rows
    start = [each.spec, f"{each.row['lr']:g}" if each.row["lr"] else "?", str(len(rows))]
    if not each.runs.ok:
        return [*start, next(row["status"] for row in rows if not row.ok)]
    about = "~" * (each.scale != 1)
    steps = f"> {about}{each.least_steps:,.0f}"
    if each.steps is not None:
        spread = f" ±{statistics.stdev(each.seeds_steps):,.0f}" if rows[1:] else ""
        steps = f"{about}{each.steps:,.0f}{spread}"
    if each.step is None:
        return [*start, steps, "?", "?"]
    cells = [*start, steps, format_seconds(each.step.seconds)]
    if each.time is None:
        outcome = "dropped" if all(row["cut_short"] for row in rows) else "not reached"
        return [*cells, f"> {format_seconds(each.least_s)}", "", outcome]
    speed = findings.format_speed(speedup(each, ranking.baseline))
    return [*cells, format_seconds(each.seconds), each.time.range_in_words(), speed]


def place(ranking: TargetRanking) -> str:
    cluster = f"on {ranking.cluster.in_words()}".removeprefix("on no link, ")
    return f"{ranking.world_size:,} ranks, {cluster}"


def table(ranking: TargetRanking) -> Table:
    loss = target_loss(ranking)
    title = f"Predicted time to {'a loss' if loss is None else f'loss {loss:.4g}'}"
    header = ["strategy", "lr", "seeds", "steps", "step", "time", "range", "speed"]
    rows = [_cells(each, ranking) for each in ranking.estimates]
    return Table(f"{title} for {place(ranking)}", header, rows)


def _why_nothing(ranking: TargetRanking) -> str:
    estimates = ranking.estimates
    if ranking.baseline and not ranking.baseline.runs.ok:
        return "allreduce itself did not finish. Mend that first"
    if not ranking.comparison.target:
        return "there is no target without a finished run of allreduce. Give a --target-loss"
    if any(each.steps == 0 for each in estimates) and ranking.comparison.given_target is None:
        return "allreduce did not lower the loss. Try another learning rate, or more --steps"
    if any(each.steps == 0 for each in estimates):
        return "the untrained model is at the target already. Lower --target-loss, or raise --steps"
    if all(each.steps is None for each in estimates):
        return "no strategy reached the target. Give more steps, or a higher --target-loss"
    if ranking.baseline and ranking.baseline.time:
        return "allreduce arrives, but its rivals' times are not known"
    if ranking.baseline and ranking.baseline.step and any(each.time for each in estimates):
        return "allreduce fell short of the target, and may yet be the soonest. Give more steps"
    return "there is no prediction to compare with allreduce's"


def verdict(ranking: TargetRanking) -> str:
    """One sentence."""
    if (best := ranking.recommended) is None or best.time is None:
        return f"No advice: {_why_nothing(ranking)}."
    loss = f"loss {target_loss(ranking):.4g}"
    time = f"{format_seconds(best.seconds)} ({best.time.range_in_words()})"
    if best.row.is_baseline:
        return (
            f"Change nothing: allreduce is predicted to reach {loss} in {time}, and no strategy "
            f"here is clearly {LEAD - 1:.0%} sooner."
        )
    leads = [
        f"{findings.times(ratio)} as fast as {other.spec}"
        for other in (ranking.baseline, ranking.half)
        if other and other is not best and (ratio := speedup(best, other))
    ]
    lead = f", {' and '.join(leads)}" if leads else ""
    return f"Use {best.spec}: it is predicted to reach {loss} in {time}{lead}."


def ties(ranking: TargetRanking) -> list[str]:
    best = ranking.recommended
    return [e.spec for e in ranking.estimates if best and e is not best and e.ties_with(best)]


def close_calls(ranking: TargetRanking) -> list[str]:
    """What the recommended strategy is not clearly ahead of."""
    best, plain, found = ranking.recommended, ranking.baseline, []
    if best and (names := listed(ties(ranking))):
        tied = [each for each in ranking.estimates if each.ties_with(best)]
        is_simplest = min(tied, key=ranking.complexity) is best
        why = ", and is the simplest" if is_simplest else ", of which the simpler gain too little"
        found.append(f"{best.spec} ties with {names}{why}.")
    ours, theirs = (each and each.time for each in (best, plain))
    if best and ours and theirs and best is not plain and ours.overlaps(theirs):
        found.append(f"The ranges of {best.spec} and allreduce overlap: time both on the cluster.")
    return found


def troubles(ranking: TargetRanking) -> list[str]:
    """Why some rows have no time."""
    found = []
    for each in ranking.estimates:
        if failed := next((row for row in each.runs.rows if not row.ok), None):
            found.append(f"{failed['status'].capitalize()}: {each.spec}: {failed.reason}")
    for why in dict.fromkeys(each.refusal for each in ranking.estimates if each.refusal):
        names = listed(each.spec for each in ranking.estimates if each.refusal == why)
        found.append(f"No time for {names}: {why}.")
    return found


def _measured(ranking: TargetRanking) -> str:
    row = ranking.estimates[0].row
    what = describe(row, ["model", "world_size", "batch_size", "accumulation_steps", "skew"])
    costs = [each.prediction.row for each in ranking.estimates if each.prediction]
    parts = [f"the steps to the {'training ' * row.is_recording}loss, of {what}"]
    if other := next((cost for cost in costs if cost["model"] != row["model"]), None):
        parts.append(f"bytes and encoding, of {describe(other, ['model', 'sample', 'dtype'])}")
    else:
        parts.append(f"the bytes and the encoding time of a step, on {row['device']}")
    if ranking.scenario.step_time_s is None:
        parts.append(f"{format_seconds(ranking.passes_s)} for the rest of a step")
    return f"Measured: {'; '.join(parts)}."


def _assumed(ranking: TargetRanking) -> list[str]:
    row, scenario = ranking.estimates[0].row, ranking.scenario
    predictions = [each.prediction for each in ranking.estimates if each.prediction]
    found = []
    if row["world_size"] != ranking.world_size:
        found.append(
            f"{ranking.world_size:,} ranks need as many steps as {row['world_size']:,} did, though "
            "the global batch is another, and a message keeps its size unless it is a shard"
        )
    if other := next((p.row["model"] for p in predictions if p.row["model"] != row["model"]), None):
        found.append(f"{other} needs as many steps as its stand-in, whose loss and rates these are")
    if scenario.step_time_s:
        found.append(f"the forward and backward pass take {format_seconds(scenario.step_time_s)}")
    if names := listed(e.spec for e in ranking.estimates if e.time and e.startup.seconds):
        found.append(f"the time of {names} includes all-reducing the weights at the start")
    if any(each.is_estimated for each in predictions):
        found.append(
            f"encoding on a GPU makes as many passes over memory as on the CPU, at "
            f"{format_bytes(scenario.gpu_bytes_per_s or 0)}/s, an estimate that no GPU has checked"
        )
    elif scenario.compute_scale != 1:
        found.append(f"encoding takes {scenario.compute_scale:g} times as long as it did")
    elif scenario.step_time_s and any(p.carried.timed.row["device"] == "cpu" for p in predictions):
        found.append("encoding is as slow as on this CPU (--device cuda estimates a GPU's)")
    if any(each.step.cover and each.step.exposed < 1 for each in predictions):
        found.append(
            "traffic overlaps computation where the strategy allows, as under the DDP hook"
        )
    return [*found, f"calls cost what they do on {TRANSPORTS[ranking.cluster.transport]}"]


def basis(ranking: TargetRanking) -> list[str]:
    """What was measured, on how many ranks, and what was assumed."""
    costs = [each.prediction.row for each in ranking.estimates if each.prediction]
    warned = [
        f"Warning for {listed(row['spec'] for row in alike)}: {alike[0]['warning']}."
        for alike in grouped((r for r in costs if r["sample"] and r["warning"]), ["warning"])
    ]
    assumed = f"Assumed: {'; '.join(_assumed(ranking))}."
    return [_measured(ranking), assumed, *ranking.cluster.caveats(), *warned]


def record(each: Estimate, ranking: TargetRanking) -> dict[str, Any]:
    failed = next((row for row in each.runs.rows if not row.ok), None)
    times = {
        f"{name}{end}_s": time and getattr(time, field)
        for name, time in (("step", each.step), ("time_to_target", each.time))
        for end, field in (("", "seconds"), ("_low", "low_s"), ("_high", "high_s"))
    }
    return {
        **each.row.pick(["spec", "strategy", "options", "target", "model", "lr"]),
        "status": failed["status"] if failed else "ok",
        "reason": failed.reason if failed else each.refusal,
        "seeds": len(each.runs.rows),
        "schedule_steps": max(row["steps"] or 0 for row in each.runs.rows) or None,
        "steps": each.steps,
        "steps_scale": each.scale,
        **times,
        "startup_s": each.startup.seconds,
        "speedup": speedup(each, ranking.baseline),
        "recommended": each is ranking.recommended,
        "predicted": True,
        "target_loss": target_loss(ranking),
        "trained_world_size": each.row["world_size"],
        **findings.where(ranking.world_size, ranking.cluster),
    }


def _paragraph(ranking: TargetRanking) -> list[str]:
    has_rival = len(ranking.estimates) > 1 or ranking.recommended is None
    sentences = [verdict(ranking)] * has_rival + close_calls(ranking) + troubles(ranking)
    if names := listed(each.spec for each in ranking.could_yet_win):
        sentences.append(f"Trained for longer, {names} could still be sooner.")
    return sentences


def _once(rankings: Sequence[TargetRanking]) -> list[str]:
    """What holds for several rankings alike, without repeats."""
    found = []
    for each in rankings:
        if each.comparison.is_search:
            found.append("These are only the strategies that advise trained for its own cluster.")
        else:
            found += training.cautions([each.comparison])
        found += basis(each)
    return list(dict.fromkeys(found))


def blocks(rankings: Sequence[TargetRanking]) -> list[Table | str]:
    found: list[Table | str] = []
    for each in rankings:
        found += [table(each), *_paragraph(each)]
    return [*found, LEGEND, *_once(rankings)]


def render(rankings: list[TargetRanking], style: str) -> str:
    """The output of `predict` for a result of `train`."""
    if style not in ("json", "csv"):
        return text.lay_out(blocks(rankings), style)
    records = [record(each, ranking) for ranking in rankings for each in ranking.estimates]
    if style == "csv":
        return text.comma_separated(records)
    recommendations = [
        findings.where(each.world_size, each.cluster)
        | {"strategy": each.recommended and each.recommended.spec, "tied_with": ties(each)}
        | {"text": verdict(each)}
        for each in rankings
    ]
    found = {
        "predictions": records,
        "recommendations": recommendations,
        "assumptions": _once(rankings),
        "warnings": [
            *dict.fromkeys(
                said for each in rankings for said in _paragraph(each) if said != verdict(each)
            )
        ],
    }
    return json.dumps(found, indent=2) + "\n"
