"""The speed targets of streaming DiLoCo, SparseLoCo, DeMo, EDEN, fp8, NoLoCo and bfloat16."""

import copy
import statistics
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import aggbench
from aggbench.aggregators.schedule import usual_target
from aggbench.backend import emulation
from aggbench.network import Cluster, Link
from aggbench.units import format_seconds
from tests.benchmarks.race import race, subject

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize(
    ("spec", "most"),
    [
        ("fp8", 8),
        ("codebook", 8),
        ("blocktopk", 8),
        ("sparseloco:period=1", 8),
        ("sparseloco:period=1,average=senders", 8),
        ("eden:bits=1", 12),
        ("eden:bits=4", 12),
        ("hadamard:then=blocktopk", 12),
        ("demo", 12),
    ],
)
def test_an_exchange_against_the_memory_floor(ranks, versus, spec, most):
    def work(rank):
        resnet, strategy = subject("resnet50"), aggbench.create(spec)
        bind = strategy.agg_grad if strategy.target == "grads" else strategy.agg_model
        spare = torch.ones(sum(parameter.numel() for parameter in resnet.parameters))
        steps = [partial(bind(), resnet.model), partial(spare.mul_, 1.0)]
        return race(steps, partial(resnet.load, strategy.target), 11)

    versus(f"{spec}, the floor", *ranks(2, work)[0], times_slower=most)


@pytest.mark.parametrize(
    "spec",
    ["allreduce", "fp16", "topk", "sign", "qsgd", "powersgd:rank=4", "gossip", "diloco:period=1"],
)
def test_a_bfloat16_model_against_float32(ranks, versus, spec):
    def work(rank):
        resnet, target = subject("resnet50"), usual_target(aggbench.create(spec))
        narrow = copy.deepcopy(resnet.model).bfloat16()

        def refill(index):
            fresh = resnet.load(target, index)
            for own, wide in zip(narrow.parameters(), resnet.values(target), strict=True):
                setattr(own, "grad" if target == "grads" else "data", wide.bfloat16())
            return fresh

        bind = "agg_grad" if target == "grads" else "agg_model"
        steps = [partial(getattr(aggbench.create(spec), bind)(), m) for m in (narrow, resnet.model)]
        return race(steps, refill, 7)

    versus(f"{spec} in bfloat16, in float32", *ranks(2, work)[0], times_slower=1)


def test_demo_against_pytorch_optimizer(ranks, versus):
    """That one takes no convolution's four dimensions, so this is a stack of matrices."""
    pytest.importorskip("pytorch_optimizer")

    def work(rank):
        from pytorch_optimizer import DeMo

        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))
        grads = [torch.randn_like(parameter) for parameter in model.parameters()]
        plain = torch.optim.SGD(model.parameters(), 1e-3)
        ours = aggbench.training.AggregatingOptimizer(plain, model, "demo")

        def refill(_):
            for parameter, grad in zip(model.parameters(), grads, strict=True):
                parameter.grad = grad.clone()

        return race([ours.step, DeMo(model.parameters()).step], refill, 7)

    versus("a step with demo, pytorch-optimizer's", *ranks(2, work)[0], times_faster=3)


def computing_share(rank, spec, cluster, step_s, steps, width):
    """Sleep stands for the passes, as a GPU leaves the host free. The first period is not timed."""
    strategy, model = (
        aggbench.create(spec),
        nn.Sequential(*(nn.Linear(width, width) for _ in range(8))),
    )
    aggregate, computing_s = strategy.agg_model(), 0.0
    for _ in range(2 * strategy.period + 1):
        aggregate(model)
    dist.barrier()
    with emulation.over(cluster):
        start = time.perf_counter()
        for _ in range(steps):
            since = time.perf_counter()
            time.sleep(step_s)
            emulation.end_step()
            computing_s += time.perf_counter() - since
            aggregate(model)
        elapsed_s = time.perf_counter() - start
    return computing_s / elapsed_s, elapsed_s - computing_s


def test_streaming_hides_a_link_on_which_diloco_computes_for_three_fifths(ranks, figure):
    def share(options):
        spec, cluster = f"diloco:period=16{options}", Cluster(Link.parse("32mbit"))
        return min(each[0] for each in ranks(2, computing_share, spec, cluster, 0.05, 64, 256))

    plain, streaming = share(""), share(",fragments=4,delay=3")
    assert 0.55 < plain < 0.65
    figure("streaming diloco, share computing", f"{streaming:.1%}", f"{plain:.1%}", streaming, 0.95)


def test_noloco_waits_less_than_diloco_for_stragglers(ranks, figure):
    def waiting_s(name, seed):
        cluster = Cluster(Link.parse("100gbit"), stragglers=0.5, seed=seed)
        found = ranks(8, computing_share, f"{name}:period=4", cluster, 0.05, 120, 16)
        return statistics.fmean(each[1] for each in found)

    for seed in range(3):
        ours, theirs = waiting_s("noloco", seed), waiting_s("diloco", seed)
        times = map(format_seconds, (ours, theirs))
        figure(f"waiting in noloco and in diloco, seed {seed}", *times, ours / theirs, most=1)
