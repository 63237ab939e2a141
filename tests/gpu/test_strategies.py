"""The strategies' way on a device, on real ranks, against their way on the host."""

import math
import sys
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode

import aggbench
from aggbench.aggregators.registry import BUILT_IN
from aggbench.aggregators.schedule import usual_target
from aggbench.kernels import dispatch
from tests.gpu.conftest import DEVICE, KERNELS

pytest.importorskip("triton")

SHAPES = [(80, 60), (33,), (5, 3, 2, 2)]
SPECS = [
    *BUILT_IN,
    "fp16:error_feedback=true",
    "topk:momentum=0.9",
    "sign:vote=true",
    "choco:codec=sign",
    "diloco:period=3,delay=1,alpha=0.5,offload=true",
    "blocktopk:then=codebook",
    "hadamard:then=(dct:then=blocktopk)",
]
# Their messages vary in length, or their outer step depends on whether the change is finite.
READ_BACK = ("threshold", "diloco", "sparseloco", "noloco")
READS = {
    "item",
    "tolist",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "nonzero",
    "numpy",
    "cpu",
}


class Reads(TorchFunctionMode):
    """Where the strategies' own code asks for a value that a GPU would have to send back."""

    def __init__(self):
        super().__init__()
        self.places = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        caller = sys._getframe(1)
        module = caller.f_globals["__name__"]
        is_read = function.__name__ in READS and module.startswith("aggbench.")
        if is_read and args[0].device.type == DEVICE:
            self.places.append(f"{module}:{caller.f_lineno}")
        return function(*args, **kwargs or {})


@contextmanager
def on(device):
    with dispatch.using(KERNELS if device else "fused"):
        yield torch.device(DEVICE if device else "cpu")


def exchanges(rank, spec, by_layer, device):
    """The results of four, of which the third has an infinity on rank 1; and the last's reads."""
    strategy, results = aggbench.create(spec + ":period=1" * spec.endswith("loco")), []
    model = torch.nn.ParameterList(torch.zeros(shape, device=device) for shape in SHAPES)
    grads = usual_target(strategy) == "grads"
    aggregate = (strategy.agg_grad if grads else strategy.agg_model)(by_layer)
    for step in range(4):
        generator = torch.Generator().manual_seed(10 * step + rank)
        for parameter in model:
            value = torch.randn(parameter.shape, generator=generator)
            value.view(-1)[0] = math.inf if (step, rank) == (2, 1) else 3e4 * (spec == "fp16")
            setattr(parameter, "grad" if grads else "data", value.to(device))
        with Reads() as reads:
            aggregate(model)
        results.append(torch.cat([(p.grad if grads else p.data).flatten() for p in model]).cpu())
    return torch.stack(results), reads.places


@pytest.mark.parametrize("spec", SPECS)
def test_the_device_gives_what_the_host_gives_and_reads_nothing_back(ranks, spec):
    def work(rank, by_layer):
        with on(device=False) as host:
            expected, _ = exchanges(rank, spec, by_layer, host)
        with on(device=True) as device:
            return *exchanges(rank, spec, by_layer, device), expected

    for size, by_layer in ((3, False), (2, True)):
        for results, reads, expected in ranks(size, work, by_layer):
            assert torch.equal(results.isfinite(), expected.isfinite())
            errors = (results - expected).nan_to_num(0, 0, 0).norm(dim=1)
            assert (errors <= 0.01 * expected.nan_to_num(0, 0, 0).clamp(-9, 9).norm(dim=1)).all()
            assert bool(reads) == spec.startswith(READ_BACK), reads
