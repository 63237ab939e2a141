"""The tables and sentences for a result of `aggbench run`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from aggbench.analysis import conditions, findings
from aggbench.analysis.conditions import PHRASES, describe, grouped
from aggbench.analysis.costs import BreakEven
from aggbench.analysis.rows import CONDITIONS, Row, rows_of
from aggbench.analysis.scaling import measured_cost, own_cluster
from aggbench.analysis.text import Table
from aggbench.units import format_bytes, format_seconds, three_digits

_LEGEND = (
    "time: median step on the slowest rank, ± half the interquartile range. speed: against "
    "allreduce. sent: wire bytes of the busiest rank. error: relative, of one exchange; accum.: of "
    "the sum over 30 steps. disagr.: between the ranks, if any. break-even: the bandwidths at "
    "which it is predicted to beat allreduce. ?: unknown."
)


def _known(value: Any, show: Callable[[Any], str]) -> str:
    return "?" if value is None else show(value)


def break_even(row: Row) -> BreakEven | None:
    """Against allreduce, as predicted from this run."""
    if row.baseline is None or row.is_baseline or row.flaw or row["world_size"] == 1:
        return None
    ours, theirs = (measured_cost(each, own_cluster(row)) for each in (row, row.baseline))
    return ours.break_even(theirs) if ours and theirs else None


def _cells(row: Row, sweep: bool) -> dict[str, str]:
    spread = "" if row.spread is None else f" ±{min(row.spread, 9.99):.0%}".ljust(5)
    rates = {"GB/s": row.bytes_per_s, "bus GB/s": row.bus_bytes_per_s} if sweep else {}
    accumulated = {"accum.": findings.format_error(row["accumulated_error"])}
    return {
        "time": "?" if row.escaped_the_link else format_seconds(row["median_s"]) + spread,
        "speed": findings.format_speed(row.speedup),
        **{
            name: "?" if row.is_unseen else three_digits(rate / 1e9) for name, rate in rates.items()
        },
        "compute": _known(row["compute_s"], format_seconds),
        "comm": _known(row["comm_s"], format_seconds),
        "sent": _known(row.sent_bytes, format_bytes),
        "error": findings.format_error(row["relative_error"]),
        **(accumulated if row["target"] == "grads" else {}),
        "disagr.": findings.format_error(row["disagreement"]),
        "break-even": "" if sweep else str(break_even(row) or findings.NOT_RANKED * bool(row.flaw)),
    }


def _table(title: str, rows: list[Row], label: Callable[[Row], str], sweep: bool) -> Table:
    cells = [_cells(row, sweep) if row.ok else {} for row in rows]
    header = next((list(each) for each in cells if each), ["status"])
    for name, nothing in (("disagr.", "0"), ("break-even", "")):
        if name in header and all(each[name] == nothing for each in cells if each):
            header.remove(name)
    body = [
        [label(row), *([each[name] for name in header] if each else [row["status"]])]
        for row, each in zip(rows, cells, strict=True)
    ]
    return Table(title, ["size" if sweep else "strategy", *header], body)


def _consensus(rows: list[Row], label: Callable[[Row], str]) -> list[Table]:
    body = []
    for row in rows:
        if row.ok and not row.escaped_the_link and (curve := row["consensus"]):
            rounds, steps = curve["rounds"][-1], curve["steps_to_cut"]
            if steps is None:
                cut = findings.times(curve["disagreement"][0] / curve["disagreement"][-1])
                body.append([label(row), f"stopped at {cut} in {rounds:,}"])
            else:
                sent = _known(row.sent_bytes and row.sent_bytes * steps, format_bytes)
                body.append(
                    [label(row), f"{rounds:,}", format_seconds(row["median_s"] * steps), sent]
                )
    title = "To cut the disagreement 1,000-fold (time and bytes are the steps times those of one)"
    return [Table(title, ["strategy", "rounds", "time", "sent"], body)] if body else []


def blocks(document: dict[str, Any]) -> list[Table | str]:
    rows = rows_of(document)
    varying = conditions.varying(rows, PHRASES)
    label = partial(conditions.label, varying)
    around = [key for key in varying if key not in ("layout", "bucket_mb")]
    heading = describe(rows[0], conditions.shared(rows, PHRASES))
    if len({row["elements"] for row in rows}) == 1 and not rows[0]["size_bytes"]:
        heading += f"; {rows[0]['elements']:,} elements in {rows[0]['tensors']:,} tensors"
    found: list[Table | str] = [heading]

    # A sweep over sizes has a table for each strategy, and a model one for all of them.
    is_sweep = len({row["size_bytes"] for row in rows} - {None}) > 1
    swept = [row for row in rows if is_sweep and row["size_bytes"]]
    for group in grouped((row for row in rows if not (is_sweep and row["size_bytes"])), around):
        found.append(_table(describe(group[0], around), group, label, sweep=False))
        found += _consensus(group, label)
    others = [key for key in around if key != "model"]
    for group in grouped(swept, ["spec", "layout", *others]):
        title = ", ".join(filter(None, [label(group[0]), describe(group[0], others)]))
        found.append(_table(title, group, lambda row: str(row["model"]), sweep=True))
        found += _consensus(group, lambda row: f"{label(row)} on {row['model']}")

    found += [_LEGEND] if any(row.ok for row in rows) else []
    for row in rows:
        if not row.ok:
            where = f" on {describe(row, around)}" if around else ""
            found.append(f"{row['status'].capitalize()}: {label(row)}{where}: {row.reason}")
    found += findings.cautions(rows)
    ends = {
        min((r["size_bytes"] for r in swept), default=0),
        max((r["size_bytes"] for r in swept), default=0),
    }
    for group in grouped(rows, around):
        shown = not is_sweep or group[0]["size_bytes"] in (None, *ends)
        if shown and (sentence := findings.verdict(group, label)):
            found.append(conditions.prefixed(describe(group[0], around), sentence))
    return found + [findings.ONLY_AGGREGATION] * any(r.ok and not r.is_baseline for r in rows)


def _record(row: Row) -> dict[str, Any]:
    figures = (
        *("median_s", "compute_s", "comm_s", "payload_bytes", "wire_bytes"),
        *("relative_error", "accumulated_error", "disagreement"),
        *("peak_memory_bytes", "peak_device_memory_bytes"),
    )
    curve = row["consensus"] or {}
    return {
        "strategy": row["strategy"],
        "options": row["options"],
        **row.pick([*CONDITIONS, "emulated", "staged", "status", "error"]),
        **{key: row[key] for key in ("tensors", "elements", "synthetic", "oversubscribed")},
        **{key: row[key] for key in figures},
        "spread": row.spread if row.ok else None,
        **{
            key: getattr(row, key) if row.ok and not row.is_unseen else None
            for key in ("speedup", "bytes_per_s", "bus_bytes_per_s")
        },
        "break_even_bits_per_s": getattr(break_even(row), "bits_per_s", None),
        "rounds_to_cut": curve["rounds"][-1] if curve.get("steps_to_cut") else None,
        "host_link_bytes": row["host_link_bytes"],
    }


def records(document: dict[str, Any]) -> list[dict[str, Any]]:
    return [_record(row) for row in rows_of(document)]
