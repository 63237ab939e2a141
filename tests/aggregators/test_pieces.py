"""Pieces, tiles, threads and the ways through shared memory change no result."""

import math
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import aggbench
from aggbench.backend import emulation, meter
from aggbench.backend.shm import collectives, transport
from aggbench.exchanges import half, neighbors
from aggbench.kernels import dispatch, threads
from aggbench.network import Cluster, Link, pipelining

SHAPES = [(3,), (300, 170), (64,), (1,), (129, 257), (4096,), (5, 5, 1, 1)]
FAST = Cluster(Link(1e12))
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])


def gradient(rank, step, dtype):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(sum(map(math.prod, SHAPES)), generator=generator).to(dtype)


def steps(rank, spec, dtype, change=lambda step, values: None, group=None, count=3):
    strategy = aggbench.create(spec, group=group)
    model = torch.nn.ParameterList(torch.zeros(shape, dtype=dtype) for shape in SHAPES)
    results = []
    for step in range(count):
        change(step, values := gradient(rank, step, dtype))
        for parameter, part in zip(model, values.split([*map(math.prod, SHAPES)]), strict=True):
            parameter.grad = part.view(parameter.shape).clone()
        strategy.agg_grad()(model)
        results.append(torch.cat([parameter.grad.flatten() for parameter in model]))
    return torch.stack(results)


@contextmanager
def in_pieces():
    with (
        mock.patch.object(pipelining, "_LEAST_SHARE_BYTES", 500),
        mock.patch.object(pipelining, "_ENCODING_S_PER_BYTE", 1),
        mock.patch.object(half, "_CACHED", 8192),
        mock.patch.object(threads, "_LEAST_SHARE", 1000),
        mock.patch.object(torch, "get_num_threads", return_value=2),
    ):
        yield


@dtypes
def test_pieces_give_what_the_whole_gives(everywhere, dtype):
    specs = ["fp16", "bf16:error_feedback=true", "sign", "sign:vote=true", "qsgd:bits=4", "fp8"]
    specs += ["eden", "eden:error_feedback=true", "codebook"]

    def poison(rank):
        return lambda step, values: values[-9:].fill_(math.inf) if step == rank == 1 else None

    def work(rank, backend):
        for spec in specs:
            whole = steps(rank, spec, dtype, poison(rank))
            assert whole[1].isnan().all()
            assert whole[::2].isfinite().all()
            for link in (None, FAST)[: 1 + (backend == "shm")]:
                with in_pieces(), emulation.over(link):
                    cut = steps(rank, spec, dtype, poison(rank))
                # Where gloo begins an element's 16-bit sum depends on its place in the call.
                loose = 0.03 * (backend == "stock" and "16" in spec)
                assert_close(cut, whole, rtol=loose, atol=loose, equal_nan=True, msg=spec)

    everywhere(work, everywhere.backend)


@dtypes
@pytest.mark.parametrize("spec", ["sign", "fp8", "codebook", "topk", "blocktopk", "threshold"])
def test_the_layers_get_what_plain_torch_gives_a_flat_tensor(ranks, spec, dtype):
    def distinct(step, values):
        """Among equal magnitudes either may be chosen, and 16 bits have many that are equal."""
        if "topk" in spec and dtype == torch.bfloat16:
            values *= torch.arange(len(values)) % 199 == 3 * step

    def work(rank):
        with dispatch.using("torch"):
            expected = steps(rank, spec, dtype, distinct).float()
        with in_pieces():
            return (steps(rank, spec, dtype, distinct) - expected).norm() / expected.norm()

    assert max(ranks(3, work)) < 0.01


def test_an_overflow_in_one_piece_costs_the_others_nothing(everywhere):
    def change(step, values):
        values *= 1e-4
        values[-1] = 1e9

    def work(rank):
        with in_pieces():
            return steps(rank, "fp16", torch.float32, change, count=1)[0]

    given = torch.stack([gradient(rank, 0, torch.float32) for rank in range(everywhere.size)])
    for result in everywhere(work):
        assert result[-1] == pytest.approx(1e9, rel=1e-3)
        assert_close(result[:50_000], 1e-4 * given.mean(0)[:50_000], rtol=0, atol=5e-7)


