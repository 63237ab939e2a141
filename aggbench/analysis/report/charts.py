"""Which charts some results support, and their points."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from aggbench.analysis import conditions
from aggbench.analysis.conditions import describe, grouped
from aggbench.analysis.predict.forecast import Scenario, rank
from aggbench.analysis.report.panels import Axis, Panel, Point, Series
from aggbench.analysis.rows import CONDITIONS, Row
from aggbench.analysis.scaling import Scaling
from aggbench.analysis.time_to_target import Comparison
from aggbench.network import LOCAL, Link
from aggbench.units import format_rate

#: Errors below this are rounding, and are drawn at it.
ERROR_FLOOR = 1e-7

_BANDWIDTHS = [10 ** (7 + step / 8) for step in range(37)]
_THROUGHPUT = Axis("throughput", "B/s")


def _settings(
    rows: list[Row], apart_from: Iterable[str] = ()
) -> Iterator[tuple[str, list[Row], Callable[[Row], str]]]:
    """Each workload's title and rows, and how to label them. Layouts share a chart."""
    rows = [row for row in rows if not row.is_training]
    keys = [key for key in CONDITIONS if key not in ("layout", "bucket_mb", *apart_from)]
    named = {
        "model",
        "sample",
        "target",
        "world_size",
        "link",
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
                row["strategy"],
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


def errors(rows: list[Row]) -> Iterator[Panel]:
    # No link changes an error or a byte count.
    known = [row for row in without_sweeps(rows) if row["wire_bytes"] and row.error is not None]
    for title, group, label in _settings(known, ["link", "hosts"]):
        group = [alike[-1] for alike in grouped(group, lambda row: row.method)]
        series = []
        for sweep in grouped(group, ["strategy", "layout"]):
            first = sweep[0]
            points = [
                Point(r["wire_bytes"], max(r.error or 0, ERROR_FLOOR), r["spec"]) for r in sweep
            ]
            name = label(Row(first.case | {"spec": first["strategy"]}) if sweep[1:] else first)
            series.append(Series(name, first["strategy"], "points", sorted(points)))
        if len(group) > 1:
            sound = {row["spec"] for row in group if not row.flaw}
            front = pareto_front([p for each in series for p in each.points if p.note in sound])
            kind = (
                "accumulated error"
                if group[0]["accumulated_error"] is not None
                else "relative error"
            )
            axes = Axis("sent per step", "B"), Axis(kind)
            drawn = [Series("Pareto front", "", "front", front)] * bool(front)
            yield Panel(title, *axes, [*drawn, *series])


def _throughput(rows: list[Row], key: str, apart_from: list[str], x: Axis) -> Iterator[Panel]:
    for title, group, label in _settings([row for row in rows if not row.flaw], apart_from):
        if len({row[key] for row in group}) > 1:
            series = []
            for runs in grouped(group, lambda row: row.method):
                notes = ["oversubscribed" if row["oversubscribed"] else "" for row in runs]
                points = [Point(r[key], r.bytes_per_s, n) for r, n in zip(runs, notes, strict=True)]
                series.append(Series(label(runs[0]), runs[0]["strategy"], "points", sorted(points)))
            crowded = "; partly oversubscribed" * any(row["oversubscribed"] for row in group)
            yield Panel(title + crowded, x, _THROUGHPUT, series)


def sizes(rows: list[Row]) -> Iterator[Panel]:
    flat = [row for row in rows if row["size_bytes"]]
    return _throughput(flat, "size_bytes", ["model"], Axis("message size", "B"))


def ranks(rows: list[Row]) -> Iterator[Panel]:
    return _throughput(without_sweeps(rows), "world_size", ["world_size"], Axis("ranks"))


def bandwidths(rows: list[Row]) -> Iterator[Panel]:
    counted = [row for row in without_sweeps(rows) if row.is_counted and row["world_size"] > 1]
    for title, group, label in _settings(counted, ["link"]):
        runs = grouped(sorted(group, key=lambda row: row["link"] != LOCAL), lambda row: row.method)
        links = {row["link"]: link for row in group if (link := Link.parse(row["link"]))}
        for latency_s in sorted({link.latency_s for link in links.values()} or {0}):
            rates = sorted({*_BANDWIDTHS, *(link.bits_per_s for link in links.values())})
            series, crossings = [], []
            by_method = {alike[0].method: alike for alike in runs}
            for each in rank(
                [Scaling(r[:1]) for r in runs], Scenario(links=[Link(1e9, latency_s)])
            )[0]:
                name, strategy = label(each.row), each.row["strategy"]
                line = [Point(rate, each.cost.seconds(Link(rate, latency_s))) for rate in rates]
                seen = [
                    Point(link.bits_per_s, row["median_s"])
                    for row in by_method[each.row.method]
                    if (link := links.get(row["link"])) and link.latency_s == latency_s
                ]
                series += [
                    Series(name, strategy, "predicted", line),
                    Series(name, strategy, "emulated", seen),
                ]
                if (rate := each.against(each.exact).bits_per_s) and rates[0] <= rate <= rates[-1]:
                    point = Point(rate, each.cost.seconds(Link(rate, latency_s)), format_rate(rate))
                    crossings.append(Series(name, strategy, "break-even", [point]))
            latency = f", latency {latency_s * 1e3:.3g} ms" if latency_s else ""
            drawn = [each for each in series + crossings if each.points]
            yield Panel(title + latency, Axis("bandwidth", "bit/s"), Axis("step time", "s"), drawn)


def _losses(key: str, x: Axis, rows: list[Row]) -> Iterator[Panel]:
    for group in grouped(
        (row for row in rows if row.is_training), ["model", "steps", "batch_size", "skew"]
    ):
        for comparison in Comparison.all_in({"cases": [row.case for row in group]}):
            series = []
            for runs in comparison.best:
                steps = zip(*(row["curve"] for row in runs.rows), strict=False)
                points = [
                    Point(
                        statistics.fmean(p[key] for p in seeds),
                        statistics.fmean(losses),
                        "",
                        min(losses),
                        max(losses),
                    )
                    for seeds in steps
                    if all(p[key] for p in seeds) and (losses := [p["loss"] for p in seeds])
                ]
                series += [
                    Series(runs.rows[0]["spec"], runs.rows[0]["strategy"], "curve", points)
                ] * bool(points)
            if series:
                title = describe(
                    comparison.best[0].rows[0], ["model", "world_size", "hosts", "link"]
                )
                yield Panel(title, x, Axis("validation loss", is_log=False), series)


def consensus(rows: list[Row]) -> Iterator[Panel]:
    mixing = [row for row in without_sweeps(rows) if not row.is_training and row["consensus"]]
    for title, group, label in _settings(mixing, ["link", "hosts"]):
        series = []
        for row, *_ in grouped(group, lambda row: row.method):
            curve = row["consensus"]
            pairs = zip(curve["rounds"], curve["disagreement"], strict=False)
            start = curve["disagreement"][0] or math.inf
            points = [Point(rounds, max(value / start, 1e-4)) for rounds, value in pairs]
            series.append(Series(label(row), row["strategy"], "curve", points))
        yield Panel(
            title, Axis("rounds", is_log=False), Axis("disagreement, relative to the start"), series
        )


@dataclass(frozen=True)
class Maker:
    """`panels(rows)` takes the rows that succeeded. `needs` says what to run if there are none."""

    heading: str
    caption: str
    needs: str
    panels: Callable[[list[Row]], Iterator[Panel]]


MAKERS = {
    "time": Maker(
        "Time per step",
        "The median on the slowest rank. The whisker spans the middle half of the samples.",
        "aggbench run",
        times,
    ),
    "error": Maker(
        "Error against bytes",
        "Lower and further left is better. A sweep is one curve. Exact results are drawn at 1e-7.",
        "aggbench run with two strategies or more",
        errors,
    ),
    "bandwidth": Maker(
        "Step time against bandwidth",
        "Dashed lines are predicted, and solid marks were measured on an emulated link. A ring "
        "marks the predicted break-even against allreduce, and the legend gives its bandwidth.",
        "aggbench run on two ranks or more",
        bandwidths,
    ),
    "size": Maker(
        "Throughput against message size",
        "Uncompressed bytes over the time of a step.",
        "aggbench run --size 4KiB..64MiB",
        sizes,
    ),
    "ranks": Maker(
        "Throughput against ranks",
        "One rank's uncompressed bytes over the time of a step.",
        "aggbench run with more than one --world-size",
        ranks,
    ),
    "loss-time": Maker(
        "Loss against time",
        "From the first evaluation after the start. A band spans the seeds.",
        "aggbench train",
        partial(_losses, "seconds", Axis("training time", "s")),
    ),
    "loss-bytes": Maker(
        "Loss against bytes",
        "What the busiest rank has sent so far. A band spans the seeds.",
        "aggbench train",
        partial(_losses, "wire_bytes", Axis("sent", "B")),
    ),
    "consensus": Maker(
        "Disagreement against gossip rounds",
        "With no training between the rounds. Anything below 1e-4 is drawn at that.",
        "aggbench run --strategy gossip",
        consensus,
    ),
}
