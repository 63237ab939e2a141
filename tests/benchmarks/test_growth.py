"""Time and memory against a model's size and its number of tensors, and against threads."""

from functools import partial

import pytest
import torch

import aggbench
from aggbench.bench import memory
from aggbench.bench.workloads import Workload
from aggbench.units import format_bytes
from tests.benchmarks.race import race

pytestmark = pytest.mark.timeout(900)

SPECS = ["allreduce", "topk", "qsgd", "powersgd", "gossip"]
RESNET = list(Workload.of_model("resnet18", 1).stand_ins)
PAIRS = {
    "10 ResNet-18s": (RESNET, 10 * RESNET),
    "10,000 tensors": ([(32, 32)] * 160, [(32, 32)] * 10_000),
}


class Random:
    def __init__(self, shapes):
        self.model = torch.nn.ParameterList(torch.randn(shape) for shape in shapes)
        self.grads = [torch.randn(shape) for shape in shapes]

    def refill(self):
        for parameter, grad in zip(self.model, self.grads, strict=True):
            parameter.grad = grad

    def step(self, spec):
        strategy = aggbench.create(spec)
        return partial(
            strategy.agg_model() if spec == "gossip" else strategy.agg_grad(), self.model
        )


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("spec", SPECS)
def test_in_proportion(ranks, versus, figure, spec, pair):
    def work(rank):
        models = [*map(Random, PAIRS[pair])]
        samples = race([m.step(spec) for m in models], lambda _: [m.refill() for m in models], 7)
        for each in models:
            each.refill()
        return samples, [memory.peak_bytes(each.step(spec)) for each in models]

    (small, large), (small_bytes, large_bytes) = ranks(2, work)[0]
    factor = len(PAIRS[pair][1]) / len(PAIRS[pair][0])
    scaled = [factor * each for each in small]
    versus(f"{spec}, {pair}; in proportion", large, scaled, times_slower=1.25)
    sizes = map(format_bytes, (large_bytes, factor * small_bytes))
    figure("its memory", *sizes, large_bytes / (factor * small_bytes), most=1.25)


@pytest.mark.parametrize("spec", ["the floor", "fp16", "topk", "sign", "qsgd", "powersgd:rank=4"])
def test_a_second_thread(ranks, versus, spec):
    def work(rank):
        resnet = Random(Workload.of_model("resnet50", 1).stand_ins)

        def on(threads, step):
            torch.set_num_threads(threads)
            step()
            torch.set_num_threads(1)

        floor = partial(torch.ones(sum(map(torch.numel, resnet.grads))).mul_, 1.0)
        steps = [
            partial(on, n, floor if spec == "the floor" else resnet.step(spec)) for n in (2, 1)
        ]
        return race(steps, lambda _: resnet.refill(), 15)

    versus(f"{spec}, one rank with 2 threads; with 1", *ranks(1, work)[0], times_faster=1.1)
