"""Trajectories beside those of others' implementations: torchft's DiLoCo, and DeMo's optimizer."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

import aggbench
from aggbench.backend import meter
from aggbench.training import AggregatingOptimizer


def backward(model, rank, step):
    inputs = torch.randn(16, 128, generator=torch.Generator().manual_seed(100 * step + rank))
    model.zero_grad()
    (model(inputs) - inputs[:, :1]).square().mean().backward()


def manager():
    """torchft's needs a server to form a quorum. This has a fixed one, and a real all-reduce."""
    from torchft import Manager

    def commit():
        stand_in.current_step.return_value += 1
        return True

    stand_in = mock.create_autospec(Manager, instance=True)
    stand_in._use_async_quorum, stand_in.current_step.return_value = False, 0
    stand_in.should_commit.side_effect = commit
    stand_in.allreduce.side_effect = lambda tensor, **_: dist.all_reduce(
        tensor, dist.ReduceOp.AVG, async_op=True
    )
    return stand_in


@pytest.mark.parametrize("delay", [0, 1])
@pytest.mark.parametrize("alpha", [0, 0.5, 1])
def test_streaming_diloco_has_torchft_s_trajectory(ranks, delay, alpha):
    def work(rank):
        from torchft.local_sgd import DiLoCo

        torch.manual_seed(0)
        ours = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(4)))
        theirs = copy.deepcopy(ours)
        fragments = [nn.ModuleList(theirs[i::2]) for i in range(2)]
        outer = [torch.optim.SGD(f.parameters(), 0.7, 0.9, nesterov=True) for f in fragments]
        inner = [torch.optim.SGD(model.parameters(), 0.5, 0.5) for model in (ours, theirs)]
        spec = f"diloco:period=6,fragments=2,delay={delay},alpha={alpha}"
        aggregate = aggbench.create(spec).agg_model()
        aggregate(ours)  # torchft takes its anchor before the first step.
        options = {"fragment_sync_delay": delay, "fragment_update_alpha": alpha}
        with DiLoCo(manager(), fragments, inner[1], outer, 6, pin_memory=False, **options):
            for step in range(24):
                for model, optimizer in zip((ours, theirs), inner, strict=True):
                    backward(model, rank, step)
                    optimizer.step()
                aggregate(ours)
                assert_close(ours.state_dict(), theirs.state_dict(), atol=2e-6, rtol=0)

    ranks(3, work)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_demo_has_pytorch_optimizer_s_trajectory_in_under_half_its_bytes(ranks, dtype):
    """A sign that rounding decides may differ, so both get the gradients of one model."""

    def work(rank):
        from pytorch_optimizer import DeMo

        torch.manual_seed(0)
        sizes = [(128, 192), (192, 100), (100, 10)]
        model = nn.Sequential(*(nn.Sequential(nn.Linear(*size), nn.Tanh()) for size in sizes))
        ours, theirs = copy.deepcopy(model).to(dtype), copy.deepcopy(model).to(dtype)
        plain = torch.optim.SGD(ours.parameters(), 1e-3, weight_decay=0.1)
        optimizers = [
            AggregatingOptimizer(plain, ours, "demo"),
            DeMo(theirs.parameters(), 1e-3, weight_decay=0.1),
        ]
        for step in range(20):
            model.load_state_dict(ours.state_dict())
            backward(model, rank, step)
            sent = []
            for each, optimizer in zip((ours, theirs), optimizers, strict=True):
                for own, source in zip(each.parameters(), model.parameters(), strict=True):
                    own.grad = source.grad.to(dtype, copy=True)
                with meter.recording() as counted:
                    optimizer.step()
                sent.append(counted.wire_bytes)
        assert dtype == torch.float64 or sent[0] < sent[1] / 2
        apart = parameters_to_vector(ours.parameters()) - parameters_to_vector(theirs.parameters())
        return float((apart.abs() > 1e-6).double().mean())

    assert max(ranks(3, work)) < 1e-3