def test_latency_limits_the_pieces_and_each_pays_it(ranks):
    def work(rank):
        with mock.patch.object(half.routes, "sum_in_place", wraps=half.routes.sum_in_place) as spy:
            steps(rank, "fp16", torch.float32, count=1)
            start = time.time()
            steps(rank, "fp16", torch.float32, count=1)
        return spy.call_count // 2, time.time() - start

    def on_links(rank):
        slow = Cluster(Link(1e12, 0.005), transport="ring")
        with in_pieces(), emulation.over(slow):
            many = work(rank)
            with mock.patch.object(pipelining, "_ENCODING_S_PER_BYTE", 2e-7):
                return many, work(rank)

    for (many, many_s), (few, _) in ranks(2, on_links):
        assert (many, few) == (11, 3)
        assert many_s >= 11 * 0.01

    def on_gloo(rank):
        with mock.patch.object(pipelining, "_LEAST_SHARE_BYTES", 500):
            return work(rank)[0]

    assert max(ranks(2, on_gloo, backend="gloo")) < 11


def calls_of(work):
    with meter.recording(counter := meter.Meter(calls=[])):
        result = work()
    return result, counter


def test_pieces_are_counted_as_one_pipelined_call(ranks):
    def work(rank):
        spy = mock.patch.object(half.routes, "sum_in_place", wraps=half.routes.sum_in_place)
        with in_pieces(), emulation.over(FAST), spy as pieces:
            _, counter = calls_of(lambda: steps(rank, "fp16", torch.float32, count=1))
        assert [piece.args[2] for piece in pieces.call_args_list] == [True] * 11
        return [(c.kind, c.bytes) for c in counter.calls if c.pipelined], counter.pipelined_s > 0

    assert ranks(3, work) == [([("all_reduce", 2 * sum(map(math.prod, SHAPES)))], True)] * 3


@dtypes
@pytest.mark.parametrize("spec", ["gossip:rounds=2", "gossip:topology=exponential"])
def test_mixing_in_shared_memory_gives_and_counts_what_sends_do(ranks, spec, dtype):
    def work(rank):
        found = []
        for sends in (False, True):
            refused = mock.patch.object(neighbors, "mix_in_place", return_value=False)
            small = mock.patch.object(neighbors, "_SMALLEST_PIECE_BYTES", 20_000)
            unused = mock.patch.object(neighbors, "SendRecv", None)
            with refused if sends else unused, small:
                result, counter = calls_of(lambda: steps(rank, spec, dtype))
            found.append((result, counter.calls, counter.send_rounds))
        assert torch.equal(found[0][0], found[1][0])
        assert found[0][1:] == found[1][1:]

    for size in (2, 4):
        ranks(size, work)


def test_neighbours_choose_one_way_whatever_their_tensors_and_kernels(ranks):
    def work(rank):
        class Tagged(torch.Tensor):
            pass

        model = torch.nn.Linear(3, 1, bias=False)
        grad = torch.full((1, 3), float(rank))
        model.weight.grad = grad.as_subclass(Tagged) if rank == 1 else grad
        with dispatch.using("torch" if rank == 2 else "fused"):
            aggbench.create("gossip").agg_grad()(model)
        return model.weight.grad[0, 0].item()

    assert ranks(3, work) == pytest.approx([1, 1, 1])


@dtypes
def test_an_interrupted_outer_exchange_leaves_the_weights(dtype):
    model, strategy = torch.nn.Linear(3, 2, dtype=dtype), aggbench.create("diloco:period=1")
    strategy.agg_model()(model)
    before = [parameter.data.add_(1).clone() for parameter in model.parameters()]
    interrupted = mock.patch.object(aggbench.exchanges, "exact", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        strategy.agg_model()(model)
    assert all(map(torch.equal, before, model.parameters()))


def test_neighbours_with_other_sizes_get_an_error(ranks):
    def work(rank):
        pairs = dist.new_group(backend="aggbench")._shm.pairs
        with pytest.raises(dist.DistBackendError, match="pass the same sizes"):
            pairs.mix([torch.ones(100_000 + rank)], 0.5, {1 - rank: 0.5}, [1 - rank])

    ranks(2, work)


def test_threads_share_a_sum_and_still_refuse_a_mismatch(ranks):
    def work(rank):
        with (
            mock.patch.object(transport.os, "sched_getaffinity", return_value=range(9)),
            mock.patch.object(torch, "get_num_threads", return_value=3 + rank),
        ):
            group = dist.new_group(backend="aggbench")
        assert group.threads == 3
        with mock.patch.object(collectives, "_LEAST_THREAD_BYTES", 50_000):
            results = [steps(rank, "allreduce", torch.float32, group=group)]
            with pytest.raises(dist.DistBackendError, match="different collectives"):
                dist.all_reduce(torch.ones(100_000 if rank else 10), group=group)
            results += [steps(rank, "allreduce", torch.bfloat16, group=group)]
        dist.destroy_process_group(group)
        return results

    for results in ranks(3, work):
        for result in results:
            given = [[gradient(r, step, result.dtype) for step in range(3)] for r in range(3)]
            total = sum(torch.stack(each).float() for each in given)
            assert torch.equal(result, (total / 3).to(result.dtype))
