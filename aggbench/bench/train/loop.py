"""What a rank does for one run of `aggbench train`."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from aggbench import comm
from aggbench.aggregators.schedule import cycle
from aggbench.backend import emulation, meter, routes, stock_meter
from aggbench.bench import choices, unseen
from aggbench.bench.train import batches, optimizers, traffic
from aggbench.bench.train.cases import Case, build_task
from aggbench.bench.train.evaluation import evaluate
from aggbench.bench.train.task import Task
from aggbench.errors import InputError
from aggbench.launcher.worker import report
from aggbench.training import AggregatingOptimizer

_POINTS = 20
_WARM_UP_SHARE = 0.05
# A loss this many times the first has diverged, even if it is still finite.
_RUNAWAY = 100

# The task last built and the hash of its data, by seed, kept from run to run.
_built: dict[int, tuple[Task, str]] = {}


@dataclass
class _Spent:
    """A rank's totals so far."""

    seconds: float = 0.0
    aggregating_s: float = 0.0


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


def _time_aggregation(
    optimizer: AggregatingOptimizer, spent: _Spent, now: Callable[[], float]
) -> None:
    aggregate = optimizer._aggregate

    def timed(*arguments: Any) -> None:
        start = now()
        aggregate(*arguments)
        spent.aggregating_s += now() - start

    optimizer._aggregate = timed  # type: ignore[method-assign,assignment]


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


def train(rank: int, case: Case) -> dict[str, Any]:
    """The measured keys of the run's entry."""
    with emulation.placed_on(case.cluster), unseen.detect_bypass() as bypass:
        outcome = _train(rank, case)
        ways = routes.gather_objects(bypass(), None)
    if way := next(filter(None, ways), None):
        outcome["curve"] = [point | {"wire_bytes": None} for point in outcome["curve"]]
    return outcome | {"unseen": way}


def _train(rank: int, case: Case) -> dict[str, Any]:
    """The clock and the meter stop for evaluations."""
    (task, digest), steps = _built[case.seed], case.about["steps"]
    device = choices.device_of(case.settings.device)
    watched = _warm_up(task, case, device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    torch.manual_seed(case.seed * 65_537 + rank)
    model, average = (
        copy.deepcopy(task.model).to(device).train(),
        copy.deepcopy(task.model).to(device).eval(),
    )
    optimizer, spent, counted = _optimizer(task, model, case), _Spent(), traffic.new_meter(case)
    now = meter.Meter(device).now
    _time_aggregation(optimizer, spent, now)
    schedule = _schedule(optimizer, steps)
    stream = batches.stream(
        task.train_data, case.about["batch_size"], case.seed, case.settings.skew
    )
    curve: list[dict[str, Any]] = []
    done = 0
    for stop in sorted({steps * point // _POINTS for point in range(_POINTS + 1)}):
        dist.barrier()
        start = now()
        with meter.recording(counted), emulation.over(case.cluster):
            for step in range(done, stop):
                optimizer.zero_grad()
                for _ in range(passes := case.settings.accumulation_steps):
                    inputs, targets = batches.fetch(task.train_data, next(stream), device)
                    loss = task.loss(batches.forward(model, inputs, targets), targets)
                    (loss / passes).backward()
                    report()
                optimizer.step()
                schedule.step()
                emulation.end_step()
                report(
                    f"step {step + 1} of {steps}, validation loss {curve[-1]['loss']:.4g}"
                    if rank == 0
                    else None
                )
            # What is in flight must not travel for free while the clock stands still.
            waiting_since = now()
            optimizer.agg._agg_wait()
        spent.aggregating_s += now() - waiting_since
        spent.seconds += now() - start if stop else 0
        if watched is None:
            mine = traffic.sent(counted, case)
        else:
            mine = traffic.sent(watched[0], case, stop / watched[1])
        seconds, aggregating, sent = zip(
            *routes.gather_objects((spent.seconds, spent.aggregating_s, mine), None),
            strict=True,
        )
        spent.seconds, done = max(seconds), stop
        scores = evaluate(task, model, average, device, case.about["batch_size"])
        if not curve and not math.isfinite(scores["loss"]):
            raise InputError("the untrained model's loss is not finite: check the validation data")
        if curve and not scores["loss"] < _RUNAWAY * max(1, abs(curve[0]["loss"])):
            error = f"its validation loss was {scores['loss']:.3g} at step {stop}"
            return {"status": "diverged", "error": error, "curve": curve, "data_sha256": digest}
        curve.append(
            {
                "step": stop,
                "seconds": max(seconds),
                "wire_bytes": traffic.busiest(sent),
                **scores,
            }
        )
    held = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
    # The rank that waited least for the others.
    return {
        "status": "ok",
        "curve": curve,
        "aggregating_s": min(aggregating),
        "peak_device_memory_bytes": held and comm.all_reduce(held, "max"),
        "data_sha256": digest,
    }
