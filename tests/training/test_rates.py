"""The schedules, the range test and early stopping."""

import copy
import math

import pytest
import torch
from torch import nn

from aggbench.training import (
    AggregatingOptimizer,
    EarlyStopping,
    NoamLR,
    StepwiseGradualLR,
    find_lr,
)


def rates(make, steps):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 2.0)
    schedule, seen = make(optimizer), []
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    return seen


def test_schedules_and_resuming_them():
    noam = [2 * 4**0.5 * min(s * 4**-1.5, s**-0.5) for s in (1, *range(1, 10))]
    assert rates(lambda o: NoamLR(o, 4), 10) == pytest.approx(noam)
    assert rates(lambda o: NoamLR(o, 4, last_epoch=5), 4) == pytest.approx(noam[6:])
    table = [(1, 0.1), (3, 0.5), (4, 0.01)]
    assert rates(lambda o: StepwiseGradualLR(o, table), 6) == [0.1, 0.1, 0.1, 0.5, 0.01, 0.01]
    assert rates(lambda o: StepwiseGradualLR(o, table, last_epoch=2), 2) == [0.5, 0.01]
    for bad in ([], [(2, 0.1), (1, 0.1)], [(0, -1)], [0.1], [(0, [0.1, 0.2])]):
        with pytest.raises(ValueError, match=r"schedule|rate"):
            rates(lambda o, bad=bad: StepwiseGradualLR(o, bad), 1)


def range_test(rows, wrap=False):
    torch.manual_seed(0)
    model, inputs = nn.Linear(3, 1).double().eval(), torch.randn(10, 3).double()[rows]
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
    optimizer = AggregatingOptimizer(optimizer, model, "allreduce") if wrap else optimizer
    before = copy.deepcopy(model.state_dict())
    batches = [(inputs, inputs.sum(1, keepdim=True))] if len(inputs) else []
    curve = find_lr(model, optimizer, batches, nn.MSELoss(), end=1000)
    assert all(map(torch.equal, before.values(), model.state_dict().values()))
    assert (model.training, model.weight.grad, optimizer.param_groups[0]["lr"]) == (
        False,
        None,
        0.5,
    )
    assert not optimizer.state
    return curve


@pytest.mark.parametrize(("backend", "wrap"), [("shm", False), ("stock", True)])
def test_the_range_test_is_that_of_one_process(ranks, backend, wrap):
    alone = range_test(slice(10))
    assert 50 < len(alone.rates) < 100
    assert 1e-3 < alone.suggestion < 0.5
    parts = [slice(0), slice(3), slice(3, 10)]
    for curve in ranks(3, lambda rank: range_test(parts[rank], wrap), backend=backend):
        assert curve.losses == pytest.approx(alone.losses, rel=1e-6)
        assert (curve.rates, curve.suggestion) == (alone.rates, alone.suggestion)


def test_the_range_test_under_a_scaler_and_with_a_stray_parameter():
    model, scaler = nn.Linear(3, 1), torch.amp.GradScaler("cpu", growth_interval=1)
    sgd = torch.optim.SGD(model.parameters(), 0.5)
    optimizer, group = AggregatingOptimizer(sgd, model, "fp16", scaler=scaler), sgd.param_groups[0]
    batches = [({"input": torch.eye(3)}, torch.full((3, 1), 5.0), "more")]
    assert 1e-2 < find_lr(model, optimizer, batches, nn.MSELoss(), steps=40).suggestion < 2
    assert (scaler.get_scale(), group["lr"], group is sgd.param_groups[0]) == (2**16, 0.5, True)
    with pytest.raises(ValueError, match="not in the model"):
        find_lr(nn.Linear(3, 1), sgd, batches, nn.MSELoss())


def test_all_ranks_stop_together(ranks):
    def work(rank):
        stopping, answers = EarlyStopping(2), []
        # Rank 0 goes on improving, and the weighted mean stops at the third.
        for score in ([1, 2, 3, 4, 5], [1, math.nan, 3, 2, 2.5])[rank]:
            answers.append(stopping.step(torch.tensor(score), weight=1 + 3 * rank))
            state, stopping = stopping.state_dict(), EarlyStopping(2)
            stopping.load_state_dict(state)
        return answers, stopping.best

    assert ranks(2, work) == [([False] * 4 + [True], 3)] * 2
