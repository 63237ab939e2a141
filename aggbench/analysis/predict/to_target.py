"""The time to a loss on any cluster: the steps that were measured, times a predicted step."""

import math
import statistics
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

from aggbench.analysis import compute
from aggbench.analysis.carrying import NotCarriedError
from aggbench.analysis.costs import Time
from aggbench.analysis.measured import Measured
from aggbench.analysis.predict import forecast
from aggbench.analysis.predict.prediction import LEAD, Prediction, Scenario
from aggbench.analysis.rows import Row
from aggbench.analysis.scaling import Scaling
from aggbench.analysis.time_to_target import ONE_SEED_ERROR, Comparison, Runs
from aggbench.errors import InputError
from aggbench.network import Cluster

Document = dict[str, Any]

#: Times this close are a tie even if the seeds agree, or if there is only one.
TIE = 1.05
# How far the mean steps of several seeds may be off, as a factor, at the least.
_SEVERAL_SEEDS_ERROR = 1.03


def _key(row: Row) -> tuple[Any, ...]:
    return *row.method[:2], row["target"]


def costs_in(run: Document, timed: Document | None = None) -> dict[tuple[Any, ...], Scaling]:
    """Each strategy's runs in a result of `run`, which must be of one workload."""
    found = [each for workload in forecast.scalings(run, timed) for each in workload]
    costs = {_key(each.rows[0]): each for each in found}
    if len(costs) < len(found) or len({each.rows[0]["model"] for each in found}) > 1:
        raise InputError(
            "the file of run has several models, layouts, dtypes or backends: give one that has "
            "only those of your training"
        )
    return costs


