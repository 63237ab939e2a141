"""One strategy's predicted step on one cluster, alone and in a training loop."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

from aggbench.analysis.costs import BreakEven, Cost, Time
from aggbench.analysis.rows import Row
from aggbench.analysis.scaling import Carried, Scaling
from aggbench.network import Cluster

#: A strategy must be so much quicker than all-reduce to be worth a change.
LEAD = 1.1
#: The share of a step for which a GPU counts as kept busy.
BUSY = 0.9

RANDOM_NUMBERS = "since the error was measured on random numbers"

BACKWARD_SHARE = 2 / 3
DDP_BUCKET_MB = 25


@dataclass(frozen=True)
class Scenario:
    """What to predict for. With no sizes, the file's own are used.

    Attributes:
        step_time_s: the forward and backward pass.
        gpu_bytes_per_s: the memory bandwidth of a GPU, for which compute times are estimated.
        overlap: the share of the backward passes during which gradients can leave. Under DDP,
            that is the last of a step.
    """

    world_sizes: list[int] = field(default_factory=list)
    clusters: list[Cluster] = field(default_factory=list)
    step_time_s: float | None = None
    compute_scale: float = 1.0
    max_error: float | None = None
    gpu_bytes_per_s: float | None = None
    overlap: float = 1


def last_bucket_share(model_bytes: float, bucket_mb: float | None = None) -> float:
    """The share of the gradients that leaves only after the backward pass."""
    return min(1, (bucket_mb or DDP_BUCKET_MB) * 2**20 / max(1, model_bytes))


@dataclass(frozen=True)
class Step:
    """A training step: the passes on `size` ranks, and then the aggregation.

    Attributes:
        passes_s: the forward and backward pass, on a rank that is no straggler.
        slowdown: how much longer the passes take on the last of the ranks that wait for each other.
        cover: the share of the passes that traffic can hide behind.
        exposed: the share of the traffic that comes too late for that.
    """

    cost: Cost
    passes_s: float = 0
    slowdown: float = 1
    cover: float = 0
    exposed: float = 0

    @classmethod
    def of_allreduce(cls, cost: Cost, row: Row, size: int, passes_s: float) -> "Step":
        """Gradients leave during the backward pass, except for DDP's last bucket."""
        cover = BACKWARD_SHARE * (row["target"] == "grads")
        exposed = last_bucket_share(row.model_bytes, row["bucket_mb"])
        return cls(cost, passes_s, cost.cluster.slowest(size), cover, exposed)

    @property
    def serial_s(self) -> float:
        return self.passes_s * self.slowdown + self.cost.seconds

    @property
    def _in_whole_buckets(self) -> Cost:
        """Traffic that overlaps the passes is not pipelined as well."""
        return replace(self.cost, pipelined=0) if self.cover else self.cost

    @cached_property
    def total(self) -> Time:
        """End to end. Only traffic overlaps, since encoding needs the device too."""
        hidden_s = self.cover * self.passes_s
        comm = (self._in_whole_buckets if hidden_s else self.cost).comm
        left = Time(
            max(self.exposed * comm.seconds, comm.seconds - hidden_s),
            # The last of several buckets may be nearly empty.
            max(math.floor(self.exposed) * comm.low_s, comm.low_s - hidden_s),
            max(self.exposed * comm.high_s, comm.high_s - hidden_s),
        )
        return Time(1, 1, 1) * (self.passes_s * self.slowdown) + self.cost.compute + left

    @property
    def free_encoding(self) -> "Step":
        return replace(self, cost=self.cost.free_encoding)

    @property
    def without_overlap(self) -> "Step":
        return replace(self, cover=0)

    @property
    def with_small_buckets(self) -> "Step":
        return replace(self, exposed=0)

    @property
    def busy(self) -> float:
        """The share of the step that a mean rank spends on its passes."""
        return self.passes_s * self.cost.cluster.slowest(1) / self.total.seconds

    @property
    def _spare(self) -> float:
        """The share of the passes that may be lost to aggregating, while GPUs stay `BUSY`."""
        return self.cost.cluster.slowest(1) / BUSY - self.slowdown

    @cached_property
    def busy_bandwidth(self) -> BreakEven:
        """The bandwidths between hosts that keep the GPUs `BUSY`."""
        spare_s = self._spare * self.passes_s - self.cost.compute.seconds
        if spare_s < 0:
            return BreakEven("never")
        last_bucket_s = spare_s / self.exposed if self.exposed else math.inf
        most_s = min(last_bucket_s, spare_s + self.cover * self.passes_s)
        return self._in_whole_buckets.bandwidth_for(most_s)

    @property
    def busy_passes_s(self) -> float | None:
        """The shortest passes that keep the GPUs `BUSY` on these links."""
        if self._spare <= 0:
            return None
        unhidden_s = self.cost.compute.seconds + self.exposed * self._in_whole_buckets.comm.seconds
        all_s = self._in_whole_buckets.seconds
        return max(unhidden_s / self._spare, all_s / (self._spare + self.cover))

    def passes_to_halve(self, other: "Step") -> float:
        """The time of the passes below which this step takes over twice as long as the other."""
        low_s, high_s = 0.0, self.cost.seconds / (2 * other.slowdown - self.slowdown)
        for _ in range(30):
            middle_s = (low_s + high_s) / 2
            ours, theirs = (replace(each, passes_s=middle_s).total for each in (self, other))
            is_slower = ours.seconds > 2 * theirs.seconds
            low_s, high_s = (middle_s, high_s) if is_slower else (low_s, middle_s)
        return low_s


@dataclass(frozen=True)
class Prediction:
    """One strategy at one size on one cluster."""

    scaling: Scaling
    carried: Carried
    step: Step
    scenario: Scenario
    is_estimated: bool = False

    @property
    def row(self) -> Row:
        return self.carried.run.row

    @property
    def world_size(self) -> int:
        return self.carried.traffic.size

    @property
    def cost(self) -> Cost:
        return self.step.cost

    @property
    def error(self) -> float | None:
        """As measured on these ranks. That of an exact strategy is rounding, which counts as 0."""
        if self.carried.run.is_of(self.world_size, self.cost.cluster.ranks_per_host):
            return self.row.error
        return 0.0 if self.scaling.is_exact else None

    @property
    def best_known_error(self) -> float | None:
        return self.scaling.error_elsewhere if self.error is None else self.error

    @property
    def objection(self) -> str | None:
        """Why it may not be recommended, as the end of a sentence."""
        error, limit = self.best_known_error, self.scenario.max_error
        if self.world_size in self.scaling.failed_sizes:
            return f"since the run on {self.world_size:,} ranks failed"
        if self.row.is_baseline:
            return None
        if self.row.flaw:
            return f"since {self.row.flaw}"
        if self.row["synthetic"] and not self.scaling.is_exact:
            return RANDOM_NUMBERS
        if error is None:
            return f"since the error on {self.world_size:,} ranks is unknown"
        return None if limit is None or error <= limit else "for a measured error above --max-error"
