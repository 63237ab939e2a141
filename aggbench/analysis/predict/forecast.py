"""From the runs in a file to each strategy's time in the user's own circumstances."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from typing import Any

from aggbench.analysis import compute
from aggbench.analysis.carrying import NotCarriedError
from aggbench.analysis.conditions import grouped
from aggbench.analysis.costs import Cost, Time
from aggbench.analysis.flows import ACROSS, HOST, WORLD, Flow, Traffic
from aggbench.analysis.measured import Measured
from aggbench.analysis.predict.prediction import Prediction, Scenario, Step
from aggbench.analysis.rows import ALL_RANKS, ITEM_BYTES, Row, rows_of
from aggbench.analysis.scaling import Scaling, transport_of
from aggbench.errors import InputError
from aggbench.network import Cluster, wire_bytes

#: What strategies must share to be ranked together.
WORKLOAD = ("model", "sample", "target", "op", "dtype", "kernels", "device", "backend", "shards")


def plain_allreduce(size_bytes: float, world_size: int, cluster: Cluster) -> Cost:
    """One call, with no time for copying."""
    return Cost(
        cluster, Time(), cache(Traffic((Flow("all_reduce", size_bytes, 1),), world_size).send)
    )


def _exposed(run: Measured, traffic: Traffic, cluster: Cluster) -> float:
    """The share of the traffic's time that is not deferred. That within a host never is."""
    between = [flow for flow in run.flows if flow.group != HOST]
    sent = sum(
        wire_bytes(f.kind, f.bytes, 1 if f.kind == "send" else run.workers - 1) * f.times
        for f in between
    )
    deferred = min(1, run.row["deferred_bytes"] / sent) if sent else 0
    beyond = replace(traffic, flows=tuple(f for f in traffic.flows if f.group != HOST))
    beyond_s, all_s = beyond.send(cluster).seconds, traffic.send(cluster).seconds
    return float(1 - deferred * beyond_s / all_s) if all_s else 1


def predict(scaling: Scaling, size: int, cluster: Cluster, scenario: Scenario) -> Prediction:
    """One strategy's prediction. It raises `NotCarriedError` if there is none."""
    carried = scaling.on(size, cluster)
    row, time, traffic = carried.run.row, carried.cost.compute, carried.traffic
    on_cpu = carried.timed.row["device"] == "cpu"
    if gpu_bytes_per_s := scenario.gpu_bytes_per_s if on_cpu else None:
        time = compute.on_gpu(time, carried.timed, traffic, gpu_bytes_per_s)
    time *= scenario.compute_scale * cluster.slowest(size, row["period"])
    cost = replace(carried.cost, compute=time)
    step = Step.of_allreduce(cost, row, size, scenario.step_time_s or 0)

    # A host's ranks meet in every step, and the others once in a period, if they are neighbours.
    met = size
    if row["consensus"] and traffic.send_rounds:
        degree = sum(f.times for f in traffic.flows if f.kind == "send") / traffic.send_rounds
        met = min(size, traffic.host_size * (1 + round(degree)))
    slowdown = max(cluster.slowest(traffic.host_size), cluster.slowest(met, row["period"]))
    step = replace(step, slowdown=slowdown, cover=step.cover * scenario.overlap)
    if row["deferred_bytes"] and row["deferred_steps"]:
        exposed = _exposed(carried.run, traffic, cluster)
        step = replace(step, cover=row["deferred_steps"], exposed=exposed)
    return Prediction(scaling, carried, step, scenario, gpu_bytes_per_s is not None)


@dataclass(frozen=True)
class Ranking:
    """The strategies of one workload at one size on one cluster."""

    strategies: list[Scaling]
    world_size: int
    cluster: Cluster
    scenario: Scenario

    @property
    def row(self) -> Row:
        """One that stands for the workload."""
        return self.strategies[0].rows[0]

    @cached_property
    def _outcomes(self) -> tuple[list[Prediction], list[tuple[Row, str]]]:
        found, refused = [], []
        for each in self.strategies:
            try:
                found.append(predict(each, self.world_size, self.cluster, self.scenario))
            except NotCarriedError as error:
                refused.append((each.rows[0], str(error)))
        return sorted(found, key=lambda p: (bool(p.row.flaw), p.step.total.seconds)), refused

    @property
    def predictions(self) -> list[Prediction]:
        """The fastest end to end comes first, and those that cannot win come last."""
        return self._outcomes[0]

    @property
    def refused(self) -> list[tuple[Row, str]]:
        """The strategies that get no number, and why."""
        return self._outcomes[1]

    def _worked_out(self, itemsize: int, time: Time) -> Step:
        """An all-reduce that was not run. The ranks agree before it, if they do in the runs."""
        seen = (flow for each in self.strategies for flow in each.runs[0].flows)
        control = [f for f in seen if f.kind == "all_reduce" and f.bytes <= self.row.control_bytes]
        sizes = [self.row["elements"] * itemsize, *(flow.bytes for flow in control[:1])]
        flows = tuple(Flow("all_reduce", size, 1) for size in sizes)
        traffic = self._sharded(sizes[0]) if self.row["shards"] else Traffic(flows, self.world_size)
        cost = Cost(self.cluster, time, cache(traffic.send))
        return Step.of_allreduce(cost, self.row, self.world_size, self.scenario.step_time_s or 0)

    def _sharded(self, gradient_bytes: float) -> Traffic:
        """FSDP2's own calls, with gradients of that size between replicas, or in the only one."""
        size, whole = self.world_size, self.row.model_bytes
        if self.row["shards"] == ALL_RANKS:
            gather = Flow("all_gather", whole / size, 2, WORLD)
            return Traffic((gather, Flow("reduce_scatter", gradient_bytes, 1, WORLD)), size)
        shards = min(
            size, self.strategies[0].runs[0].host_size_on(size, self.cluster.ranks_per_host)
        )
        within = Flow("all_gather", whole / shards, 2, HOST), Flow("reduce_scatter", whole, 1, HOST)
        return Traffic(
            (*within, Flow("all_reduce", gradient_bytes / shards, 1, ACROSS)), size, shards
        )

    @cached_property
    def exact(self) -> Step:
        """The best all-reduce. If none was run, it is worked out."""
        measured = (each.step for each in self.predictions if each.row.is_baseline)
        return next(measured, None) or self._worked_out(ITEM_BYTES[self.row["dtype"]], Time())

    @cached_property
    def half(self) -> Step:
        """The best 16-bit all-reduce, likewise."""
        if ITEM_BYTES[self.row["dtype"]] == 2:
            return self.exact
        measured = (each.step for each in self.predictions if each.row.is_half)
        return next(measured, None) or self._worked_out(2, self.exact.cost.compute)

    def allreduce_on(self, size: int) -> Step:
        """All-reduce on so many of the same cluster's ranks."""
        plain = [each for each in self.strategies if each.rows[0].is_baseline]
        return replace(self, strategies=plain or self.strategies[:1], world_size=size).exact


