"""What a rank does for one run of `aggbench train`."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from aggbench import comm
from aggbench.aggregators.registry import claims_of
from aggbench.aggregators.schedule import cycle
from aggbench.backend import emulation, meter, routes, stock_meter
from aggbench.bench import choices, unseen
from aggbench.bench.subject import BATCHES, time_one_pass
from aggbench.bench.timing import Timing
from aggbench.bench.train import batches, optimizers, traffic
from aggbench.bench.train.cases import Case, build_task
from aggbench.bench.train.evaluation import evaluate, evaluation_steps
from aggbench.bench.train.task import Task
from aggbench.errors import InputError
from aggbench.launcher.worker import report
from aggbench.training import AggregatingOptimizer

_WARM_UP_SHARE = 0.05
# A loss this many times the first has diverged, even if it is still finite.
_RUNAWAY = 100

# The task last built and the hash of its data, by seed, kept from run to run.
_built: dict[int, tuple[Task, str]] = {}


@dataclass(frozen=True)
class Outcome:
    """What a rank found.

    Attributes:
        shared: the measured keys of the run's entry, which are the same on all ranks.
        timing, declared: this rank's aggregation, and what else a prediction needs to know of it.
    """

    shared: dict[str, Any]
    timing: Timing | None = None
    declared: dict[str, Any] = field(default_factory=dict)


def prepare(rank: int, case: Case) -> None:
    """Build the task, with the global generators seeded alike on all ranks."""
    if case.seed not in _built:
        _built.clear()
        _built[case.seed] = build_task(case.settings, case.seed)
    if len(set(routes.gather_objects(_built[case.seed][1], None))) > 1:
        raise InputError("the task's data differs by rank: seed whatever draws or shuffles it")


def _schedule(optimizer: AggregatingOptimizer, steps: int) -> LambdaLR:
    """A linear rise, and then a linear fall to zero."""
    rising = math.ceil(_WARM_UP_SHARE * steps)
    return LambdaLR(optimizer, lambda s: min((s + 1) / rising, (steps - s) / (steps - rising + 1)))


def _optimizer(task: Task, model: nn.Module, case: Case) -> AggregatingOptimizer:
    strategy = case.recipe.build(model=model, world_size=case.world_size)
    inner = optimizers.build(task, model, strategy, case.lr / case.about["lr"])
    return AggregatingOptimizer(
        inner, model, strategy, case.settings.layout == "layer", target=case.target
    )


def _warm_up(task: Task, case: Case, device: torch.device) -> tuple[meter.Meter, int] | None:
    """Steps on a spare model, so that the first run does not pay for imports and page faults.

    On NCCL, which is too slow to watch in timed steps, it counts some, and says how many.
    """
    model = copy.deepcopy(task.model).to(device).train()
    optimizer = _optimizer(task, model, case)
    indices = [index % len(task.train_data) for index in range(case.about["batch_size"])]
    inputs, targets = batches.fetch(task.train_data, indices, device)

    def steps(count: int) -> None:
        for _ in range(count):
            optimizer.zero_grad()
            task.loss(batches.forward(model, inputs, targets), targets).backward()
            optimizer.step()
            report()
        optimizer.agg._agg_wait()

    most, counted = case.about["steps"], traffic.new_meter(case)
    period = min(most, cycle(optimizer.agg))
    # A GPU compiles a kernel at its first use, which may be after the strategy's own warm-up.
    steps(3 + min(most, choices.steps_to_settle(optimizer.agg)) * (device.type == "cuda"))
    if not stock_meter.is_needed():
        return None
    with stock_meter.recording(counted):
        steps(period)
    return counted, period


def train(rank: int, case: Case) -> Outcome:
    """One rank's part of a run."""
    with emulation.placed_on(case.cluster), unseen.detect_bypass() as bypass:
        outcome = _train(rank, case)
        ways = routes.gather_objects(bypass(), None)
    outcome.shared["unseen"] = way = next(filter(None, ways), None)
    if way is None:
        return outcome
    outcome.shared["curve"] = [point | {"wire_bytes": None} for point in outcome.shared["curve"]]
    return Outcome(outcome.shared)


