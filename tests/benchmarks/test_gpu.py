"""The kernels on one GPU, on gradients of GPT-2 small's shapes."""

import statistics
import time
from functools import cache, partial

import pytest
import torch

import aggbench
from aggbench.bench.models.gpt import gpt_small
from aggbench.codecs import EDEN, FP8, QSGD, Codebook, Sign
from aggbench.kernels import blocks, dispatch, sparse
from aggbench.packing.layers import Layers
from aggbench.packing.layout import Layout
from aggbench.packing.model import Gradients
from aggbench.units import format_seconds
from tests.gpu.conftest import needs_gpu

pytestmark = needs_gpu

MOST_ERRORS = {Sign: 0.61, QSGD: 0.02, FP8: 0.04, Codebook: 0.5, EDEN: 0.4}


@cache
def gradients():
    with torch.device("cuda"):
        model, _ = gpt_small()
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return model, torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def race(*steps, refill=lambda: None):
    samples = [[] for _ in steps]
    for _ in range(23):
        for step, times in zip(steps, samples, strict=True):
            refill()
            torch.cuda.synchronize()
            start = time.perf_counter()
            step()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
    return [times[3:] for times in samples]


def test_topk(versus):
    flat = gradients()[1]
    data, output = torch.empty_like(flat), torch.empty_like(flat)

    def step():
        indices = sparse.top_k(data, len(data) // 100)
        sparse.scatter_add(output.zero_(), indices, sparse.take(data, indices, True), 1.0)

    steps, norms = (step, dispatch.using("torch")(step)), []
    for each in steps:
        data.copy_(flat)
        each()
        norms.append(output.double().norm().item())
    assert norms[0] == pytest.approx(norms[1], rel=1e-9)
    samples = race(*steps, refill=partial(data.copy_, flat))
    versus("topk, encode and decode; torch.topk", *samples, times_faster=5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("codec", MOST_ERRORS, ids=lambda codec: codec.__name__)
def test_quantizers(versus, figure, codec, dtype):
    flat, most_error, codec = gradients()[1].to(dtype), MOST_ERRORS[codec], codec()
    message = flat.new_zeros(codec._message_bytes(len(flat)), dtype=torch.uint8)
    output, name = torch.empty_like(flat), f"{type(codec).__name__} on {dtype}"

    def step():
        codec._kernels.encode(flat, part := blocks.Part(message, len(flat)), codec.bits, 1, False)
        codec._kernels.decode(output, part, codec.bits, 1.0, False)

    step()
    assert (output - flat).float().norm() < most_error * flat.float().norm()
    ours, plain, copy = race(step, dispatch.using("torch")(step), partial(output.copy_, flat))
    versus(f"{name}, encode and decode; plain torch", ours, plain, times_faster=5)
    ours, copy = statistics.median(ours), statistics.median(copy)
    share = (1 + message.nbytes / flat.nbytes) * copy / ours
    figure(
        f"{name}'s bandwidth; a device copy's", *map(format_seconds, (ours, copy)), share, least=0.6
    )


def test_packing(versus):
    model, flat = gradients()
    (pack,) = Layout().packs(dict(enumerate(Gradients(model).entries)), lambda device: device)
    grads, spare = [parameter.grad for parameter in model.parameters()], torch.empty_like(flat)

    def there_and_back():
        layers = Layers(pack, grads)
        layers.store(layers.flat())

    samples = race(there_and_back, lambda: [spare.copy_(flat) for _ in range(2)])
    assert torch.equal(pack.buffer, flat)
    versus("packing and unpacking; two device copies", *samples, times_slower=1.5)


@pytest.mark.parametrize("spec", ["topk", "sign", "qsgd", "fp8", "eden", "blocktopk", "demo"])
def test_whole_steps(versus, spec):
    model, _ = gradients()
    ours, plain = (partial(aggbench.create(spec).agg_grad(), model) for _ in range(2))

    def refill():
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)

    with aggbench.backend.default_group.group_of_one():
        samples = race(ours, dispatch.using("torch")(plain), refill=refill)
    versus(f"{spec}, a whole step; --kernels torch", *samples, times_faster=5)