def _costs_in_training(comparisons: list[Comparison]) -> dict[tuple[Any, ...], Scaling]:
    """From the training runs' own steps. Of several seeds, that with the median compute time."""
    rows: dict[tuple[Any, ...], list[Row]] = {}
    for runs in (runs for each in comparisons for runs in each.best):
        own = [
            # The times of ranks that shared a core are processor time already.
            Row(row.case | row["aggregation"] | {"oversubscribed": False})
            for row in runs.rows
            if row.ok and row["aggregation"] and row["world_size"] > 1
        ]
        if own := sorted((r for r in own if r.is_counted), key=lambda row: row["compute_s"]):
            rows.setdefault(_key(own[0]), []).append(own[len(own) // 2])
    return {key: Scaling(each) for key, each in rows.items()}


@dataclass(frozen=True)
class Estimate:
    """One strategy on one cluster.

    Attributes:
        seeds_steps: the steps to the target for each seed, if all of them got there.
        least_steps: their mean, or a lower bound of it.
        step: a whole training step, unless there is a `refusal`, which ends a sentence.
        startup: what it sends only once, at the start.
        scale: the factor in those steps for the seeds that the baseline had and it did not.
    """

    runs: Runs
    seeds_steps: list[float]
    least_steps: float = math.inf
    scale: float = 1
    prediction: Prediction | None = None
    step: Time | None = None
    refusal: str | None = None
    startup: Time = field(default_factory=Time)

    @property
    def row(self) -> Row:
        return self.runs.rows[0]

    @property
    def spec(self) -> str:
        return str(self.row["spec"])

    @property
    def steps(self) -> float | None:
        return statistics.fmean(self.seeds_steps) if self.seeds_steps else None

    @property
    def time(self) -> Time | None:
        """To the target."""
        if self.step is None or (steps := self.steps) is None:
            return None
        doubt = _SEVERAL_SEEDS_ERROR if self.seeds_steps[1:] else ONE_SEED_ERROR
        doubt *= max(self.scale, 1 / self.scale)
        fewest, most = min(steps / doubt, *self.seeds_steps), max(steps * doubt, *self.seeds_steps)
        rest = Time(steps * self.step.seconds, fewest * self.step.low_s, most * self.step.high_s)
        return self.startup + rest

    @property
    def seconds(self) -> float:
        return self.time.seconds if self.time else math.inf

    @property
    def least_s(self) -> float:
        """Its time to the target, or if it fell short, that of the steps which were not enough."""
        return self._after(self.least_steps)

    def _after(self, steps: float) -> float:
        return self.startup.seconds + steps * self.step.seconds if self.step else math.inf

    @property
    def is_half(self) -> bool:
        return self.row.is_half or self.row["options"].get("between") in ("fp16", "bf16")

    def ties_with(self, other: "Estimate") -> bool:
        """Whether their times are very near, or differ by less than that does between seeds.

        A seed shifts the steps of all strategies alike, so they are compared seed by seed.
        """
        if not (self.time and other.time):
            return False
        ours, theirs = self._seconds_by_seed, other._seconds_by_seed
        gaps_s = [ours[seed] - theirs[seed] for seed in ours.keys() & theirs.keys()]
        quick_s, slow_s = sorted([self.seconds, other.seconds])
        is_noise = len(gaps_s) > 1 and abs(statistics.fmean(gaps_s)) <= statistics.stdev(gaps_s)
        return is_noise or slow_s <= TIE * quick_s

    @property
    def _seconds_by_seed(self) -> dict[int, float]:
        pairs = zip(self.runs.rows, self.seeds_steps, strict=True)
        return {row["seed"]: self._after(steps / self.scale) for row, steps in pairs}


@dataclass(frozen=True)
class TargetRanking:
    """The strategies of one comparison, at one size on one cluster.

    Attributes:
        scenario: its `step_time_s` is the user's, or else `passes_s` was measured in training.
    """

    comparison: Comparison
    costs: dict[tuple[Any, ...], Scaling]
    world_size: int
    cluster: Cluster
    scenario: Scenario
    passes_s: float

    def predict(self, row: Row) -> Prediction:
        """The step of a row's strategy. It raises `NotCarriedError` if there is no number."""
        if (scaling := self.costs.get(_key(row))) is None:
            if row.is_unseen:
                raise NotCarriedError("some traffic was not seen. Communicate on self.group")
            remedy = ". Time it with aggbench run on two ranks or more, and give predict that too"
            raise NotCarriedError(
                "its step was not timed" + remedy * (not self.comparison.is_search)
            )
        passes = row["accumulation_steps"] or row["backward_passes"] or 1
        overlap = min(self.scenario.overlap, 1 / passes)
        scenario = replace(self.scenario, step_time_s=self.passes_s, overlap=overlap)
        return forecast.predict(scaling, self.world_size, self.cluster, scenario)

    def _require_steps_hold(self, row: Row, prediction: Prediction) -> None:
        """Steps are taken to hold on other ranks, unless they are known not to."""
        trained = Measured(Row(row.case | (row["aggregation"] or {})))
        hosts = trained.ranks_per_host if trained.trace else row.ranks_per_host
        here = -(-trained.size // trained.host_size_on(trained.size, hosts))
        there = -(-self.world_size // prediction.carried.traffic.host_size)
        if trained.is_hierarchical and here == 1 < there:
            raise NotCarriedError("it was trained on one host, where it is a plain all-reduce")
        scaling = prediction.scaling
        if scaling.mixes_with_neighbors and not scaling.is_exact and here != there:
            raise NotCarriedError(
                f"its steps depend on the graph of neighbours, which had {here:,} members and "
                f"would have {there:,}. Train it on that many"
            )

    def _estimate(self, runs: Runs) -> Estimate:
        if not runs.ok:
            return Estimate(runs, [])
        target, scale = self.comparison.target, self.comparison.scale_to_all_seeds(runs.seeds)
        steps = [scale * point["step"] for point in runs.first_at_target(target)]
        steps *= len(steps) == len(runs.rows)
        learning = Estimate(runs, steps, scale * runs.least_steps(target), scale)
        try:
            prediction = self.predict(runs.rows[0])
            self._require_steps_hold(runs.rows[0], prediction)
        except NotCarriedError as error:
            return replace(learning, refusal=str(error))
        step = prediction.step.total
        if self.scenario.step_time_s is None:
            step += Time(0, 1 / compute.BETWEEN_RUNS - 1, compute.BETWEEN_RUNS - 1) * self.passes_s
        startup = Time()
        if count := max(row["startup_all_reduces"] or 0 for row in runs.rows):
            size = prediction.row.model_bytes
            startup = forecast.plain_allreduce(size, self.world_size, self.cluster).comm * count
        return replace(learning, prediction=prediction, step=step, startup=startup)

    @cached_property
    def estimates(self) -> list[Estimate]:
        """The soonest comes first, and those that do not arrive come last."""
        found = map(self._estimate, self.comparison.best)
        return sorted(found, key=lambda each: (each.seconds, not each.runs.ok, each.runs.loss))

    @property
    def baseline(self) -> Estimate | None:
        return next((each for each in self.estimates if each.row.is_baseline), None)

    @property
    def half(self) -> Estimate | None:
        return next((each for each in self.estimates if each.is_half), None)

    def complexity(self, each: Estimate) -> tuple[Any, ...]:
        """How much of a user's training it changes."""
        row, plain = each.row, self.baseline
        return (
            not row.is_baseline,
            not (each.prediction and each.prediction.scaling.is_exact),
            not each.is_half,
            row["optimizer_change"] is not None,
            row["target"] == "weights",
            row["strategy"] == "hierarchical",
            plain is not None and row["lr"] != plain.row["lr"],
            each.steps,
        )

    @property
    def could_yet_win(self) -> list[Estimate]:
        """Those whose runs ended short of the target well before the leader's arrived.

        A search has given them all the steps that they seemed worth.
        """
        best_s, others = (
            self.estimates[0].seconds,
            [] if self.comparison.is_search else self.estimates,
        )
        return [each for each in others if not each.time and LEAD * each.least_s < best_s]

    @property
    def is_undecided(self) -> bool:
        """Whether all-reduce would lead only for want of its rivals' times."""
        rivals = [each for each in self.estimates if each.runs.ok and not each.row.is_baseline]
        return bool(self.could_yet_win or (rivals and not any(each.step for each in rivals)))

    @cached_property
    def recommended(self) -> Estimate | None:
        """The simplest of those that tie for the lead, or None if nothing can be concluded."""
        arrived, plain = [each for each in self.estimates if each.time], self.baseline
        if not arrived or not arrived[0].seconds:
            return None
        if plain is not None and plain.runs.ok:
            ahead = [
                each
                for each in arrived
                if LEAD * each.seconds < plain.least_s and not each.ties_with(plain)
            ]
            if not ahead or plain.step is None:
                return plain if plain.time and not self.is_undecided else None
            arrived = ahead
        return min((each for each in arrived if each.ties_with(arrived[0])), key=self.complexity)


def _passes_s(comparison: Comparison, costs: dict[tuple[Any, ...], Scaling]) -> float:
    rows = [row for runs in comparison.best for row in runs.rows if row.ok]
    trained = comparison.best[0].rows[0]["model"]
    if other := {each.rows[0]["model"] for each in costs.values()} - {trained}:
        raise InputError(
            f"the steps are those of {trained}, and the bytes those of {other.pop()}: give the "
            "--step-time of that model"
        )
    if known := [row["passes_s"] for row in rows if row["passes_s"]]:
        return float(statistics.median(known))
    raise InputError("the file has no time for the forward and backward pass: give --step-time")


def with_target(document: Document, loss: float) -> Document:
    """A result of `train` or `advise`, judged by another loss."""
    if document.get("advice") and (comparisons := Comparison.all_in(document)):
        highest = max(comparisons[0].target.values(), default=-math.inf)
        if loss < highest:
            raise InputError(
                f"advise ended its runs at losses of up to {highest:.6g}, so they do not show when "
                f"{loss:g} is reached: give a higher --target-loss, or run advise with this one"
            )
    return document | {"target_loss": loss}


def rankings(
    document: Document,
    scenario: Scenario,
    run: Document | None = None,
    timed: Document | None = None,
    keeps_transport: bool = True,
) -> list[TargetRanking]:
    """For each size and cluster, from the training runs on the nearest number of ranks.

    Args:
        run: a result that gives the bytes and the compute times, in place of the training runs.
        timed, keeps_transport: as for `forecast`.
    """
    if not (comparisons := Comparison.all_in(document)):
        raise InputError("the file has no training run: make one with aggbench train")
    costs = costs_in(run or {"cases": document.get("aggregation", [])}, timed)
    if timed and not costs:
        raise InputError(
            "--compute-from replaces the times of a result of run with the same strategies and "
            "model: give that file too"
        )
    trained = document["cases"][0]["model"]
    if not (run or timed) and document.get("advice", {}).get("model", trained) == trained:
        costs |= _costs_in_training(comparisons)
    if not costs and not document.get("advice"):
        raise InputError(
            "the file has no cost of a step, as on one rank, on a GPU or from an earlier release: "
            "measure the same strategies with aggbench run, and give predict both files"
        )
    sizes = [each.best[0].rows[0]["world_size"] for each in comparisons]
    clusters, found = scenario.clusters, []
    if not keeps_transport:
        transport = forecast.transport_for([*costs.values()], scenario)
        clusters = [replace(cluster, transport=transport) for cluster in clusters]
    for size, cluster in product(dict.fromkeys(scenario.world_sizes or sizes), clusters):
        cluster.require_joins(size)
        distances = [abs(math.log(each / size)) for each in sizes]
        nearest = comparisons[distances.index(min(distances))]
        passes_s = scenario.step_time_s or _passes_s(nearest, costs)
        found.append(TargetRanking(nearest, costs, size, cluster, scenario, passes_s))
    return found
