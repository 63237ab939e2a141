"""The points of the charts of runs and recordings."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from aggbench.analysis import conditions, recordings
from aggbench.analysis.compare import recordings as recorded
from aggbench.analysis.conditions import describe, grouped
from aggbench.analysis.costs import Cost, at_bandwidth
from aggbench.analysis.predict.forecast import Ranking
from aggbench.analysis.predict.prediction import Scenario
from aggbench.analysis.report.panels import Axis, Panel, Point, Series
from aggbench.analysis.rows import CONDITIONS, Row
from aggbench.analysis.scaling import Scaling, own_cluster
from aggbench.network import Link
from aggbench.units import format_rate

#: Errors below this are rounding, and are drawn at it.
ERROR_FLOOR = 1e-7

_BANDWIDTHS = [10 ** (7 + step / 8) for step in range(37)]
_THROUGHPUT = Axis("throughput", "B/s")


def _settings(
    rows: list[Row], apart_from: Iterable[str] = ()
) -> Iterator[tuple[str, list[Row], Callable[[Row], str]]]:
    """Each workload's title and rows, and how to label them. Layouts share a chart."""
    rows = [row for row in rows if not (row.is_training or row.is_recording)]
    keys = [key for key in CONDITIONS if key not in ("layout", "bucket_mb", *apart_from)]
    named = {
        "model",
        "sample",
        "target",
        "world_size",
        "link",
        "cluster",
        "hosts",
        *conditions.varying(rows, keys),
    }
    for group in grouped(rows, keys):
        label = partial(conditions.label, conditions.varying(group, ["layout"]))
        yield describe(group[0], [key for key in keys if key in named]), group, label


def without_sweeps(rows: list[Row]) -> list[Row]:
    is_sweep = len({row["size_bytes"] for row in rows} - {None}) > 1
    largest = max((row["size_bytes"] or 0 for row in rows), default=0)
    return [row for row in rows if not is_sweep or row["size_bytes"] in (None, largest)]


def times(rows: list[Row]) -> Iterator[Panel]:
    for title, group, label in _settings(without_sweeps(rows)):
        bars = [
            Series(
                label(row) + " (not ranked)" * bool(row.flaw),
                row["spec"],
                "bar",
                [Point(row["compute_s"], row["median_s"], "", *row.quartiles_s)],
            )
            for row in sorted(group, key=lambda row: (bool(row.flaw), row["median_s"]))
        ]
        yield Panel(title, Axis("compute time", "s", False), Axis("step time", "s", False), bars)


def pareto_front(points: list[Point]) -> list[Point]:
    """Those that no other beats in both bytes and error."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: point[:2]):
        if not front or point.y < front[-1].y:
            # A few control bytes are no saving.
            is_tie = front and (point.x or 0) < 1.01 * (front[-1].x or 0)
            front[len(front) - bool(is_tie) :] = [point]
    return front


def _without_options(row: Row) -> str:
    """What a sweep's cases share. Two strategies between hosts are not points of one curve."""
    if row["strategy"] == "hierarchical" and (between := row["options"].get("between")):
        return f"hierarchical:between={str(between).partition(':')[0]}"
    return str(row["strategy"])


def errors(rows: list[Row]) -> Iterator[Panel]:
    # A link changes no error or byte count, except that `hierarchical` has two hosts only on one.
    known = [row for row in without_sweeps(rows) if row.sent_bytes and row.error is not None]
    is_flat = not any(row.shares_links for row in known)
    for title, group, label in _settings(known, ["link", *["hosts"] * is_flat]):
        group = sorted(group, key=lambda row: row.is_emulated)
        group = [alike[-1] for alike in grouped(group, lambda row: row.method)]
        series = []
        for sweep in grouped(group, lambda row: (_without_options(row), row["layout"])):
            first = sweep[0]
            points = [Point(r.sent_bytes, max(r.error or 0, ERROR_FLOOR), r["spec"]) for r in sweep]
            name = label(
                Row(first.case | {"spec": _without_options(first)}) if sweep[1:] else first
            )
            series.append(Series(name, first["spec"], "points", sorted(points)))
        if len(group) > 1:
            sound = {row["spec"] for row in group if not row.flaw}
            front = pareto_front([p for each in series for p in each.points if p.note in sound])
            kind = (
                "accumulated error"
                if group[0]["accumulated_error"] is not None
                else "relative error"
            )
            sent = "on a host's link" if group[0].shares_links else "sent"
            axes = Axis(f"{sent} per step", "B"), Axis(kind)
            drawn = [Series("Pareto front", "", "front", front)] * bool(front)
            yield Panel(title, *axes, [*drawn, *series])


def _throughput(rows: list[Row], key: str, apart_from: list[str], x: Axis) -> Iterator[Panel]:
    for title, group, label in _settings([row for row in rows if not row.flaw], apart_from):
        if len({row[key] for row in group}) > 1:
            series = []
            for runs in grouped(group, lambda row: row.method):
                notes = ["oversubscribed" if row["oversubscribed"] else "" for row in runs]
                points = [Point(r[key], r.bytes_per_s, n) for r, n in zip(runs, notes, strict=True)]
                series.append(Series(label(runs[0]), runs[0]["spec"], "points", sorted(points)))
            crowded = "; partly oversubscribed" * any(row["oversubscribed"] for row in group)
            yield Panel(title + crowded, x, _THROUGHPUT, series)


