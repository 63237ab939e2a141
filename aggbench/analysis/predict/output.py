"""The output of `aggbench predict`."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from aggbench.analysis import conditions, findings, text
from aggbench.analysis.conditions import describe
from aggbench.analysis.predict import notes, to_target_output, verdicts
from aggbench.analysis.predict.forecast import WORKLOAD, Ranking
from aggbench.analysis.predict.prediction import BUSY, Prediction
from aggbench.analysis.predict.to_target import TargetRanking
from aggbench.analysis.text import Table
from aggbench.network import Link
from aggbench.units import format_bytes, format_seconds

_LEGEND = (
    "time: to aggregate, as predicted. range: where the real time is expected; two that overlap "
    "are a tie. free: the time if encoding took none. sent: bytes over a host's link. error: "
    "accumulated over 30 steps for gradients, and shown only where it was measured or is exact. "
    "break-even: the bandwidths at which it beats allreduce; vs 16-bit: the quicker of fp16 and "
    "bf16."
)
_END_TO_END = (
    " step: with the passes, and with traffic hidden behind them where the strategy allows. "
    f"serial: with none hidden. busy: the passes' share of a step. {BUSY:.0%} busy: the bandwidths "
    "that give it."
)


def _ratio(theirs_s: float, ours_s: float) -> float | None:
    return theirs_s / ours_s if ours_s else None


def _aggregating(each: Prediction, ranking: Ranking) -> dict[str, str]:
    cost, exact, half = each.cost, ranking.exact.cost, ranking.half.cost
    return {
        "time": format_seconds(cost.seconds),
        "range": cost.step.range_in_words(),
        "speed": findings.format_speed(_ratio(exact.seconds, cost.seconds)),
        "free": format_seconds(cost.free_encoding.seconds),
        "sent": format_bytes(cost.link_bytes),
        "error": findings.format_error(each.error),
        "break-even": "" if cost is exact else str(cost.break_even(exact)),
        "vs 16-bit": "" if cost is half else str(cost.break_even(half)),
    } | ({"break-even": findings.NOT_RANKED, "vs 16-bit": ""} if each.row.flaw else {})


def _end_to_end(each: Prediction, ranking: Ranking) -> dict[str, str]:
    step, exact = each.step, ranking.exact
    return {
        "step": format_seconds(step.total.seconds),
        "range": step.total.range_in_words(),
        "speed": findings.format_speed(exact.total.seconds / step.total.seconds),
        "serial": format_seconds(step.serial_s),
        "busy": f"{step.busy:.0%}",
        f"{BUSY:.0%} busy": str(step.busy_bandwidth),
    }


def _tables(ranking: Ranking, title: str, label: verdicts.Label) -> list[Table]:
    parts = {title: _aggregating}
    if passes_s := ranking.scenario.step_time_s:
        passes = f"{format_seconds(passes_s)} for the forward and backward pass"
        parts[f"Predicted end to end, with {passes}"] = _end_to_end
    names = [label(p.row) + " (a guess)" * p.carried.is_guess for p in ranking.predictions]
    tables = []
    for heading, cells_of in parts.items():
        cells = [cells_of(each, ranking) for each in ranking.predictions]
        body = [[name, *each.values()] for name, each in zip(names, cells, strict=True)]
        body += [[label(row), "?"] for row, _ in ranking.refused]
        tables.append(Table(heading, ["strategy", *(cells[0] if cells else ["time"])], body))
    return tables


def _heading(rankings: list[Ranking], around: list[str]) -> str:
    source = describe(rankings[0].row, [key for key in WORKLOAD if key not in around])
    parts, scenario = (
        [f"Predicted, not measured. From {source or 'this file'}"],
        rankings[0].scenario,
    )
    if timed := rankings[0].strategies[0].timed:
        parts.append(f"compute times from a run on {timed[0]['device']}")
    if any(each.is_estimated for ranking in rankings for each in ranking.predictions):
        parts.append("compute times are an estimate for a GPU")
    if scenario.compute_scale != 1:
        parts.append(f"compute times × {scenario.compute_scale:g}")
    return "; ".join(parts)


def _blocks(rankings: list[Ranking], label: verdicts.Label) -> list[Table | str]:
    around = conditions.varying([ranking.row for ranking in rankings], WORKLOAD)
    found: list[Table | str] = [_heading(rankings, around)]
    told = set[str | None]([None])
    for ranking in rankings:
        cluster = f"on {ranking.cluster.in_words()}".removeprefix("on no link, ")
        place = f"Predicted for {ranking.world_size:,} ranks, {cluster}"
        found += _tables(
            ranking, "; ".join(filter(None, [place, describe(ranking.row, around)])), label
        )
        found += verdicts.recommendation(ranking, label)
        # The first of the two answers is the same for every size.
        answers = verdicts.two_hosts(ranking), verdicts.busy(ranking, label)
        found += [str(each) for each in answers if each not in told]
        told.add(answers[0])
    has_several = any((r.cluster.between or Link(1)).count > 1 for r in rankings)
    legend = _LEGEND + _END_TO_END * bool(rankings[0].scenario.step_time_s)
    return [*found, legend + " A bandwidth is that of each of a host's links." * has_several]


def _record(each: Prediction, ranking: Ranking, is_recommended: bool) -> dict[str, Any]:
    cost, step, plain = each.cost, each.step, ranking.exact
    overlapped_s = step.with_small_buckets.total.seconds
    exact, half = cost.break_even(plain.cost), cost.break_even(ranking.half.cost)
    end_to_end = {}
    if each.scenario.step_time_s:
        end_to_end = {
            "serial_s": step.serial_s,
            "overlapped_s": overlapped_s,
            "serial_speedup": plain.serial_s / step.serial_s,
            "overlapped_speedup": plain.with_small_buckets.total.seconds / overlapped_s,
            "end_to_end_s": step.total.seconds,
            "end_to_end_low_s": step.total.low_s,
            "end_to_end_high_s": step.total.high_s,
            "end_to_end_speedup": plain.total.seconds / step.total.seconds,
            "busy_share": step.busy,
            "busy_bits_per_s": step.busy_bandwidth.bits_per_s,
        }
    return {
        **each.row.pick(["strategy", "options", "spec", "layout", *WORKLOAD]),
        "predicted": True,
        **findings.where(ranking.world_size, ranking.cluster),
        "step_s": cost.seconds,
        "step_low_s": cost.step.low_s,
        "step_high_s": cost.step.high_s,
        "compute_s": cost.compute.seconds,
        "compute_estimated": each.is_estimated,
        "comm_s": cost.comm.seconds,
        "free_encoding_step_s": cost.free_encoding.seconds,
        "wire_bytes": cost.link_bytes,
        "speedup": _ratio(plain.cost.seconds, cost.seconds),
        "error": each.error,
        "break_even_bits_per_s": exact.bits_per_s,
        "beats_allreduce": exact.wins,
        "break_even_16_bit_bits_per_s": half.bits_per_s,
        "beats_16_bit": half.wins,
        **end_to_end,
        "candidate": each.objection is None,
        "recommended": is_recommended,
    }


def _recommendation(ranking: Ranking, label: verdicts.Label) -> dict[str, Any]:
    best = verdicts.recommended(ranking)
    ties = verdicts.tied_with(best.step if best else ranking.exact, ranking)
    return {
        **ranking.row.pick(["model", "target"]),
        **findings.where(ranking.world_size, ranking.cluster),
        "strategy": best.row["spec"] if best else "allreduce",
        "tied_with": [each.row["spec"] for each in ties if not each.objection],
        "depends_on_device": verdicts.depends_on_device(ranking, label) is not None,
        "text": " ".join(verdicts.recommendation(ranking, label)),
        "two_hosts": verdicts.two_hosts(ranking),
        "busy": verdicts.busy(ranking, label),
    }


def refusals(rankings: list[Ranking]) -> list[str]:
    """A sentence for each strategy that gets no number at some size."""
    sentences = (
        f"No number for {row['spec']} on {ranking.world_size:,} ranks: {why}."
        for ranking in rankings
        for row, why in ranking.refused
    )
    return list(dict.fromkeys(sentences))


def _to_target(ranking: Ranking, learning: Sequence[TargetRanking]) -> dict[str, Any]:
    keys = "target_loss", "steps", *(f"time_to_target{end}_s" for end in ("", "_low", "_high"))
    for other in learning:
        if (other.world_size, other.cluster) == (ranking.world_size, ranking.cluster):
            record = to_target_output.record(other.estimates[0], other)
            return {key: record[key] for key in keys}
    return {}


def render(
    rankings: list[Ranking],
    document: dict[str, Any],
    style: str,
    learning: Sequence[TargetRanking] = (),
) -> str:
    """`learning` has the times to a loss, if the document is one recording that has losses."""
    rows = [each.rows[0] for ranking in rankings for each in ranking.strategies]
    label = partial(conditions.label, conditions.varying(rows, ["layout", "bucket_mb"]))
    assumed, warned = notes.assumptions(rankings), notes.warnings(rankings, document)
    if style not in ("json", "csv"):
        ending = to_target_output.blocks(learning) if learning else [findings.ONLY_AGGREGATION]
        return text.lay_out([*_blocks(rankings, label), *assumed, *warned, *ending], style)
    records = []
    for ranking in rankings:
        best = verdicts.recommended(ranking)
        chosen = best.step if best else ranking.exact
        to_target = _to_target(ranking, learning)
        records += [_record(p, ranking, p.step is chosen) | to_target for p in ranking.predictions]
    if style == "csv":
        return text.comma_separated(records)
    found = {
        "predictions": records,
        "recommendations": [_recommendation(ranking, label) for ranking in rankings],
        "assumptions": [*assumed, findings.ONLY_AGGREGATION],
        "warnings": warned + refusals(rankings),
    }
    return json.dumps(found, indent=2) + "\n"