class _Run:
    """A model in training, with the time and the calls of its steps."""

    def __init__(self, task: Task, case: Case, device: torch.device) -> None:
        self._task, self._case, self._device = task, case, device
        self.model = copy.deepcopy(task.model).to(device).train()
        self.optimizer = _optimizer(task, self.model, case)
        self._schedule = _schedule(self.optimizer, case.about["steps"])
        self._batches = batches.stream(
            task.train_data, case.about["batch_size"], case.seed, case.settings.skew
        )
        self.steps, self.seconds, self.aggregating_s, self.passes_s = 0, 0.0, 0.0, 0.0
        self._now = meter.Meter(device).now
        # What predictions use is timed as if each rank had a core to itself.
        shares_a_core = case.oversubscribed and (device.type, case.threads) == ("cpu", 1)
        self._clock = time.process_time if shares_a_core else self._now
        self.periods = traffic.Periods(case, cycle(self.optimizer.agg), self._clock)
        aggregate = self.optimizer._aggregate
        self.optimizer._aggregate = partial(self._aggregating, aggregate)  # type: ignore[method-assign]

    def _aggregating(self, work: Callable[..., object], *arguments: Any) -> None:
        start, worked_s = self._now(), self._clock()
        work(*arguments)
        self.periods.add(worked_s := self._clock() - worked_s)
        self.passes_s -= worked_s
        self.aggregating_s += self._now() - start

    def _step(self) -> None:
        self.optimizer.zero_grad()
        for _ in range(passes := self._case.settings.accumulation_steps):
            inputs, targets = batches.fetch(
                self._task.train_data, next(self._batches), self._device
            )
            loss = self._task.loss(batches.forward(self.model, inputs, targets), targets)
            (loss / passes).backward()
            report()
        self.optimizer.step()
        self._schedule.step()

    def train_to(self, stop: int, progress: Callable[[int], str | None]) -> None:
        dist.barrier()
        start = self._now()
        with emulation.over(self._case.cluster):
            for step in range(self.steps, stop):
                with meter.recording(self.periods.meter_for(step)) as counted:
                    worked_s = self._clock()
                    self._step()
                    counted.end_step()
                    if step + 1 == stop:
                        # What is in flight must not travel for free while the clock stands still.
                        self._aggregating(self.optimizer.agg._agg_wait)
                    self.passes_s += self._clock() - worked_s
                    emulation.end_step()
                report(progress(step + 1))
            waiting_since = self._now()
        self.aggregating_s += self._now() - waiting_since
        self.steps, self.seconds = stop, self.seconds + self._now() - start


def _train(rank: int, case: Case) -> Outcome:
    """The clock and the meter stop for evaluations."""
    (task, digest), steps = _built[case.seed], case.about["steps"]
    device = choices.device_of(case.settings.device)
    watched = _warm_up(task, case, device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    torch.manual_seed(case.seed * 65_537 + rank)
    run, average = _Run(task, case, device), copy.deepcopy(task.model).to(device).eval()
    curve: list[dict[str, Any]] = []
    shared: dict[str, Any] = {"status": "ok", "curve": curve, "data_sha256": digest}

    def progress(step: int) -> str | None:
        return None if rank else f"step {step} of {steps}, validation loss {curve[-1]['loss']:.4g}"

    for stop in evaluation_steps(steps):
        if stop:
            run.train_to(stop, progress)
        if watched is None:
            mine = traffic.sent(run.periods.counted, case)
        else:
            mine = traffic.sent(watched[0], case, stop / watched[1])
        seconds, sent = zip(*routes.gather_objects((run.seconds, mine), None), strict=True)
        run.seconds = max(seconds)
        scores = evaluate(task, run.model, average, device, case.about["batch_size"])
        if not curve and not math.isfinite(scores["loss"]):
            raise InputError("the untrained model's loss is not finite: check the validation data")
        if curve and not scores["loss"] < _RUNAWAY * max(1, abs(curve[0]["loss"])):
            error = f"its validation loss was {scores['loss']:.3g} at step {stop}"
            return Outcome(shared | {"status": "diverged", "error": error})
        totals = {"step": stop, "seconds": run.seconds, "wire_bytes": traffic.busiest(sent)}
        curve.append(totals | scores)
        if 0 < stop < steps and case.cutoff and comm.all_reduce(int(case.cutoff(curve)), "max"):
            shared["cut_short"] = True
            break
    held = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
    strategy = run.optimizer.agg
    shared |= {
        # The rank that waited least for the others.
        "aggregating_s": comm.all_reduce(run.aggregating_s, "min"),
        "passes_s": max(0, comm.all_reduce(run.passes_s, "max")) / run.steps,
        "peak_device_memory_bytes": held and comm.all_reduce(held, "max"),
        "optimizer_change": optimizers.change(strategy, run.model),
    }
    if shared["optimizer_change"] == "plain SGD":
        shared["sgd_lr"] = min(group["initial_lr"] for group in run.optimizer.param_groups)
    # On a GPU, telling compute from traffic would make the host wait in every call.
    if device.type != "cpu" or watched is not None:
        return Outcome(shared)
    trained = [p.detach() for p in run.model.parameters() if p.requires_grad]
    declared = {
        "period": cycle(strategy),
        "claims": sorted(claims_of(strategy)),
        "copy_s": time_one_pass([trained] * BATCHES, device),
    }
    delay = strategy._agg_driver.states[case.target].delay
    timing = run.periods.timing(run.steps, delay)
    at_start = round(run.periods.startup_bytes() / sum(each.nbytes for each in trained))
    shared["startup_all_reduces"] = comm.all_reduce(at_start, "max")
    return Outcome(shared, timing, declared)
