"""Random calls on shared memory, each checked. `make soak` makes a million of them."""

import os
import random
import time

import pytest
import torch
import torch.distributed as dist

from aggbench.backend import overloads
from aggbench.backend.shm.collectives import SLOT_BYTES
from aggbench.backend.shm.lockstep import LINE
from aggbench.backend.shm.mailbox import Mailbox
from aggbench.launcher.worker import report

SIZES = (2, 3, 5, 8)
OPERATIONS = int(os.environ.get("AGGBENCH_SOAK", "400")) // len(SIZES)
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8]
REDUCTIONS = {"SUM": torch.sum, "MIN": torch.amin, "MAX": torch.amax}
LONGEST = 3 * SLOT_BYTES + 64
# Small whole numbers, whose sums are exact in every dtype. Each message starts somewhere else.
PATTERN = torch.randint(16, (LONGEST + 4096,), generator=torch.Generator().manual_seed(0)).byte()


def length(choice, dtype, n):
    """Mostly short, and otherwise within two elements of where the backend cuts a message."""
    share = SLOT_BYTES // n // LINE * LINE
    edges = [0, LINE, n * LINE, 4096]
    if choice.random() < 0.15:
        edges = [2**16, share, n * share, 2 * n * share, SLOT_BYTES, Mailbox._ring_capacity(n)]
    size = min(choice.choice(edges), LONGEST - 64) // dtype.itemsize
    return max(0, size + choice.randint(-2, 2))


def begin(choice, group, me, n, tag):
    """Draws a call and starts it if this rank is in the group. Gives its handles and checks."""
    kinds = ["all_reduce"] * 3 + ["coalesced", "all_gather", "broadcast", "all_to_all"]
    kinds += ["reduce_scatter", "reduce", "gather", "scatter", "barrier", "ring"]
    kind, dtype = choice.choice([*kinds, "in place", "mean", "mismatch"]), choice.choice(DTYPES)
    size, name, root = (
        length(choice, dtype, n),
        choice.choice(list(REDUCTIONS)),
        choice.randrange(n),
    )
    starts = [choice.randrange(4096) for _ in range(n)]
    cuts = [sorted(choice.randint(0, size) for _ in range(n - 1)) for _ in range(n)]
    options, op = {"group": group, "async_op": choice.random() < 0.4}, getattr(dist.ReduceOp, name)
    if me < 0:
        return [], []
    given = torch.stack([PATTERN[start : start + size] for start in starts])
    result = given[me].to(dtype, copy=True)
    mine, expected = result.clone(), REDUCTIONS[name](given, 0)
    if kind == "all_reduce":
        works = [dist.all_reduce(result, op, **options)]
    elif kind == "coalesced":
        works = [
            group.allreduce_coalesced(list(result.tensor_split(cuts[0])), overloads.options(op=op))
        ]
    elif kind == "all_gather":
        result, expected = mine.new_empty(n, size), given
        works = [dist.all_gather(list(result), result[me].copy_(mine) if root else mine, **options)]
    elif kind == "in place":
        result, expected = result[: size // n * n], given[:, size // n * me :][:, : size // n]
        works, expected = [dist.all_to_all_single(result, result, **options)], expected.flatten()
    elif kind == "mean":
        result, expected = n * result.float(), given.sum(0)
        works = [dist.all_reduce(result, dist.ReduceOp.AVG, **options)]
    elif kind == "mismatch":
        with pytest.raises(RuntimeError, match="different collectives"):
            dist.barrier(group) if me == root else dist.all_reduce(result, group=group)
        works, expected = [], given[me]
    elif kind == "broadcast":
        works, expected = [dist.broadcast(result, group_src=root, **options)], given[root]
    elif kind == "all_to_all":
        parts = [row.tensor_split(cut) for row, cut in zip(given, cuts, strict=True)]
        expected = torch.cat([each[me] for each in parts])
        result, sizes = mine.new_empty(len(expected)), [len(each[me]) for each in parts]
        works = [dist.all_to_all_single(result, mine, sizes, [*map(len, parts[me])], **options)]
    elif kind == "reduce_scatter":
        parts, expected = mine.tensor_split(cuts[0]), expected.tensor_split(cuts[0])[me]
        result = parts[me] if root else torch.empty_like(parts[me])
        works = [dist.reduce_scatter(result, list(parts), op, **options)]
    elif kind == "reduce":
        works = [dist.reduce(result, op=op, group_dst=root, **options)]
        expected = expected if me == root else given[me]
    elif kind == "gather":
        result, expected = mine.new_empty(n * (me == root), size), given[: n * (me == root)]
        works = [dist.gather(mine, list(result), group_dst=root, **options)]
    elif kind == "scatter":
        parts, expected = list(given.to(dtype)) if me == root else None, given[me]
        works = [dist.scatter(result.zero_(), parts, group_src=root, **options)]
    elif kind == "barrier":
        works, expected = [dist.barrier(**options)], given[me]
    else:
        works = [
            group.recv([result], (me - root) % n, tag),
            group.send([mine], (me + root) % n, tag),
        ]
        expected = given[(me - root) % n]
    return [*filter(None, works)], [(f"{kind} of {size} × {dtype} on {n} ranks", result, expected)]


def soak(rank, seed, operations):
    choice, own, size = random.Random(seed), random.Random(seed + 1 + rank), dist.get_world_size()
    members = [sorted(choice.sample(range(size), choice.randint(2, size))) for _ in range(2)]
    groups = [(dist.group.WORLD, size)] * 2 + [(dist.new_group(m), len(m)) for m in members]
    works, checks, checked = [], [], 0
    for index in range(operations):
        group, n = choice.choice(groups)
        if own.random() < 0.03:
            time.sleep(own.choice([1e-4, 1e-3, 5e-3] * 20 + [0.1]))
        started, results = begin(choice, group, dist.get_rank(group), n, index)
        works, checks = works + started, checks + results
        if choice.random() < 0.4 or index == operations - 1:
            for work in own.sample(works, len(works)):
                work.wait()
            for what, result, expected in checks:
                assert torch.equal(result, expected.to(result.dtype)), f"{what}, by call {index}"
            works, checks, checked = [], [], checked + len(checks)
            report()
    for group, _ in groups[2:]:
        dist.destroy_process_group(group)
    return checked


@pytest.mark.timeout(60 + OPERATIONS / 10)
@pytest.mark.parametrize("size", SIZES)
def test_every_result_is_right_and_nothing_hangs(pools, size):
    assert min(pools(size).run(soak, size, OPERATIONS, patience_s=60)) > OPERATIONS / 3
