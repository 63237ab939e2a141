"""One strategy's cost and error on any cluster, from the runs of it that a file has."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property

from aggbench.analysis import carrying, compute
from aggbench.analysis.carrying import NotCarriedError
from aggbench.analysis.costs import Cost
from aggbench.analysis.flows import OTHER, WORLD, Traffic
from aggbench.analysis.measured import Measured
from aggbench.analysis.rows import Row
from aggbench.network import Cluster

# The replay of a longer trace takes seconds, and the sum of plain flows gives the same.
_MOST_REPLAYED_CALLS = 20_000


@dataclass(frozen=True)
class Carried:
    """A strategy on some cluster: its cost, the runs behind that, and what is taken on trust."""

    cost: Cost
    traffic: Traffic
    run: Measured
    timed: Measured
    assumptions: list[str]
    is_guess: bool


def _nearest(runs: list[Measured], size: int, cluster: Cluster) -> list[Measured]:
    """The runs, with those first that say most about this size on this cluster."""

    def distance(run: Measured) -> tuple[float, ...]:
        emulated = run.row.emulated_on
        return (
            not run.is_of(size, cluster.ranks_per_host),
            run.is_hierarchical and run.workers == 1,
            run.is_hierarchical and (run.host_size == 1) != (cluster.ranks_per_host == 1),
            abs(math.log(run.size / size)),
            -run.size,
            # A rank that has waited for a link computes with cold caches, as it will there.
            emulated is None or replace(emulated, seed=cluster.seed) != cluster,
            bool(emulated and emulated.stragglers),
            run.ranks_per_host != cluster.ranks_per_host and run.ranks_per_host != run.size,
            emulated is not None,
        )

    return sorted(runs, key=distance)


def _is_worth_replaying(run: Measured) -> bool:
    patterns = run.trace.patterns if run.trace else ()
    calls = sum(len(calls) for pattern in patterns for calls in pattern.calls.values())
    is_plain = all(f.group != OTHER and (f.kind != "send" or run.topology) for f in run.flows)
    return calls <= _MOST_REPLAYED_CALLS or not is_plain


@dataclass(frozen=True)
class Scaling:
    """One strategy on one workload. `rows` are its counted runs.

    `timed` are runs whose compute time is to be used instead, such as those on a GPU.
    """

    rows: list[Row]
    timed: list[Row] | None = None
    failed_sizes: frozenset[int] = frozenset()

    @cached_property
    def runs(self) -> list[Measured]:
        return [*map(Measured, self.rows)]

    def _decoded_in(self, run: Measured) -> float:
        """One rank alone has no traffic to go by, and yet it decodes its own message."""
        if run.size > 1 and run.row.is_counted:
            return run.traffic.decoded_bytes
        other = self.runs[0]
        flows = carrying.expected(other, run.workers, run.host_size)
        return Traffic(tuple(flows), run.size, run.host_size).decoded_bytes

    def _timed_runs(self, size: int, cluster: Cluster) -> list[Measured]:
        """One for each size, the nearest first.

        Ranks that shared cores are used only if there are no others, or for their own cluster.
        """
        runs = _nearest([*map(Measured, self.timed)] if self.timed else self.runs, size, cluster)
        if runs[0].is_of(size, cluster.ranks_per_host) and runs[0].row.emulated_on == cluster:
            return runs[:1]
        # On one host, `hierarchical` encodes nothing.
        runs = [
            run for run in runs if not (run.is_hierarchical and run.workers == 1 < size)
        ] or runs
        runs = [run for run in runs if not run.row["oversubscribed"]] or runs
        return [runs[0], *(run for run in runs if run.size != runs[0].size)]

    def on(self, size: int, cluster: Cluster) -> Carried:
        """A trace is replayed where it holds as it is, and otherwise carried.

        Raises:
            NotCarriedError: if the runs do not show what it would send there.
        """
        runs = _nearest(self.runs, size, cluster)
        base, timed = runs[0], self._timed_runs(size, cluster)
        traffic, assumed = carrying.carry(runs, size, cluster)
        send = cache(traffic.send)
        if base.replay and base.is_of(size, cluster.ranks_per_host) and _is_worth_replaying(base):
            send, assumed = cache(base.replay), []
            is_regrouped = base.ranks_per_host != min(size, cluster.ranks_per_host)
            has_subgroups = any(flow.group != WORLD for flow in base.flows)
            if is_regrouped and has_subgroups and not base.is_hierarchical:
                assumed.append("its subgroups do not depend on where the hosts are")
        if base.is_hierarchical and timed[0].workers == 1 < size // traffic.host_size:
            raise NotCarriedError("its compute time is from one host, where it encodes nothing")
        if traffic.decoded_bytes > 1.2 * self._decoded_in(timed[0]):
            part = "the time after a gather or a receive"
            part = "half the compute time" if timed[0].row["decode_s"] is None else part
            assumed.append(f"{part} grows with the bytes received")
        time = compute.carried(timed, self._decoded_in, traffic)
        is_guess = carrying.is_guess(runs, size)
        pipelined = (timed[0].row["pipelined_s"] or 0) / (timed[0].row["compute_s"] or math.inf)
        cost = Cost(cluster, time, send, pipelined, traffic.hidden_s)
        return Carried(cost, traffic, base, timed[0], assumed, is_guess)

    @cached_property
    def mixes_with_neighbors(self) -> bool:
        """Whether its error depends on a graph, which a small group says nothing about."""
        return any(flow.kind == "send" for run in self.runs for flow in run.flows)

    @property
    def is_exact(self) -> bool:
        """At any size. A run fails if that claim is false, but three ranks are all neighbours."""
        claims = self.rows[0].is_baseline or "exact" in (self.rows[0]["claims"] or ())
        largest = max(run.workers for run in self.runs)
        return claims and (not self.mixes_with_neighbors or largest > 3)

    @property
    def error_elsewhere(self) -> float | None:
        """The worst that was measured, if that is any guide to other sizes."""
        errors = [row.error for row in self.rows]
        disagrees = any((row["disagreement"] or 0) > 1e-4 for row in self.rows)
        if self.mixes_with_neighbors or disagrees or None in errors:
            return None
        return max(error or 0 for error in errors)


def transport_of(row: Row) -> str:
    """What carries a case's calls between real hosts, or the rings that an old file assumed."""
    if row["device"] == "cuda":
        return "nccl"
    if row.emulated_on:
        return row.emulated_on.transport
    return "ring" if not row["trace"] else "gloo" if row["backend"] == "gloo" else "shm"


def own_cluster(row: Row) -> Cluster:
    """The cluster that a case ran on. The ranks of a local run count as a host each."""
    ranks_per_host = -(-row["world_size"] // row["hosts"]) if (row["hosts"] or 1) > 1 else 1
    cluster = row.emulated_on or Cluster(None, ranks_per_host)
    return replace(cluster, transport=transport_of(row)) if cluster.is_free else cluster


def measured_cost(row: Row, cluster: Cluster) -> Cost | None:
    """At the row's own world size, if its calls were counted and hold on that cluster."""
    with suppress(NotCarriedError):
        if row.is_counted:
            cost = Scaling([row]).on(row["world_size"], cluster).cost
            return replace(cost, compute=cost.compute * cluster.slowest(row["world_size"]))
    return None
