"""From the runs in a file to each strategy's time in the user's own circumstances."""

from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from aggbench.analysis.conditions import grouped
from aggbench.analysis.costs import BreakEven, Cost
from aggbench.analysis.rows import ITEM_BYTES, Row, rows_of
from aggbench.analysis.scaling import Scaling
from aggbench.errors import InputError
from aggbench.network import LOCAL, Link, load

#: What strategies must share to be ranked together.
WORKLOAD = ("model", "sample", "target", "op", "dtype", "kernels", "device", "backend")

_BACKWARD_SHARE = 2 / 3


@dataclass(frozen=True)
class Scenario:
    """`step_time_s` is the forward and backward pass. With no sizes, the file's own are used."""

    world_sizes: list[int] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    ranks_per_host: int = 1
    step_time_s: float | None = None
    compute_scale: float = 1.0
    max_error: float | None = None


@dataclass(frozen=True)
class Prediction:
    """One strategy at one size on one link. `exact` and `half` are the all-reduces to beat."""

    scaling: Scaling
    world_size: int
    link: Link
    scenario: Scenario
    cost: Cost
    exact: Cost
    half: Cost

    @property
    def row(self) -> Row:
        return self.scaling.rows[0]

    @property
    def step_s(self) -> float:
        return self.cost.seconds(self.link)

    @property
    def comm_s(self) -> float:
        """Also the step's time if encoding and decoding were free."""
        return self.link.seconds(self.cost.load)

    @property
    def speedup(self) -> float | None:
        return self.exact.seconds(self.link) / self.step_s if self.step_s else None

    def against(self, other: Cost) -> BreakEven:
        return self.cost.break_even(other, self.link.latency_s)

    @property
    def plain(self) -> "Prediction":
        """All-reduce in its place."""
        return replace(self, cost=self.exact)

    def total_s(self, overlapped: bool) -> float:
        """With the forward and backward pass. Only traffic overlaps, and only that of gradients."""
        passes_s = self.scenario.step_time_s or 0
        overlap_s = _BACKWARD_SHARE * passes_s * (overlapped and self.row["target"] == "grads")
        return passes_s + self.cost.compute_s + max(0, self.comm_s - overlap_s)

    def total_speedup(self, overlapped: bool) -> float:
        return self.plain.total_s(overlapped) / self.total_s(overlapped)

    @property
    def error(self) -> float | None:
        """As measured at this size. That of an exact strategy is rounding, which counts as 0."""
        for row in self.scaling.rows:
            if row["world_size"] == self.world_size:
                return row.error
        return 0.0 if self.scaling.is_exact else None

    @property
    def error_elsewhere(self) -> float | None:
        """The worst that was measured, if that is any guide to other sizes."""
        errors = [row.error for row in self.scaling.rows]
        disagrees = any((row["disagreement"] or 0) > 1e-4 for row in self.scaling.rows)
        if self.scaling.mixes_with_neighbors or disagrees or None in errors:
            return None
        return max(error or 0 for error in errors)

    @property
    def best_known_error(self) -> float | None:
        return self.error_elsewhere if self.error is None else self.error

    @property
    def is_candidate(self) -> bool:
        error, limit = self.best_known_error, self.scenario.max_error
        if self.world_size in self.scaling.failed_sizes:
            return False
        return self.row.is_baseline or (error is not None and (limit is None or error <= limit))


def _by_size(rows: list[Row]) -> list[Row]:
    """A run over an emulated link has the same calls and work, but a local one is preferred."""
    ordered = sorted(rows, key=lambda row: row["link"] == LOCAL)
    return list({row["world_size"]: row for row in ordered}.values())


def _case_key(row: Row) -> tuple[Any, ...]:
    return row.method, row["model"], row["target"], row["dtype"]


def scalings(document: dict[str, Any], timed: dict[str, Any] | None = None) -> list[list[Scaling]]:
    """The strategies of each workload that can be predicted."""
    measured = rows_of(document)
    usable = [row for row in measured if row.is_counted and row["world_size"] > 1]
    timed_rows: dict[object, list[Row]] = {}
    if timed is not None:
        known = [row for row in rows_of(timed) if row.ok and row["compute_s"] is not None]
        timed_rows = {_case_key(rows[0]): _by_size(rows) for rows in grouped(known, _case_key)}
        usable = [row for row in usable if _case_key(row) in timed_rows]
    failures = [row for row in measured if row["status"] == "failed"]

    def scaling(rows: list[Row]) -> Scaling:
        failed = {row["world_size"] for row in failures if _case_key(row) == _case_key(rows[0])}
        failed -= {row["world_size"] for row in rows}
        return Scaling(_by_size(rows), timed_rows.get(_case_key(rows[0])), frozenset(failed))

    workloads = grouped(usable, WORKLOAD)
    return [[*map(scaling, grouped(rows, lambda row: row.method))] for rows in workloads]


def _references(costs: list[tuple[Row, Cost]], size: int, ranks_per_host: int) -> tuple[Cost, Cost]:
    """The best all-reduce and 16-bit all-reduce. One that was not run is worked out."""
    row = costs[0][0]
    itemsize, cheapest = (
        ITEM_BYTES[row["dtype"]],
        sorted(costs, key=lambda c: (c[1].load.hops, c[1].compute_s)),
    )
    whole = load("all_reduce", row["elements"] * itemsize, size - 1, ranks_per_host)
    exact = next((cost for each, cost in cheapest if each.is_baseline), Cost(0, whole))
    halved = replace(exact, load=replace(exact.load, bytes=exact.load.bytes * 2 / itemsize))
    halves = (cost for each, cost in cheapest if each.is_half and itemsize > 2)
    return exact, next(halves, halved)


def rank(strategies: list[Scaling], scenario: Scenario) -> list[list[Prediction]]:
    """A ranking, fastest first, for each size and link."""
    measured = sorted({row["world_size"] for each in strategies for row in each.rows})
    rankings = []
    for size, link in product(dict.fromkeys(scenario.world_sizes or measured), scenario.links):
        raw = [each.cost(size, scenario.ranks_per_host) for each in strategies]
        costs = [replace(c, compute_s=c.compute_s * scenario.compute_scale) for c in raw]
        pairs = list(zip(strategies, costs, strict=True))
        rivals = _references([(s.rows[0], c) for s, c in pairs], size, scenario.ranks_per_host)
        found = [Prediction(each, size, link, scenario, cost, *rivals) for each, cost in pairs]
        rankings.append(sorted(found, key=lambda prediction: prediction.step_s))
    return rankings


def forecast(
    document: dict[str, Any], scenario: Scenario, timed: dict[str, Any] | None = None
) -> list[list[Prediction]]:
    """The rankings of all workloads. `timed` is a result to take compute times from."""
    if document["kind"] != "run" or (timed and timed["kind"] != "run"):
        raise InputError("predict needs the result of aggbench run, and this is one of train")
    if not (found := scalings(document, timed)):
        raise InputError(
            "the two files have no strategy, model, layout and dtype in common: run the same ones"
            if scalings(document)
            else "the file has no case that succeeded on two ranks or more with its bytes counted: "
            "make one with aggbench run --world-size 2"
        )
    return [ranking for strategies in found for ranking in rank(strategies, scenario)]