def _case_key(row: Row) -> tuple[Any, ...]:
    return row.method, row["model"], row["target"], row["dtype"]


def between_hosts(flat: Row, hierarchical: dict[str, Any]) -> Row:
    """A run of a strategy makes the calls that `hierarchical` makes with one rank on each host.

    `hierarchical` has the keys `strategy`, `options` and `spec`.
    """
    trace = flat["trace"] | {"hosts": [*range(flat["world_size"])]}
    return Row(flat.case | hierarchical | {"stands_in": flat["spec"], "trace": trace})


def _in_place_of_one_host(rows: list[Row], everything: list[Row]) -> list[Row]:
    """On one host `hierarchical` shows nothing, but a run of its `between` alone stands in."""
    first = rows[0]
    if first["strategy"] != "hierarchical" or any(Measured(row).workers > 1 for row in rows):
        return []
    between, alike = str(first["options"].get("between")), [*WORKLOAD, "layout", "bucket_mb"]
    return [
        between_hosts(row, first.pick(["strategy", "options", "spec"]))
        for row in everything
        if row["trace"] and row["spec"] == between and row.pick(alike) == first.pick(alike)
        if first["options"].get("ranks_per_host") is None
    ]


def scalings(document: dict[str, Any], timed: dict[str, Any] | None = None) -> list[list[Scaling]]:
    """The strategies of each workload that can be predicted."""
    measured = rows_of(document)
    usable = [row for row in measured if row.is_counted and row["world_size"] > 1]
    timed_rows: dict[object, list[Row]] = {}
    if timed is not None:
        known = [row for row in rows_of(timed) if row.ok and row["compute_s"] is not None]
        timed_rows = {_case_key(rows[0]): rows for rows in grouped(known, _case_key)}
        usable = [row for row in usable if _case_key(row) in timed_rows]
    failures = [row for row in measured if row["status"] == "failed"]

    def scaling(rows: list[Row]) -> Scaling:
        failed = {row["world_size"] for row in failures if _case_key(row) == _case_key(rows[0])}
        failed -= {row["world_size"] for row in rows}
        rows = rows + _in_place_of_one_host(rows, usable)
        return Scaling(rows, timed_rows.get(_case_key(rows[0])), frozenset(failed))

    workloads = grouped(usable, WORKLOAD)
    return [[*map(scaling, grouped(rows, lambda row: row.method))] for rows in workloads]


def _require_some(document: dict[str, Any], timed: dict[str, Any] | None) -> list[list[Scaling]]:
    if found := scalings(document, timed):
        return found
    raise InputError(
        "the two files have no strategy, model, layout and dtype in common: run the same ones"
        if scalings(document)
        else "the file has no case that succeeded on two ranks or more with its bytes counted: "
        "make one with aggbench run --world-size 2"
    )


def transport_for(strategies: list[Scaling], scenario: Scenario) -> str:
    """The one that suits the runs, for a cluster that names none."""
    timed = [row for each in strategies for row in each.timed or ()]
    if scenario.gpu_bytes_per_s or any(row["device"] == "cuda" for row in timed):
        return "nccl"
    rows = [row for each in strategies for row in each.rows]
    return transport_of(max(rows, key=lambda row: row.is_emulated))


def forecast(
    document: dict[str, Any],
    scenario: Scenario,
    timed: dict[str, Any] | None = None,
    keeps_transport: bool = True,
) -> list[Ranking]:
    """The rankings of all workloads, for each size and cluster.

    Args:
        timed: a result to take compute times from.
        keeps_transport: if false, the clusters get the transport that suits each workload's runs.
    """
    rankings = []
    for strategies in _require_some(document, timed):
        sizes = sorted({row["world_size"] for each in strategies for row in each.rows})
        clusters = scenario.clusters
        if not keeps_transport:
            transport = transport_for(strategies, scenario)
            clusters = [replace(cluster, transport=transport) for cluster in clusters]
        for size, cluster in product(dict.fromkeys(scenario.world_sizes or sizes), clusters):
            cluster.require_joins(size)
            rankings.append(Ranking(strategies, size, cluster, scenario))
    return rankings