def sizes(rows: list[Row]) -> Iterator[Panel]:
    flat = [row for row in rows if row["size_bytes"]]
    return _throughput(flat, "size_bytes", ["model"], Axis("message size", "B"))


def ranks(rows: list[Row]) -> Iterator[Panel]:
    return _throughput(without_sweeps(rows), "world_size", ["world_size"], Axis("ranks"))


def _against_bandwidth(runs: list[Row], name: str, cost: Cost, exact: Cost) -> list[Series]:
    """One strategy's predicted line, its emulated times, and its break-even."""
    spec, shape = runs[0]["spec"], at_bandwidth(cost.cluster, 1)
    seen = [
        Point(link.bits_per_s, row["median_s"])
        for row in runs
        if (link := own_cluster(row).between) and at_bandwidth(own_cluster(row), 1) == shape
    ]
    rates = sorted({*_BANDWIDTHS, *(point.x or 0 for point in seen)})
    steps = [cost.at(rate).step for rate in rates]
    line = [Point(x, y.seconds, "", y.low_s, y.high_s) for x, y in zip(rates, steps, strict=True)]
    rate, crossing = cost.break_even(exact).bits_per_s, []
    if rate and rates[0] <= rate <= rates[-1]:
        crossing = [Point(rate, cost.at(rate).seconds, format_rate(rate))]
    kinds = {"predicted": line, "emulated": seen, "break-even": crossing}
    return [Series(name, spec, kind, points) for kind, points in kinds.items() if points]


def bandwidths(rows: list[Row]) -> Iterator[Panel]:
    counted = [
        r for r in without_sweeps(rows) if r.is_counted and r["world_size"] > 1 and not r.flaw
    ]
    for title, group, label in _settings(counted, ["link"]):
        strategies = [*map(Scaling, grouped(group, lambda row: row.method))]
        # Clusters that differ only in their bandwidth share a chart.
        joined = [row for row in group if own_cluster(row).between] or group
        for cluster in dict.fromkeys(at_bandwidth(own_cluster(row), 1e9) for row in joined):
            ranking = Ranking(strategies, group[0]["world_size"], cluster, Scenario())
            series = [
                drawn
                for each in ranking.predictions
                for drawn in _against_bandwidth(
                    each.scaling.rows, label(each.row), each.cost, ranking.exact.cost
                )
            ]
            series.sort(key=lambda each: each.kind == "break-even")
            if series and ranking.exact.cost.link_bytes:
                axes = Axis("bandwidth", "bit/s"), Axis("step time", "s")
                yield Panel(title + _apart_from_bandwidth(cluster.between), *axes, series)


def _apart_from_bandwidth(link: Link | None) -> str:
    if link is None:
        return ""
    down = (link.down_bits_per_s or link.bits_per_s) / link.bits_per_s
    return (
        f", latency {link.latency_s * 1e3:.3g} ms" * bool(link.latency_s)
        + f", {link.count} links on a host" * (link.count > 1)
        + f", {down:.3g} times as fast down" * (down != 1)
    )


def consensus(rows: list[Row]) -> Iterator[Panel]:
    mixing = [row for row in without_sweeps(rows) if not row.is_training and row["consensus"]]
    for title, group, label in _settings(mixing, ["link", "hosts"]):
        series = []
        for row, *_ in grouped(group, lambda row: row.method):
            curve = row["consensus"]
            pairs = zip(curve["rounds"], curve["disagreement"], strict=False)
            start = curve["disagreement"][0] or math.inf
            points = [Point(rounds, max(value / start, 1e-4)) for rounds, value in pairs]
            series.append(Series(label(row), row["spec"], "curve", points))
        yield Panel(
            title, Axis("rounds", is_log=False), Axis("disagreement, relative to the start"), series
        )


def _recorded(rows: list[Row]) -> Iterator[tuple[str, list[Row]]]:
    for ranking in recorded.RecordedRanking.all_in([row for row in rows if row.is_recording]):
        yield describe(ranking.rows[0], recorded.SETTING), ranking.rows


def recorded_steps(rows: list[Row]) -> Iterator[Panel]:
    for title, group in _recorded(rows):
        bars = []
        for row in sorted(group, key=lambda row: row["median_s"]):
            point = Point(recordings.passes_s(row), row["median_s"], "", *row.quartiles_s)
            bars.append(Series(row["spec"], row["spec"], "bar", [point]))
        yield Panel(
            title, Axis("time not waiting", "s", False), Axis("step time", "s", False), bars
        )


def recorded_losses(rows: list[Row]) -> Iterator[Panel]:
    for title, group in _recorded(rows):
        series = []
        for row in group:
            known = [each for each in row["history"] if each.get("loss") is not None]
            points = [Point(each["seconds"], each["loss"]) for each in known]
            series += [Series(row["spec"], row["spec"], "curve", points)] * bool(points)
        if series:
            axes = Axis("training time", "s", False), Axis("training loss", is_log=False)
            yield Panel(title, *axes, series)
