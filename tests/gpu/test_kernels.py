"""Each Triton kernel against the torch reference."""

import math
import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from aggbench.kernels import blocks, dispatch, draws, flags, qsgd, sign, sparse
from tests.gpu.conftest import DEVICE, HAS_GPU, KERNELS
from tests.kernels.test_kernels import SHAPES, noise

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning", "ignore::DeprecationWarning", "error:aggbench is using"
)

lengths = pytest.mark.parametrize(
    "size", [1, 7, 9, 511, 512, 513, 2049, 4133, *[1_000_003] * HAS_GPU]
)
POISONS = [math.inf, -math.inf, math.nan]


def on_both(function, *tensors):
    """`function` of copies of the tensors, on Triton and on the reference."""
    results = []
    for kind, device in ((KERNELS, DEVICE), ("torch", "cpu")):
        with dispatch.using(kind):
            results.append([t.cpu() for t in function(*(t.to(device, copy=True) for t in tensors))])
    return results


def test_triton_is_what_runs():
    assert dispatch.has_triton(torch.device(DEVICE))
    operation = dispatch.Operation(lambda tensor: "reference")
    operation.on_gpu(lambda tensor: "triton")
    with dispatch.using(KERNELS):
        kinds = [
            operation(torch.ones(1, dtype=d, device=DEVICE)) for d in (torch.float32, torch.float64)
        ]
    assert kinds == ["triton", "reference"]


def test_every_triton_version_is_reached(monkeypatch):
    from aggbench.kernels import gpu

    assert dispatch.has_triton(torch.device(DEVICE))
    reached, data = [], noise(9001).to(DEVICE)
    calls = [
        (gpu.fill, flags, "fill_unless_set", (data, 0)),
        (gpu.selection, sparse, "top_k", (90,)),
        (gpu.selection, sparse, "above", (1.0,)),
        (gpu.sparse, sparse, "take", (data, False)),
        (gpu.sparse, sparse, "scatter_add", (data, data, 1.0)),
        (gpu.sign, sign, "encode", (data, False)),
        (gpu.sign, sign, "decode", (data, 1.0, False)),
        (gpu.qsgd, qsgd, "encode", (data, 4, None, False)),
        (gpu.qsgd, qsgd, "decode", (data, 4, 1.0, False)),
    ]
    for triton_module, module, name, arguments in calls:
        monkeypatch.setattr(triton_module, name, lambda *_, name=name: reached.append(name))
        with dispatch.using(KERNELS):
            getattr(module, name)(data, *arguments)
    assert reached == [name for _, _, name, _ in calls]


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


def quantized(bits, seed=None):
    module, options = (sign, ()) if bits == 1 else (qsgd, (bits,))

    def run(data):
        message = data.new_zeros(
            blocks.message_bytes(len(data), module.BLOCK, bits), dtype=torch.uint8
        )
        decoded, added, plain = torch.full_like(data, math.nan), torch.ones_like(data), data.clone()
        module.encode(plain, message, *options, *[seed] * len(options), False)
        assert_close(plain, data, equal_nan=True)
        module.encode(data, message, *options, *[seed] * len(options), True)
        module.decode(decoded, message, *options, 1.0, False)
        module.decode(added, message, *options, 0.5, True)
        return *blocks.fields(message, len(data), module.BLOCK), decoded, added, data

    return run


def assert_nearly_all_close(ours, theirs):
    """A GPU's fused multiply-add may round the odd element the other way."""
    for one, other in zip(ours, theirs, strict=True):
        assert (~torch.isclose(one.float(), other.float(), 1e-5, 1e-5)).sum() <= len(one) // 5000


@lengths
@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_quantizers_write_the_same_messages(size, bits):
    data = noise(size + 1, seed=size)
    assert_nearly_all_close(*on_both(lambda x: quantized(bits)(x[1:]), data))


@pytest.mark.parametrize("bits", [2, 8])
def test_random_rounding_is_that_of_the_cpu_kernel(bits):
    ours, _ = on_both(quantized(bits, seed=2**62 + 5), noise(2700))
    assert_nearly_all_close(ours, quantized(bits, seed=2**62 + 5)(noise(2700)))


@pytest.mark.parametrize("bits", [1, 4])
@pytest.mark.parametrize("odd", [0.0, 1e-42, *POISONS])
def test_an_odd_value_affects_its_own_block_at_most(bits, odd):
    data = torch.cat([torch.full((2048,), 0.0), noise(600)])
    data[3] = odd
    (*_, ours, _, _), (*_, theirs, _, _) = on_both(quantized(bits), data)
    assert torch.equal(ours.isfinite(), theirs.isfinite())
    assert_close(ours[ours.isfinite()], theirs[ours.isfinite()])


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


@pytest.mark.skipif(HAS_GPU, reason="the other tests have compiled them for this GPU")
def test_every_kernel_compiles_for_ampere_and_hopper(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.compile_kernels"]
    both = [subprocess.Popen([*command, arch], env=environment) for arch in ("80", "90")]
    assert [each.wait() for each in both] == [0, 0]
