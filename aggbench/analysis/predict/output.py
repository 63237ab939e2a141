"""The output of `aggbench predict`."""

import json
from functools import partial
from typing import Any

from aggbench.analysis import conditions, findings, text
from aggbench.analysis.conditions import describe
from aggbench.analysis.predict import advice
from aggbench.analysis.predict.forecast import WORKLOAD, Prediction
from aggbench.analysis.text import Table
from aggbench.units import format_bytes, format_seconds

_LEGEND = (
    "time: to aggregate, as predicted. free: the same if encoding took no time. sent: bytes over a "
    "host's link. error: accumulated over 30 steps for gradients, and shown only where it was "
    "measured or is exact. beats: the break-even bandwidth against allreduce, and against the "
    "quicker of fp16 and bf16."
)


def _cells(each: Prediction) -> list[str]:
    return [
        format_seconds(each.step_s),
        findings.format_speed(each.speedup),
        format_seconds(each.comm_s),
        format_bytes(each.cost.load.bytes),
        findings.format_error(each.error),
        "" if each.cost is each.exact else str(each.against(each.exact)),
        "" if each.cost is each.half else str(each.against(each.half)),
    ]


def _end_to_end(ranking: list[Prediction], label: advice.Label) -> Table:
    passes = format_seconds(ranking[0].scenario.step_time_s or 0)
    body = [[label(each.row)] for each in ranking]
    for cells, each in zip(body, ranking, strict=True):
        for overlapped in (False, True):
            cells.append(format_seconds(each.total_s(overlapped)))
            cells.append(findings.format_speed(each.total_speedup(overlapped)))
    title = f"Predicted end to end, with {passes} for the forward and backward pass"
    return Table(title, ["strategy", "serial", "speed", "overlapped", "speed"], body)


def _blocks(
    rankings: list[list[Prediction]], label: advice.Label, notes: list[str]
) -> list[Table | str]:
    rows, scenario = [ranking[0].row for ranking in rankings], rankings[0][0].scenario
    around = conditions.varying(rows, WORKLOAD)
    source = describe(rows[0], [key for key in WORKLOAD if key not in around])
    scale = f"; compute times × {scenario.compute_scale:g}" * (scenario.compute_scale != 1)
    timed = rankings[0][0].scaling.timed
    scale += f"; compute times from a run on {timed[0]['device']}" if timed else ""
    found: list[Table | str] = [f"Predicted, not measured. From {source or 'this file'}{scale}"]
    header = [
        "strategy",
        "time",
        "speed",
        "free",
        "sent",
        "error",
        "beats allreduce",
        "beats 16-bit",
    ]
    for ranking in rankings:
        first = ranking[0]
        sharing = f", {scenario.ranks_per_host} to a host" * (scenario.ranks_per_host > 1)
        place = f"Predicted for {first.world_size:,} ranks{sharing}, on {first.link.in_words()}"
        title = "; ".join(filter(None, [place, describe(first.row, around)]))
        found.append(
            Table(
                title,
                header,
                [
                    [
                        label(each.row) + " (a guess)" * each.scaling.is_guesswork(each.world_size),
                        *_cells(each),
                    ]
                    for each in ranking
                ],
            )
        )
        found += [_end_to_end(ranking, label)] if scenario.step_time_s else []
        found.append(advice.recommendation(ranking, label))
    return [*found, _LEGEND, *notes]


def _record(each: Prediction, is_recommended: bool) -> dict[str, Any]:
    exact, half = each.against(each.exact), each.against(each.half)
    ways = {"serial": False, "overlapped": True} if each.scenario.step_time_s else {}
    return {
        **{key: each.row[key] for key in ("strategy", "options", "spec", "layout", *WORKLOAD)},
        "predicted": True,
        "world_size": each.world_size,
        "ranks_per_host": each.scenario.ranks_per_host,
        "link": str(each.link),
        "step_s": each.step_s,
        "compute_s": each.cost.compute_s,
        "comm_s": each.comm_s,
        "free_encoding_step_s": each.comm_s,
        "wire_bytes": each.cost.load.bytes,
        "speedup": each.speedup,
        "error": each.error,
        "break_even_bits_per_s": exact.bits_per_s,
        "beats_allreduce": exact.wins,
        "break_even_16_bit_bits_per_s": half.bits_per_s,
        "beats_16_bit": half.wins,
        **{f"{name}_s": each.total_s(way) for name, way in ways.items()},
        **{f"{name}_speedup": each.total_speedup(way) for name, way in ways.items()},
        "candidate": each.is_candidate,
        "recommended": is_recommended,
    }


def render(rankings: list[list[Prediction]], document: dict[str, Any], style: str) -> str:
    everything = [each for ranking in rankings for each in ranking]
    label = partial(
        conditions.label, conditions.varying([p.row for p in everything], ["layout", "bucket_mb"])
    )
    assumed, warned = advice.assumptions(everything), advice.warnings(everything, document)
    if style not in ("json", "csv"):
        return text.lay_out(_blocks(rankings, label, assumed + warned), style)
    records, recommendations = [], []
    for ranking in rankings:
        best = advice.recommended(ranking)
        chosen = best or next((each for each in ranking if each.row.is_baseline), None)
        records += [_record(each, each is chosen) for each in ranking]
        recommendations.append(
            {key: records[-1][key] for key in ("model", "target", "world_size", "link")}
            | {"strategy": best.row["spec"] if best else "allreduce"}
            | {"depends_on_device": advice.depends_on_device(ranking, label) is not None}
            | {"text": advice.recommendation(ranking, label)}
        )
    if style == "csv":
        return text.comma_separated(records)
    notes = {"recommendations": recommendations, "assumptions": assumed, "warnings": warned}
    return json.dumps({"predictions": records} | notes, indent=2) + "\n"
