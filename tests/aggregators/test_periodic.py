"""Local SGD and DiLoCo."""

import pytest
import torch
from torch import nn

import aggbench
from aggbench.backend import meter
from tests.aggregators.models import LAYOUTS, make, near, noise, stacked, step


def test_localsgd_with_period_one_is_all_reduce_of_weights(everywhere):
    def work(rank):
        local, exact, model = (
            aggbench.create("localsgd:period=1"),
            aggbench.create("allreduce"),
            make(),
        )
        for index, layout in enumerate(LAYOUTS):
            ours, theirs = (
                step(s, model, noise(model, rank, index), layout, "weights") for s in (local, exact)
            )
            assert torch.equal(ours, theirs)

    everywhere(work)


@pytest.mark.parametrize("spec", ["localsgd:period=3", "localsgd:period=3,inner=allreduce"])
def test_calls_between_exchanges_do_nothing(ranks, spec):
    def work(rank):
        strategy, model = aggbench.create(spec), make()
        for index in range(7):
            with meter.recording() as counted:
                result = step(strategy, model, noise(model, rank, index), target="weights")
            inputs = stacked(model, index)
            near(result, inputs[rank] if index % 3 else inputs.mean(0))
            assert not index or counted.operations.total() == (index % 3 == 0)

    ranks(3, work)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_diloco_is_torch_s_nesterov_sgd_on_the_mean_change(everywhere, layout):
    def work(rank):
        strategy, model = aggbench.create("diloco:period=2,outer_lr=0.5,outer_momentum=0.8"), make()
        anchor = nn.Parameter(stacked(model).mean(0))
        outer = torch.optim.SGD([anchor], 0.5, 0.8, nesterov=True)
        weights = step(strategy, model, noise(model, rank), layout, "weights")
        near(weights, anchor.detach())
        for index in range(1, 7):
            weights = step(strategy, model, weights + noise(model, rank, index), layout, "weights")
            if index % 2 == 0:
                anchor.grad = -(stacked(model, index - 1) + stacked(model, index)).mean(0)
                outer.step()
                near(weights, anchor.detach(), 1e-4)

    everywhere(work)


def test_the_change_goes_through_the_inner_strategy_as_a_gradient(ranks):
    def work(rank):
        strategy, model = (
            aggbench.create("localsgd:period=1,inner=(topk:ratio=0.1)"),
            make(dtype=torch.float64),
        )
        alone, other = aggbench.create("topk:ratio=0.1"), make(dtype=torch.float64)
        weights = step(strategy, model, noise(model, rank), target="weights")
        near(weights, stacked(model).mean(0))
        for index in range(1, 4):
            expected = weights - step(alone, other, noise(model, rank, index))
            weights = step(strategy, model, weights - noise(model, rank, index), target="weights")
            near(weights, expected)

    ranks(3, work)


@pytest.mark.parametrize(
    "spec", ["diloco:period=1,inner=sign", "choco", "pushsum:topology=complete"]
)
def test_buffers_are_averaged_plainly(ranks, spec):
    def work(rank):
        strategy, model = aggbench.create(spec), nn.BatchNorm1d(3)
        for index in range(3):
            model.running_var.fill_((rank + 1) * 10.0**-index)
            model.num_batches_tracked.fill_(8 * index)
            strategy.agg_model(buffers=True)(model)
            near(model.running_var, torch.full((3,), 2 * 10.0**-index))
            assert model.num_batches_tracked == 8 * index

    ranks(3, work)


def test_a_bfloat16_model_that_stands_still_does_not_drift():
    strategy, model = aggbench.create("diloco:period=1"), make(dtype=torch.bfloat16)
    weights = noise(model, 0)
    for _ in range(5):
        assert torch.equal(step(strategy, model, weights, target="weights"), weights)
