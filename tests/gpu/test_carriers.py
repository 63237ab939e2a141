"""How CUDA tensors travel, as far as that can be shown with host tensors."""

import pytest
import torch
import torch.distributed as dist

from aggbench.backend import group, meter, staging, stock_meter
from aggbench.bench import cases, choices, measure, summary
from aggbench.bench.site import Site
from aggbench.network import Cluster, Link


@pytest.mark.parametrize(
    ("asked", "device", "ranks", "gpus", "link", "expected"),
    [
        ("auto", "cuda", 4, 4, None, "nccl"),
        ("auto", "cuda", 4, 2, None, "auto"),
        ("auto", "cuda", 1, 1, None, "auto"),
        ("auto", "cuda", 2, 2, Cluster(Link(1e9)), "auto"),
        ("auto", "cpu", 2, 8, None, "auto"),
        ("gloo", "cuda", 2, 2, None, "gloo"),
        ("nccl", "cuda", 1, 1, None, "nccl"),
        ("auto", "cuda", 2, 0, None, "needs a GPU, and torch finds none"),
        ("nccl", "cuda", 4, 2, None, "each of the 4 ranks, and they have 2"),
        ("nccl", "cuda", 2, 2, Cluster(Link(1e9)), "cannot be emulated on NCCL"),
        ("nccl", "cpu", 2, 2, None, "add --device cuda"),
    ],
)
def test_the_choice_of_backend(asked, device, ranks, gpus, link, expected):
    arguments = asked, device, ranks, ranks, link, gpus
    if " " in expected:
        with pytest.raises(ValueError, match=expected):
            choices.choose_carrier(*arguments, True)
    else:
        assert choices.choose_carrier(*arguments, True) == expected
        assert asked == "nccl" or choices.choose_carrier(*arguments, False) != "nccl"


def everything(rank):
    """One of each call, on three ranks."""
    mine, rows = torch.full((6,), rank + 1.0), torch.zeros(3, 6)
    gathered, swapped, part, passed = (
        torch.zeros(18),
        torch.zeros(6),
        torch.zeros(2),
        torch.zeros(6),
    )
    uneven = torch.zeros(3 * (rank + 1))
    dist.all_gather(list(rows), mine)
    dist.all_gather_into_tensor(gathered, mine)
    dist.all_to_all_single(swapped, mine)
    dist.all_to_all_single(uneven, mine, [rank + 1] * 3, [1, 2, 3])
    dist.reduce_scatter_tensor(part, mine)
    for each in [dist.isend(mine, (rank + 1) % 3), dist.irecv(passed, (rank - 1) % 3)]:
        each.wait()
    dist.broadcast(rows[0], 1)
    dist.all_reduce(mine, async_op=True).wait()
    dist.barrier()
    return [each.tolist() for each in (mine, rows, gathered, swapped, uneven, part, passed)]


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_staged_tensors_give_what_plain_ones_give(ranks, backend):
    def work(rank):
        buffers, plain = [], staging.is_plain

        def is_a_buffer(tensor):
            return any(tensor.data_ptr() - r.data_ptr() in range(r.nbytes) for r in buffers)

        def host_buffer(tensor):
            buffers.append(real_buffer(tensor))
            return buffers[-1]

        real_buffer = staging.host_buffer
        with pytest.MonkeyPatch.context() as patch:
            for module in (staging, group):
                patch.setattr(
                    module, "is_plain", lambda tensor: plain(tensor) and is_a_buffer(tensor)
                )
                patch.setattr(module, "host_buffer", host_buffer)
            return everything(rank), len(buffers)

    results, buffers = zip(*ranks(3, work, backend=backend), strict=True)
    assert list(results) == ranks(3, everything, backend="stock")
    assert min(buffers) > 10


def test_a_stock_backend_is_counted_as_ours_is(ranks):
    def work(rank):
        with stock_meter.recording(counted := meter.Meter()):
            everything(rank)
        return stock_meter.is_needed(), counted.operations

    for ours, stock in zip(ranks(3, work), ranks(3, work, backend="stock"), strict=True):
        assert (ours[0], stock[0]) == (False, True)
        assert ours[1] == stock[1]


def test_a_case_on_a_stock_backend_has_its_bytes(ranks):
    lists = (
        ["topk", "gossip"],
        [],
        ["4KiB"],
        ["packed"],
        [2],
        ["float32"],
        ["cpu"],
        ["auto"],
        ["local"],
    )
    for case in cases.plan(Site(), *lists, cases.Settings(iters=2), baseline=False):
        found = []
        for backend in ("shm", "stock"):
            ranks(2, measure.prepare, case, backend=backend)
            found.append(
                summary.summarize(ranks(2, measure.time_again, case, backend=backend), case)
            )
        assert found[0]["operations"] == found[1]["operations"]
        assert ("compute_s" in found[1]) == (case.target == "grads")
