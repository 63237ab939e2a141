"""Properties that the DDP hook and the optimizer wrapper do what the explicit call does."""

import gc
from importlib import import_module

import torch
from torch.nn.parallel import DistributedDataParallel

from aggbench.aggregators import schedule, workers
from aggbench.aggregators.registry import Recipe
from aggbench.backend import emulation, routes
from aggbench.bench.check.checker import (
    Checker,
    FailedError,
    NotApplicableError,
    checks,
    difference,
    smallest,
)
from aggbench.bench.check.models import MODELS
from aggbench.bench.check.trial import BUCKET_MB, Replica, Trial, Values, run_trial
from aggbench.errors import InputError
from aggbench.network import Link
from aggbench.training import AggregatingOptimizer, attach

# Powers of two, so that neither adds any rounding.
_LOSS_SCALE, _LEARNING_RATE = 1024.0, 0.5


def _import_compiler(rank: int) -> None:
    """DDP and torch's optimizers do this on first use, and it takes seconds."""
    import_module("torch._dynamo")


def _backward_passes(rank: int, recipe: Recipe, trial: Trial) -> list[Values] | str:
    replica, results = Replica(recipe, trial), []
    replica.strategy._agg_wait()
    scaler = torch.amp.GradScaler(trial.device, init_scale=_LOSS_SCALE)
    # Other buckets than the strategy's, and DDP changes them after the first step.
    ddp = DistributedDataParallel(replica.model, bucket_cap_mb=BUCKET_MB / 2)
    try:
        attach(ddp, replica.strategy, bucket_mb=BUCKET_MB, scaler=scaler)
    except InputError as error:
        return str(error)
    # On shared memory the hook sets `bucket.async_op` only if there is a link to wait for.
    with emulation.over(Link.parse("10gbit,1ms") if routes.shared_memory(None) else None):
        for index in range(trial.exchanges):
            ddp.zero_grad()
            scaler.scale(ddp(replica.by_name(trial.inputs(rank, index)))).backward()
            results.append({key: grad / _LOSS_SCALE for key, grad in replica.values().items()})
            replica.end_step()
        replica.strategy._agg_wait()
    return results


def _gradients_under_ddp(rank: int, recipe: Recipe, trial: Trial) -> list[Values] | str:
    """The gradients of each step, or why `attach` refuses the strategy."""
    outcome = _backward_passes(rank, recipe, trial)
    gc.collect()  # The hook's process group goes with the strategy.
    return outcome


@checks(
    "attach gives what the explicit call gives",
    "Under DDP, buckets come in reverse order, two at a time and on another thread: yield every "
    "handle, and keep nothing of a bucket on self. Declare _agg_elementwise only if neither the "
    "other elements nor the loss scale can change a result.",
    smallest,
)
def hook(checker: Checker) -> None:
    trial = checker.trial(MODELS[-1], layout="bucketed", exchanges=4)
    checker.ranks.prepare(checker.size, _import_compiler)
    results = checker.run(_gradients_under_ddp, trial)
    if isinstance(results[0], str):
        raise NotApplicableError(results[0])
    if differs := difference(trial, results, checker.run(run_trial, trial)):
        checker.require_repeatable(trial)
        raise FailedError(f"under DDP, {differs[0]}, and after the explicit call {differs[1]}")
    if not checker.claims & {"agrees", "exact"}:
        raise NotApplicableError(
            "DDP needs the same gradients on all ranks, and the strategy is not known to give "
            "them: its replicas would drift apart"
        )


def _weights_under_sgd(rank: int, recipe: Recipe, trial: Trial, wrapped: bool) -> list[Values]:
    """The weights after each exchange, by the wrapper or else by the explicit call."""
    replica, results = Replica(recipe, trial), []
    model, optimizer = replica.model, torch.optim.SGD(replica.model.parameters(), _LEARNING_RATE)
    if wrapped:
        wrapper = AggregatingOptimizer(optimizer, model, replica.strategy, op=trial.op)
    for index in range(trial.exchanges * replica.period):
        (wrapper if wrapped else optimizer).zero_grad()
        model(replica.by_name(trial.inputs(rank, index))).backward()
        if wrapped:
            wrapper.step(denom=trial.denom)
        elif trial.target == "grads":
            replica.call()
            optimizer.step()
        else:
            if workers.are_hosts(replica.strategy):
                replica.strategy.agg_grad()(model)
            optimizer.step()
            replica.call()
        if index % replica.period == 0:
            results.append(replica.values("weights"))
        replica.end_step()
    replica.strategy._agg_wait()
    return results


@checks(
    "AggregatingOptimizer gives what the explicit call gives",
    "An agg_grad or agg_model of your own must take all the arguments of the inherited one, and "
    "change the model in place. Better, write only _agg.",
    smallest,
)
def optimizer_wrapper(checker: Checker) -> None:
    trial = checker.trial(MODELS[-1], exchanges=4, target=schedule.usual_target(checker.strategy))
    checker.ranks.prepare(checker.size, _import_compiler)
    results, reference = (checker.run(_weights_under_sgd, trial, each) for each in (True, False))
    if differs := difference(trial, results, reference):
        checker.require_repeatable(trial)
        raise FailedError(
            f"with the wrapper, {differs[0]}, and with the explicit call {differs[1]}"
        )


PROPERTIES = [hook, optimizer_wrapper]
