"""Each Triton kernel against the torch reference."""

import math
import subprocess
import sys
from importlib import import_module

import pytest
import torch
from torch.testing import assert_close

from aggbench import codecs
from aggbench.kernels import (
    block_topk,
    blocks,
    dct,
    dense,
    dispatch,
    draws,
    flags,
    hadamard,
    sparse,
)
from tests.gpu import compile_kernels
from tests.gpu.conftest import DEVICE, HAS_GPU, KERNELS
from tests.kernels.test_kernels import SHAPES, noise

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning", "ignore::DeprecationWarning", "error:aggbench is using"
)

SIZES = [1, 7, 9, 511, 512, 513, 2049, 4133, *[1_000_003] * HAS_GPU]
lengths = pytest.mark.parametrize("size", SIZES)
CODECS = [
    codecs.Sign(),
    *map(codecs.QSGD, (2, 4, 8)),
    codecs.FP8(),
    codecs.Codebook(),
    *map(codecs.EDEN, (1, 4)),
]
QUANTIZERS = {codec._kernels for codec in CODECS}
POISONS = [math.inf, -math.inf, math.nan]


def on_both(function, *tensors):
    """`function` of copies of the tensors, on Triton and on the reference."""
    results = []
    for kind, device in ((KERNELS, DEVICE), ("torch", "cpu")):
        with dispatch.using(kind):
            results.append([t.cpu() for t in function(*(t.to(device, copy=True) for t in tensors))])
    return results


def test_triton_is_what_runs(monkeypatch):
    assert dispatch.has_triton(torch.device(DEVICE))
    operation = dispatch.Operation(lambda tensor: "reference")
    operation.on_gpu("fill")
    monkeypatch.setattr("aggbench.kernels.gpu.fill.<lambda>", lambda _: "triton", raising=False)
    with dispatch.using(KERNELS):
        kinds = [
            operation(torch.ones(1, dtype=d, device=DEVICE)) for d in (torch.float32, torch.float64)
        ]
    assert kinds == ["triton", "reference"]


def test_every_triton_version_is_reached(monkeypatch):
    operations = [
        (found._on_gpu, found)
        for each in (block_topk, dct, dense, flags, hadamard, sparse, *QUANTIZERS)
        for found in vars(each).values()
        if isinstance(found, dispatch.Operation) and found._on_gpu
    ]
    assert dispatch.has_triton(torch.device(DEVICE))
    wanted, reached = {(path, each.reference.__name__) for path, each in operations}, set()
    for path, name in wanted:
        monkeypatch.setattr(
            import_module(path), name, lambda *_, key=(path, name): reached.add(key)
        )
    with dispatch.using(KERNELS):
        compile_kernels.launch_all(DEVICE)
    assert reached == wanted
    assert len(wanted) == 20


def test_triton_is_imported_late_and_torch_stands_in_if_it_fails():
    program = f"""
import sys, torch
from aggbench.kernels import dispatch, flags, qsgd, sign, sparse
sparse.top_k(torch.ones(3), 1)
assert "triton" not in sys.modules
sys.modules["triton.language"] = None
with dispatch.using({KERNELS!r}):
    assert sparse.above(torch.arange(3.0, device={DEVICE!r}), 1).tolist() == [2]
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "using plain torch ops, since Triton fails" in done.stderr


def assert_top_k(data, k):
    (ours,), (theirs,) = on_both(lambda x: [sparse.top_k(x, k)], data)
    assert (ours.dtype, len(ours.unique())) == (torch.int32, k)
    assert_close(
        *(data[i].abs().sort().values for i in (ours, theirs)), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("size", "k"), [(7, 1), (4096, 41), (9001, 1), (9001, 450), (9001, 9001)])
def test_top_k(shape, size, k):
    assert_top_k(SHAPES[shape](size, size), k)


def test_top_k_of_values_that_are_not_finite():
    data = noise(9001)
    data[[5, 4096, 9000]] = torch.tensor(POISONS)
    assert_top_k(data, 90)


@pytest.mark.parametrize("sampled", [1e-6, 1e6])
def test_top_k_is_exact_when_its_sample_misleads(sampled):
    data, j = noise(256 * 32), torch.arange(256)
    data[j * 32 + (j * 2654435761 >> 11) % 32] *= sampled
    assert sparse.plan_search(len(data), 200)[2]
    assert_top_k(data, 200)


@lengths
@pytest.mark.parametrize("magnitude", [0, 1.5, 1e300])
def test_above_take_and_scatter_add(size, magnitude):
    def run(data):
        indices = sparse.above(data, magnitude)
        kept, values = sparse.take(data, indices, False), sparse.take(data, indices, True)
        residual = data.clone()
        sparse.scatter_add(data.fill_(1), indices, values, 0.5)
        return indices, kept, values, residual, data

    data = noise(size).mul(4).round() / 4
    data[size // 2] = -math.inf if magnitude < 2 else 0
    assert_close(*on_both(run, data), rtol=0, atol=0)


def quantized(codec, seed=None):
    module, bits = codec._kernels, codec.bits

    def run(data):
        message = data.new_zeros(codec._message_bytes(len(data)), dtype=torch.uint8)
        part = blocks.Part(message, len(data), origin=8192)
        decoded, added, plain = torch.full_like(data, math.nan), torch.ones_like(data), data.clone()
        module.encode(plain, part, bits, seed, False)
        assert_close(plain, data, equal_nan=True)
        module.encode(data, part, bits, seed, True)
        module.decode(decoded, part, bits, 1.0, False)
        module.decode(added, part, bits, 0.5, True)
        return message, decoded, added, data

    return run


def assert_nearly_all_close(ours, theirs):
    """A GPU's fused multiply-add may round the odd element the other way."""
    for one, other in zip(ours, theirs, strict=True):
        close = torch.isclose(
            one.float(), other.float(), max(1e-5, torch.finfo(one.dtype).eps), 1e-5
        )
        assert (~close).sum() <= len(one) // 5000


