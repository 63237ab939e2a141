"""The charts of training runs."""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from aggbench import specs
from aggbench.analysis import findings
from aggbench.analysis.advice import Advice
from aggbench.analysis.compare.entries import Entry
from aggbench.analysis.conditions import describe, grouped
from aggbench.analysis.costs import at_bandwidth
from aggbench.analysis.predict import to_target, to_target_output
from aggbench.analysis.predict.prediction import Scenario
from aggbench.analysis.report.panels import Axis, Panel, Point, Series
from aggbench.analysis.rows import Row
from aggbench.analysis.scaling import own_cluster
from aggbench.analysis.sources import Source
from aggbench.analysis.time_to_target import PLACE, Comparison, Runs
from aggbench.errors import InputError
from aggbench.units import format_seconds

_TASK = ("model", "dtype", "batch_size", "accumulation_steps", "lora_rank", "skew")
_WHERE = ("model", "world_size", "hosts", "link", "cluster")
_LOSS = Axis("validation loss", is_log=False)
_BANDWIDTHS = [1e7, 3e7, 1e8, 3e8, 1e9, 3e9, 1e10, 3e10, 1e11]
_HOSTS = (2, 4, 8, 16, 32, 64)


def _documents(sources: list[Source]) -> list[dict[str, Any]]:
    """Files of `train` with one task and target count as one. Of like runs, the last is kept."""
    merged: dict[object, dict[str, Any]] = {}
    for source in (each for each in sources if each.document["kind"] == "train"):
        document = source.document
        rows = [*map(Row, document["cases"])]
        # A task may draw other data for each seed, so those of the first stand for all.
        data = min(rows, key=lambda row: row["seed"] or 0)["data_sha256"] if rows else None
        for row in rows:
            task = row["base_steps"] or row["steps"], data, *row.pick(_TASK).values()
            key = source.name if "advice" in document else (task, document.get("target_loss"))
            runs = merged.setdefault(key, document | {"cases": {}})["cases"]
            runs[Entry([row]).key(), row["seed"]] = row.case
    return [each | {"cases": [*each["cases"].values()]} for each in merged.values()]


def _spread(x: float, losses: list[float]) -> Point:
    return Point(x, statistics.fmean(losses), "", min(losses), max(losses))


def _curve(runs: Runs, key: str) -> list[Point]:
    """The mean of the seeds that had one schedule, for as long as all of them ran."""
    rows = [row for row in runs.rows if row.ok and not row.escaped_the_link]
    rows = max(grouped(rows, ["steps"]), key=len, default=[])
    return [
        _spread(statistics.fmean(p[key] for p in seeds), [p["loss"] for p in seeds])
        for seeds in zip(*(row["curve"] for row in rows), strict=False)
        if all(p[key] for p in seeds)
    ]


def losses(key: str, x: Axis, sources: list[Source]) -> Iterator[Panel]:
    for document in _documents(sources):
        if "advice" in document and key != "step":  # Its own times and bytes are not the cluster's.
            continue
        for comparison in Comparison.all_in(document):
            curves = ((runs.rows[0]["spec"], _curve(runs, key)) for runs in comparison.best)
            if series := [Series(spec, spec, "curve", points) for spec, points in curves if points]:
                if target := list(comparison.target.values()):
                    xs = [point.x or 0 for each in series for point in each.points]
                    ends = [_spread(end, target) for end in (min(xs), max(xs))]
                    series.append(Series(f"target, {ends[0].y:.4g}", "", "target", ends))
                keys = _WHERE[: 2 if "advice" in document else None]
                yield Panel(describe(comparison.best[0].rows[0], keys), x, _LOSS, series)


def _final_losses(sweep: list[Runs], values: list[float]) -> list[Point]:
    return sorted(_spread(x, runs.finals("loss")) for x, runs in zip(values, sweep, strict=True))


def _swept(tuned: list[Runs]) -> Iterator[tuple[str, Series]]:
    """Each numeric option that is all that differs between some strategies, with their losses."""
    options = (runs.rows[0]["options"].items() for runs in tuned)
    for name in dict.fromkeys(k for each in options for k, v in each if type(v) in (int, float)):
        sweeps: dict[str, list[Runs]] = {}
        for runs in tuned:
            others = dict(runs.rows[0]["options"])
            if type(others.pop(name, None)) in (int, float):
                sweeps.setdefault(specs.compose(runs.rows[0]["strategy"], others), []).append(runs)
        for sweep in (each for each in sweeps.values() if each[1:]):
            points = _final_losses(sweep, [runs.rows[0]["options"][name] for runs in sweep])
            first = sweep[0].rows[0]
            same = {
                k: v
                for k, v in specs.parse(first["typed"] or first["spec"]).options.items()
                if k != name
            }
            yield (
                name,
                Series(specs.compose(first["strategy"], same), first["spec"], "points", points),
            )


