"""`aggbench.comm`'s collectives on Python values."""

import math
import threading
import time
from collections import namedtuple
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import aggbench
from aggbench import comm
from aggbench.backend import meter, routes

Pair = namedtuple("Pair", "left right")


def nest(rank):
    items = {
        "count": 2**70 + rank,
        "loss": 0.1 * (rank + 1),
        "pair": Pair(torch.full((2, 3), rank + 1.0).T, [torch.tensor(rank + 2), np.float32(rank)]),
        7: torch.tensor([rank + 0.5], dtype=torch.float64, requires_grad=True),
    }
    return dict(reversed(items.items())) if rank % 2 else items


@pytest.mark.parametrize(
    ("op", "reference"),
    [
        ("SUM", sum),
        ("avg", lambda v: sum(v) / len(v)),
        ("min", min),
        ("Max", max),
        ("product", math.prod),
    ],
)
def test_all_reduce_keeps_the_structure_and_the_input(everywhere, op, reference):
    def work(rank):
        given = nest(rank)
        return given, comm.all_reduce(given, op)

    n = everywhere.size
    for rank, (before, after) in enumerate(everywhere(work)):
        assert before["pair"].left.unique() == rank + 1
        assert list(after) == list(before)
        assert after["count"] == reference([2**70 + r for r in range(n)])
        assert after["loss"] == pytest.approx(reference([0.1 * (r + 1) for r in range(n)]), 1e-15)
        assert after["pair"].left.tolist() == [[reference(range(1, n + 1))] * 2] * 3
        assert after["pair"].right == [reference(range(2, n + 2)), reference(range(n))]
        assert after[7].item() == reference([r + 0.5 for r in range(n)])


def test_awkward_values(everywhere):
    def work(rank):
        with_nan = torch.tensor([math.nan if rank == 1 else 1.0, rank])
        with pytest.raises(OverflowError, match="uint8"):
            comm.all_reduce(torch.tensor([200], dtype=torch.uint8))
        with pytest.raises(ValueError, match="different keys"):
            comm.all_reduce({f"key{min(rank, 1)}": 1})
        for op in ("avg", "min", "max", "product"):
            with pytest.raises(ValueError, match="different keys, shapes"):
                comm.all_reduce(torch.ones((2, 3) if rank else (3, 2)), op)
        assert comm.all_reduce(torch.tensor(1.5) if rank else 0, "MEAN").dtype == torch.float32
        return (
            comm.all_reduce(0.5 if rank else 0),
            comm.all_reduce(torch.tensor([40000.0], dtype=torch.float16), "avg"),
            comm.all_reduce([torch.tensor([True]), torch.tensor([3], dtype=torch.int16)]),
            comm.all_reduce([torch.ones(1), torch.tensor([1 + 2j]), torch.empty(0, 2)]),
            [comm.all_reduce([with_nan, with_nan[0].item()], op) for op in ("min", "max")],
            comm.all_reduce(list(range(20_000)))[-1],
        )

    n = everywhere.size
    for mixed, half, integers, (_, wave, empty), extremes, long in everywhere(work):
        assert (mixed, half.item(), half.dtype) == (0.5 * (n - 1), 40000, torch.float16)
        assert [(t.item(), t.dtype) for t in integers] == [(n, torch.int64), (3 * n, torch.int16)]
        assert (wave.item(), empty.shape, long) == (n + 2j * n, (0, 2), 19_999 * n)
        assert all(tensor[0].isnan() and math.isnan(number) for tensor, number in extremes)
        assert [tensor[1] for tensor, _ in extremes] == [0, n - 1]


def test_in_place_and_one_collective_for_each_dtype(ranks):
    def work(rank):
        tensors = [torch.ones(3), torch.ones(2, 2).T, torch.ones(1, dtype=torch.int64)]
        given = {"tensors": tensors, "numbers": [1, 0.5] * 10}
        with meter.recording() as counted:
            assert comm.all_reduce(given, inplace=True) is given
        return counted.operations.total(), [t.sum().item() for t in tensors], given["numbers"][:2]

    assert ranks(3, work) == [(3, [9, 12, 3], [3, 1.5])] * 3


def test_gather_of_uneven_rows_and_of_text(everywhere):
    def work(rank):
        rows = torch.full((2, rank), rank, dtype=torch.int16).T
        with pytest.raises(ValueError, match="first dimension only"):
            comm.all_gather(torch.ones(1, 1 + rank))
        with pytest.raises(ValueError, match="only some ranks"):
            comm.all_gather(torch.ones(1) if rank else 1)
        return (
            [comm.all_gather(x) for x in (rows, rows if rank else torch.tensor([]), rows[:0])],
            comm.all_gather(torch.tensor(rank > 0)).tolist(),
            comm.all_gather("語\0é" * 1000 * rank),
            comm.all_gather(2**80 + rank),
        )

    each = range(everywhere.size)
    for (rows, again, none), flags, texts, numbers in everywhere(work):
        assert rows.tolist() == again.tolist() == [[r, r] for r in each for _ in range(r)]
        assert (rows.dtype, again.dtype, none.shape) == (torch.int16, torch.int16, (0, 2))
        assert flags == [r > 0 for r in each]
        assert texts == ["語\0é" * 1000 * r for r in each]
        assert numbers == [2**80 + r for r in each]