@pytest.mark.parametrize("codec", CODECS, ids=lambda codec: f"{type(codec).__name__}{codec.bits}")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quantizers_write_messages_that_the_reference_reads_alike(codec, dtype):
    for size in SIZES if dtype == torch.float32 else SIZES[-1:]:
        data = noise(size + 1, seed=size).to(dtype)
        (message, *ours), (_, *theirs) = on_both(lambda x: quantized(codec)(x[1:]), data)
        with dispatch.using("torch"):
            part, decoded = blocks.Part(message, size, 8192), torch.empty(size, dtype=dtype)
            codec._kernels.decode(decoded, part, codec.bits, 1.0, False)
        assert_nearly_all_close([*ours, ours[0]], [*theirs, decoded])


@pytest.mark.parametrize("codec", [codecs.QSGD(2), codecs.QSGD(8), codecs.EDEN(3)])
def test_random_draws_are_those_of_the_cpu_kernel(codec):
    (_, *ours), _ = on_both(quantized(codec, seed=2**62 + 5), noise(2700))
    assert_nearly_all_close(ours, quantized(codec, seed=2**62 + 5)(noise(2700))[1:])


@pytest.mark.parametrize("bits", [1, 4])
@pytest.mark.parametrize("odd", [0.0, 1e-42, *POISONS])
def test_an_odd_value_affects_its_own_block_at_most(bits, odd):
    data = torch.cat([torch.full((2048,), 0.0), noise(600)])
    data[3] = odd
    codec = codecs.Sign() if bits == 1 else codecs.QSGD(bits)
    (_, ours, _, _), (_, theirs, _, _) = on_both(quantized(codec), data)
    assert torch.equal(ours.isfinite(), theirs.isfinite())
    assert_close(ours[ours.isfinite()], theirs[ours.isfinite()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("poison", [1, math.inf, math.nan])
def test_sums_between_layers_and_flat_tensors(dtype, poison):
    def run(target, *layers):
        layers = [*layers]
        first = dense.accumulate(copy := torch.full_like(target, math.nan), layers, 0)
        layers[2][2048] = poison
        second = dense.accumulate(target, layers, 0.5)
        dense.weighted_sum(layers, [target, copy], [0.5, 0.25])
        flags.fill_unless(second, layers[0], 3)
        return torch.as_tensor(first), torch.as_tensor(second), target, copy, *layers

    layers = [noise(size, seed=size).to(dtype) for size in (7, 0, 4133, 1, 2048)]
    ours, theirs = on_both(run, noise(sum(map(len, layers))), *layers)
    assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    assert (ours[0], ours[1]) == (True, poison == 1)


@pytest.mark.parametrize("shape", ["normal", "few values", "zeros"])
def test_the_top_k_of_each_block(shape):
    runs = block_topk.Run(2, 4096, 64), block_topk.Run(3, 100, 100), block_topk.Run(1, 7, 2)

    def run(data):
        before = data.clone()
        values, places = block_topk.choose(data, runs, True)
        indices = block_topk.unpack(block_topk.pack(places, runs), runs)
        assert len(indices.unique()) == len(values)
        assert torch.equal(data.index_add(0, indices, values), before)
        return [part.abs().sort().values for part in values.split([64, 64, 100, 100, 100, 2])]

    assert_close(*on_both(run, SHAPES[shape](8499, 1)), rtol=0, atol=0)


@pytest.mark.parametrize("inverse", [False, True])
def test_transforms(inverse):
    matrices = dct.Matrix(128, 96, 64, 48), dct.Matrix(1, 14, 1, 7), dct.Matrix(10, 5, 5, 5)

    def run(data, seed):
        hadamard.rotate(rotated := torch.empty_like(data), data, seed, inverse)
        dct.transform(data, data, matrices, inverse)
        return rotated, data

    seed = torch.tensor([2**31 - 5], dtype=torch.int32)
    assert_close(*on_both(run, noise(12352), seed), rtol=0, atol=1e-5)


@pytest.mark.parametrize("flag", [False, True])
def test_filling_on_a_flag_and_drawing_indices(flag):
    def run(data, condition, indices):
        draws.one_from_each(indices, 100_003, 2**62 - 1)
        return flags.fill_unless(condition, data, math.nan), indices

    indices = torch.empty(999, dtype=torch.int32)
    ours, theirs = on_both(run, noise(4133), torch.tensor(flag), indices)
    assert_close(ours, theirs, equal_nan=True)
    draws.one_from_each(indices, 100_003, 2**62 - 1)
    assert torch.equal(indices, ours[1])