def sweeps(sources: list[Source]) -> Iterator[Panel]:
    """Only runs of the usual length have final losses that compare."""
    for document in (each for each in _documents(sources) if "advice" not in each):
        whole = [r for r in map(Row, document["cases"]) if not r["base_steps"]]
        for rows in grouped(whole, PLACE):
            title, by_rate, tuned = describe(rows[0], [*_WHERE, "steps"]), [], []
            for alike in grouped(rows, ["spec"]):
                tried = [runs for runs in map(Runs, grouped(alike, ["lr"])) if runs.ok]
                tuned += sorted(tried, key=lambda runs: runs.loss)[:1]
                if tried[1:]:
                    points = _final_losses(tried, [runs.rows[0]["lr"] for runs in tried])
                    by_rate.append(Series(alike[0]["spec"], alike[0]["spec"], "points", points))
            plain = next((runs for runs in tuned if runs.rows[0].is_baseline), None)
            for name, series in _swept(tuned):
                ends, drawn = (series.points[0].x or 0, series.points[-1].x or 0), [series]
                if plain:
                    spec, level = plain.rows[0]["spec"], _final_losses([plain] * 2, [*ends])
                    drawn.append(Series(spec, spec, "target", level))
                yield Panel(
                    title, Axis(name, is_log=ends[0] > 0), replace(_LOSS, label="final loss"), drawn
                )
            if by_rate:
                yield Panel(
                    title, Axis("learning rate"), replace(_LOSS, label="final loss"), by_rate
                )


def _map_scenario(document: dict[str, Any]) -> Scenario:
    """The cluster of the advice or of the runs, with other numbers of hosts and other links."""
    if "advice" in document:
        scenario = Advice(document).scenario
    else:
        scenario = Scenario(clusters=[own_cluster(Row(document["cases"][0]))])
    (cluster,) = scenario.clusters
    slowest = min(1e8, cluster.between.bits_per_s if cluster.between else 1e8)
    return replace(
        scenario,
        world_sizes=[hosts * cluster.ranks_per_host for hosts in _HOSTS],
        clusters=[at_bandwidth(cluster, rate) for rate in _BANDWIDTHS if rate > slowest / 2.9],
    )


def winners(sources: list[Source]) -> Iterator[Panel]:
    for document in _documents(sources):
        if "advice" in document and Advice(document).recommended is None:
            continue
        scenario = _map_scenario(document)
        try:
            rankings = to_target.rankings(document, scenario, keeps_transport="advice" in document)
        except InputError:  # The file has no cost of a step.
            continue
        rates, cells = _BANDWIDTHS[-len(scenario.clusters) :], dict[str, list[Point]]()
        for ranking, rate in zip(rankings, rates * len(_HOSTS), strict=True):
            if best := ranking.recommended:
                speed = to_target_output.speedup(best, ranking.baseline)
                note = findings.times(speed) if speed and not best.row.is_baseline else ""
                hosts = ranking.world_size // ranking.cluster.ranks_per_host
                cells.setdefault(best.spec, []).append(Point(rate, hosts, note))
        first, sizes = (
            rankings[0],
            findings.listed(r.estimates[0].row["world_size"] for r in rankings),
        )
        if cells and len(first.estimates) > 1 and (plain := next(iter(first.costs.values()), None)):
            title = (
                f"Predicted for {plain.rows[0]['elements']:,} parameters, "
                f"{format_seconds(first.passes_s)} of compute a step and "
                f"{first.cluster.ranks_per_host} "
                f"rank{'s' * (first.cluster.ranks_per_host > 1)} on a host; "
                f"steps measured on {sizes} ranks"
            )
            if "advice" in document:
                (own,) = Advice(document).scenario.clusters
                title += f", of the shortlist for {own.in_words()}"
            series = [Series(spec, spec, "cell", points) for spec, points in cells.items()]
            yield Panel(title, Axis("bandwidth of a host's link", "bit/s"), Axis("hosts"), series)