def test_broadcast(everywhere):
    def work(rank):
        mine = torch.full((rank + 1,), rank)
        with pytest.raises(TypeError, match="set"):
            comm.broadcast({1} if rank == 0 else None)
        sent = {"a": (torch.eye(2).bfloat16(), "x"), "b": None} if rank == 1 else None
        return comm.broadcast(sent, 1), comm.broadcast(mine, src=1).tolist(), mine.tolist()

    for rank, (tree, received, mine) in enumerate(everywhere(work)):
        assert (tree["a"][0].tolist(), tree["a"][1], tree["b"]) == ([[1, 0], [0, 1]], "x", None)
        assert (received, mine) == ([1, 1], [rank] * (rank + 1))


@pytest.mark.parametrize("backend", ["shm", "stock"])
def test_ranks_are_relative_to_a_subgroup(ranks, backend):
    def work(rank):
        group = dist.new_group([1, 2])
        if rank == 0:
            with pytest.raises(ValueError, match="not a member"):
                comm.all_reduce(1, group=group)
            return None
        comm.barrier(group=group)
        result = [f(rank, group=group) for f in (comm.all_reduce, comm.all_gather, comm.broadcast)]
        result += [f(group=group) for f in (comm.rank, comm.world_size, comm.backend, comm.device)]
        dist.destroy_process_group(group)
        return [*result, comm.local_rank()]

    name, cpu = backend.replace("stock", "gloo"), torch.device("cpu")
    expected = [[3, [1, 2], 1, r - 1, 2, name, cpu, r] for r in (1, 2)]
    assert ranks(3, work, backend=backend)[1:] == expected


@given(
    st.recursive(
        st.integers() | st.floats(allow_nan=False),
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    )
)
def test_with_no_group_values_come_back_as_they_were(tree):
    assert comm.all_reduce(tree) == comm.broadcast(tree) == tree


def test_with_no_group_and_bad_input():
    tensor = torch.ones(2)
    comm.barrier()
    for result in (comm.all_reduce(tensor), comm.all_gather(tensor), comm.broadcast(tensor)):
        assert result.add_(1).tolist() == [2, 2]
    assert (comm.rank(), comm.world_size(), comm.backend(), comm.all_gather("a")) == (
        0,
        1,
        None,
        ["a"],
    )
    with pytest.raises(TypeError, match=r"x\['a'\]\[0\] is a str"):
        comm.all_reduce({"a": ["text"]})
    with pytest.raises(TypeError, match="list"):
        comm.all_gather([1])
    with pytest.raises(ValueError, match="unknown op"):
        comm.all_reduce(1, "median")
    with pytest.raises(ValueError, match="inplace"):
        comm.all_reduce(torch.tensor([1]), "avg", inplace=True)
    with pytest.raises(ValueError, match="no rank 1"):
        comm.broadcast(1, 1)


def test_beside_nccl_a_value_goes_by_the_device_if_any_rank_has_it_there(ranks):
    """Stock gloo stands in for the pair of backends, which needs a GPU."""

    def work(rank):
        world, host, gpu = dist.group.WORLD, torch.device("cpu"), torch.device("cuda", 1)
        control = routes.control(None)
        assert routes.for_values(host, ["cuda", "cpu"], None) == (control, host)
        with mock.patch.object(dist, "get_backend_config", return_value="cpu:gloo,cuda:nccl"):
            assert routes.for_values(host, ["cpu", "cpu"], None) == (control, host)
            assert routes.for_values(host, ["cuda", "cpu"], None) == (world, torch.device("cuda"))
            assert routes.for_values(gpu, ["cuda", "cpu"], None) == (world, gpu)

    ranks(2, work, backend="stock")


@pytest.mark.parametrize("backend", ["shm", "gloo", "stock"])
def test_a_peer_that_never_comes_gives_the_timeout_s_own_error(ranks, backend):
    def work(rank):
        for call in (
            lambda group: comm.all_reduce(1, group=group),
            lambda group: comm.all_reduce(torch.ones(2), group=group),
            lambda group: comm.broadcast(1, 1, group=group),
            lambda group: aggbench.create("topk", group=group).agg_grad()(torch.nn.Linear(1, 1)),
        ):
            comm.all_reduce(0, group=(group := dist.new_group()))
            for each in (group, routes.control(group)):
                each.set_timeout(timedelta(seconds=0.05))
            if rank == 0:
                with pytest.raises(RuntimeError, match=r"(?i)timed out"):
                    call(group)
            dist.barrier()
            dist.destroy_process_group(group)

    ranks(2, work, backend=backend)


@pytest.mark.parametrize("backend", ["shm", "gloo", "stock"])
def test_control_messages_pass_while_another_thread_uses_the_group(ranks, backend):
    """As `async_save` does. The two threads take their turns in opposite orders on the ranks."""

    def work(rank):
        busy = torch.tensor([rank + 1.0])
        thread = threading.Thread(target=dist.all_reduce, args=[busy])
        if rank == 0:
            thread.start()
            time.sleep(0.1)
        results = comm.all_reduce(rank), comm.broadcast(f"rank {rank}")
        if rank:
            thread.start()
        thread.join()
        return *results, busy.item()

    assert ranks(3, work, backend=backend) == [(3, "rank 0", 6)] * 3
