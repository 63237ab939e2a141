"""Every fused kernel against its torch reference, and both against the mathematics."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import aggbench
from aggbench.kernels import (
    blocks,
    dense,
    dispatch,
    flags,
    half,
    lowrank,
    outer,
    qsgd,
    sign,
    sparse,
    sparse_layers,
    threads,
)

AWKWARD = [1, 2, 7, 8, 31, 33, 63, 64, 65, 511, 512, 513, 2047, 2049, 4133, 70_001]
lengths = pytest.mark.parametrize("size", AWKWARD)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def on_both(function):
    """What `function` returns on the fused kernels, and on the references."""
    with dispatch.using("torch"):
        reference = function()
    return function(), reference


def test_the_choice_of_kernels_is_followed():
    operation = dispatch.Operation(lambda tensor: "reference")
    operation.fused()(lambda tensor: "fused")
    assert on_both(lambda: operation(torch.ones(1))) == ("fused", "reference")
    assert operation(torch.ones(1, dtype=torch.float64)) == "reference"


@pytest.mark.parametrize("keep", [0, 0.9, 1])
@pytest.mark.parametrize("poison", [None, math.inf, -math.inf, math.nan])
def test_accumulate(keep, poison):
    def run():
        layers = [noise(size, seed=size) for size in AWKWARD]
        if poison is not None:
            layers[9][300] = poison
        target = noise(sum(AWKWARD))
        expected = keep * target + torch.cat(layers)
        finite = dense.accumulate(target, layers, keep)
        assert_close(target, expected, equal_nan=True)
        return finite, dense.accumulate(target, [target], 0)

    assert on_both(run) == ((poison is None,) * 2,) * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_any_one_value_that_is_not_finite_is_found(dtype):
    memory = torch.full([1500], torch.finfo(dtype).max, dtype=dtype)
    layers = [memory[1:2], memory[3:8], memory[8:8], memory[10:13], memory[21:1499]]
    memory[[0, 2, 8, 9, 13, 20, 1499]] = math.nan
    assert on_both(lambda: flags.is_finite(layers)) == (True, True)
    for place in (1, 3, 4, 7, 10, 11, 12, 21, 22, 700, 1497, 1498):
        memory[place] = -math.inf
        assert on_both(lambda: flags.is_finite(layers)) == (False, False)
        memory[place] = torch.finfo(dtype).min
    assert flags.is_finite([torch.ones(4, dtype=torch.float64), *layers])
    assert not flags.is_finite([*layers, torch.tensor([1, 1, math.inf])])
    assert flags.is_finite([])


def test_weighted_sum():
    def run():
        layers = [torch.empty(size) for size in AWKWARD]
        sources = list(noise(3, sum(AWKWARD)))
        dense.weighted_sum(layers, sources, [0.5, 0.2, 0.3])
        assert_close(torch.cat(layers), torch.tensor([0.5, 0.2, 0.3]) @ torch.stack(sources))

    on_both(run)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bits(dtype):
    def run():
        layers = [noise(size, seed=size) * 10.0 ** (size % 9 - 6) for size in AWKWARD]
        flat, expected = torch.empty(sum(AWKWARD), dtype=dtype), (torch.cat(layers) / 2).to(dtype)
        half.narrow(flat, layers, 0.5)
        half.widen(flat, layers, 3, False)
        half.widen(flat, layers, 1, True)
        assert torch.equal(flat, expected)
        assert torch.equal(torch.cat(layers), expected.float() * 4)
        flat[0] = torch.finfo(dtype).max
        assert flags.is_finite(flat)
        for poison in (math.inf, -math.inf, math.nan):
            layers[-1][-1] = poison
            half.narrow(flat, layers, 1)
            assert not flags.is_finite(flat)

    on_both(run)


def test_bfloat16_layers_get_what_the_references_give(monkeypatch):
    monkeypatch.setattr(threads, "_LEAST_SHARE", 1000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)

    def run():
        layers = [noise(size, seed=size).bfloat16() for size in AWKWARD]
        anchor, velocity, change = noise(3, sum(AWKWARD))
        narrow, matrix = torch.zeros_like(anchor).half(), noise(30, 2100).bfloat16()
        found, short = [], torch.empty_like(change, dtype=torch.bfloat16)
        for work in (
            lambda: dense.accumulate(velocity, layers, 0.5),
            lambda: outer.subtract(layers, anchor, change),
            lambda: outer.step(layers, anchor, velocity, change, (0.5, 0.25, 0.125, 0.5)),
            lambda: outer.step(layers, anchor, None, change, (0, 0.25, 0, 0)),
            lambda: outer.subtract(layers, anchor, short),
            lambda: outer.step(layers, anchor, velocity, short, (0.5, 0.25, 0.125, 0)),
            lambda: half.narrow(narrow, layers, 0.5),
            lambda: half.widen(narrow, layers, 0.5, True),
            lambda: dense.weighted_sum(layers, [torch.cat(layers), change.bfloat16()], [0.5, 2]),
            lambda: dense.weighted_sum(layers, [change], [0.5]),
            lambda: half.widen(narrow, layers, 4, False),
            lambda: lowrank.expand(matrix, noise(5, 30), noise(5, 2100), 0.5, True),
            lambda: lowrank.expand(matrix, noise(2, 30), noise(2, 2100), 0.5, False),
        ):
            work()
            found.append(torch.cat([*layers, anchor, velocity, change, narrow, matrix.view(-1)]))
        return torch.stack(found)

    fused, reference = on_both(run)
    assert_close(fused, reference, atol=2**-5, rtol=2**-7)
    assert ((fused - reference).abs() > 1e-5).double().mean(1).max() < 1e-3


SHAPES = {
    "normal": lambda size, seed: noise(size, seed=seed),
    "equal": lambda size, seed: torch.full((size,), -3.0),
    "zeros": lambda size, seed: torch.zeros(size),
    "few values": lambda size, seed: noise(size, seed=seed).round(),
    "mostly zero": lambda size, seed: noise(size, seed=seed).sub(3).relu(),
    "rising": lambda size, seed: torch.arange(float(size)),
    "heavy tail": lambda size, seed: noise(size, seed=seed) ** 9,
}


def assert_top_k(data, k):
    fused, reference = on_both(lambda: sparse.top_k(data, k))
    assert fused.dtype == torch.int32
    assert len(fused.unique()) == len(fused) == k
    assert torch.equal(data[fused].abs().sort().values, data[reference].abs().sort().values)


@pytest.mark.parametrize("shape", SHAPES)
@given(
    size=st.sampled_from([*AWKWARD, 300_007]),
    ratio=st.sampled_from([0, 1e-4, 0.01, 0.1, 0.6, 1]),
    seed=st.integers(0, 99),
)
def test_top_k(shape, size, ratio, seed):
    assert_top_k(SHAPES[shape](size, seed), max(1, round(ratio * size)))


@pytest.mark.parametrize("sampled", [1e-6, 1e6])
def test_top_k_is_exact_when_its_sample_misleads(sampled):
    data, j = noise(2048 * 128), torch.arange(2048)
    data[j * 128 + (j * 2654435761 >> 11) % 128] *= sampled
    assert_top_k(data, 3000)


@lengths
@pytest.mark.parametrize("magnitude", [0, 2.0, 1e300])
def test_above_take_and_scatter_add(size, magnitude):
    def run():
        data = noise(size).mul(4).round() / 4
        original = data.clone()
        indices = sparse.above(data, magnitude)
        values = sparse.take(data, indices, True)
        assert not data.double().abs().gt(magnitude).any()
        assert values.abs().gt(magnitude).all()
        sparse.scatter_add(data, indices, values * 2, 0.5)
        assert torch.equal(data, original)
        return indices

    assert torch.equal(*on_both(run))


def test_scatter_add_refuses_a_wild_index():
    with pytest.raises(IndexError):
        sparse.scatter_add(torch.zeros(4), torch.tensor([-1], dtype=torch.int32), torch.ones(1), 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", SHAPES)
def test_top_k_in_layers_and_back(monkeypatch, shape, dtype):
    monkeypatch.setattr(threads, "_LEAST_SHARE", 1000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    size, k = sum(AWKWARD), 700

    def run():
        given = SHAPES[shape](size, 1).to(dtype)
        layers, residual = [x.clone() for x in given.split(AWKWARD)], SHAPES[shape](size, 2)
        expected = residual / 2 + given
        indices, finite = sparse_layers.accumulate_top_k(residual, layers, 0.5, k)
        assert finite is True
        assert torch.equal(residual, expected)
        assert not torch.cat(layers).any()
        assert len(indices.unique()) == k
        assert torch.equal(residual[indices].abs().sort().values, residual.abs().sort().values[-k:])
        shuffled = torch.randperm(size, generator=torch.Generator().manual_seed(0))[:9000].int()
        messages = [(indices, residual[indices]), (shuffled, noise(9000))]
        sparse_layers.scatter(layers, messages, 0.25)
        total = sum(torch.zeros(size).index_add(0, at, values / 4) for at, values in messages)
        assert torch.equal(torch.cat(layers), total.to(dtype))
        layers[-1][-1] = math.nan
        assert sparse_layers.accumulate_top_k(residual, layers, 1, k)[1] is False
        assert not residual.any()
        with pytest.raises((IndexError, RuntimeError), match="index"):
            sparse_layers.scatter(layers, [(indices + size, residual[indices])], 1)

    on_both(run)


def quantize(data, bits, seed=None):
    """The message, what it decodes to, and the residual."""
    module = sign if bits == 1 else qsgd
    message = torch.zeros(blocks.message_bytes(len(data), module.BLOCK, bits), dtype=torch.uint8)
    part = blocks.Part(message, len(data))
    residual, decoded, added = data.clone(), torch.full_like(data, math.nan), torch.ones_like(data)
    module.encode(residual, part, bits, seed, True)
    module.decode(decoded, part, bits, 1.0, False)
    module.decode(added, part, bits, 0.5, True)
    assert_close(added, 1 + decoded / 2)
    assert_close(decoded + residual, data)
    return blocks.fields(part, module.BLOCK, bits), decoded, residual


@lengths
@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_quantizers_write_the_same_messages(size, bits):
    fused, reference = on_both(lambda: quantize(noise(size, seed=size), bits))
    assert_close(fused, reference)
    assert fused[2].norm() < noise(size, seed=size).norm()


def test_the_reference_rounds_at_random_as_the_kernel_does():
    assert_close(*on_both(lambda: quantize(noise(4133), 4, seed=2**62 + 7)))


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
@pytest.mark.parametrize("value", [0.0, 1e-42])
def test_quantizers_survive_vanishing_blocks(bits, value):
    for _, decoded, _ in on_both(lambda: quantize(torch.full((600,), value), bits, seed=1)):
        assert decoded.abs().max() <= 2 * value


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_random_rounding_is_unbiased(bits):
    data, draws = noise(700), 400
    step = data.abs().max() / (2 ** (bits - 1) - 1)
    for errors in on_both(lambda: [quantize(data, bits, 7919**s % 2**61)[2] for s in range(draws)]):
        errors = torch.stack(errors) / step
        assert errors.abs().max() <= 1.001
        assert errors.mean(0).abs().max() < 5 * 0.5 / math.sqrt(draws)
        assert errors.mean().abs() < 5 * 0.5 / math.sqrt(errors.numel())


@pytest.mark.parametrize(("n", "m"), [(1, 1), (2, 33), (7, 64), (65, 147)])
@pytest.mark.parametrize("rank", [1, 2, 3, 4, 7, 9])
def test_low_rank_products(n, m, rank):
    def run():
        matrix, left, right = noise(n, m), torch.empty(rank, n), noise(rank, m, seed=1)
        close = {"atol": 1e-2, "rtol": 1e-4}
        lowrank.find_left(matrix, left, right)
        assert_close(left, right @ matrix.T, **close)
        left /= left.norm()
        lowrank.find_right(matrix, left, right)
        assert_close(right, left @ matrix, **close)
        fresh = torch.full((n, m), math.nan)
        lowrank.expand(fresh, left, right, 2, False)
        lowrank.expand(matrix, left, right, -1, True)
        assert_close(fresh, 2 * left.T @ right, **close)
        assert_close(matrix, noise(n, m) - left.T @ right, **close)

    on_both(run)


@pytest.mark.parametrize(
    "spec", ["fp16", "topk", "threshold", "sign", "qsgd:bits=4", "powersgd:rank=4"]
)
def test_threads_leave_no_trace(monkeypatch, spec):
    def results(count):
        monkeypatch.setattr(torch, "get_num_threads", lambda: count)
        model = torch.nn.ParameterList([noise(7), noise(301, 1003), noise(5), noise(999, 64)])
        aggregate = aggbench.create(spec).agg_grad()
        for step in range(2):
            for parameter in model:
                parameter.grad = noise(*parameter.shape, seed=step)
            aggregate(model)
        mixed = [torch.empty_like(parameter) for parameter in model]
        flat = torch.cat([parameter.grad.flatten() for parameter in model])
        dense.weighted_sum(mixed, [flat, flat.flip(0)], [0.3, 0.7])
        return torch.cat([each.flatten() for each in mixed])

    monkeypatch.setattr(threads, "_LEAST_SHARE", 1000)
    assert torch.equal(results(3), results(1))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert threads.spread(lambda *ends: ends, 9001, 512) == [(0, 2560), (2560, 5632), (5632, 9001)]
