"""The backend beside stock gloo, in the same processes and on the same calls."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from aggbench.backend import emulation
from aggbench.backend.shm.collectives import SLOT_BYTES
from aggbench.network import Link

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("ignore::FutureWarning")]
GROUPS = pytest.mark.parametrize(
    ("n", "backend"), [(1, "shm"), (2, "shm"), (3, "shm"), (3, "gloo")]
)
Op = dist.ReduceOp

# Those with a kernel on shared memory, and some that are reduced in another way.
REDUCTIONS = [
    (torch.float32, Op.SUM),
    (torch.float32, Op.AVG),
    (torch.float32, Op.PRODUCT),
    (torch.float32, Op.MIN),
    (torch.bfloat16, Op.SUM),
    (torch.int64, Op.MAX),
    (torch.uint8, Op.SUM),
    (torch.int32, Op.BXOR),
]


@contextmanager
def stock_group():
    stock = dist.new_group(backend="gloo")
    yield stock
    dist.barrier()
    dist.destroy_process_group(stock)


class Call:
    """A random call, as its tensors' numbers of rows and two ways to start it.

    All ranks draw the same one. With `inputs` of None, it works on its outputs in place.
    """

    def __init__(self, draw, rank, n):
        self.kind = draw.choice([name[1:] for name in vars(Call) if name[0] == "_" != name[1]])
        (self.dtype, self.op), self.root = draw.choice(REDUCTIONS), draw.randrange(n)
        long = SLOT_BYTES // self.dtype.itemsize // 2 + draw.randint(-1, 1)
        self.rows = long if draw.random() < 0.03 else draw.choice([1, 2, 7, 600])
        self.splits = [[draw.randint(0, self.rows) for _ in range(n)] for _ in range(n)]
        self.rank, self.n, self.is_root = rank, n, rank == self.root
        self.outputs, self.inputs, *ways = getattr(self, f"_{self.kind}")()
        self.start, self.is_async = draw.choice(ways), draw.random() < 0.5

    def run(self, group, outputs, inputs):
        work = self.start(group, outputs, inputs, group=group, async_op=self.is_async)
        if work is not None:
            work.wait()

    def _all_reduce(self):
        return (
            [self.rows],
            None,
            lambda g, o, i, **how: dist.all_reduce(o[0], self.op, **how),
            lambda g, o, i, **how: g.allreduce(o[0], self.op),
            lambda g, o, i, **how: g.allreduce(o, op=self.op, timeout=timedelta(minutes=1)),
        )

    def _all_reduce_coalesced(self):
        return (
            [self.rows] * 3,
            None,
            lambda g, o, i, **how: dist.all_reduce_coalesced(o, self.op, **how),
        )

    def _reduce(self):
        return (
            [self.rows],
            None,
            lambda g, o, i, **how: dist.reduce(o[0], self.root, self.op, **how),
            lambda g, o, i, **how: g.reduce(o[0], self.root, self.op),
        )

    def _broadcast(self):
        return (
            [self.rows],
            None,
            lambda g, o, i, **how: dist.broadcast(o[0], self.root, **how),
            lambda g, o, i, **how: g.broadcast(o[0], root=self.root),
        )

    def _all_gather(self):
        return (
            [self.rows] * self.n,
            [self.rows],
            lambda g, o, i, **how: dist.all_gather(o, i[0], **how),
            lambda g, o, i, **how: dist.all_gather_coalesced([[each] for each in o], i, **how),
            lambda g, o, i, **how: g.allgather(o, i[0]),
            lambda g, o, i, **how: g.allgather(output_tensors=[o], input_tensors=i),
        )

    def _all_gather_into_tensor(self):
        return (
            [self.rows * self.n],
            [self.rows],
            lambda g, o, i, **how: dist.all_gather_into_tensor(*o, *i, **how),
            lambda g, o, i, **how: g._allgather_base(*o, *i),
        )

    def _gather(self):
        return (
            [self.rows] * self.n * self.is_root,
            [self.rows],
            lambda g, o, i, **how: dist.gather(i[0], o, self.root, **how),
            lambda g, o, i, **how: g.gather(o, i[0], self.root),
        )

    def _scatter(self):
        return (
            [self.rows],
            [self.rows] * self.n * self.is_root,
            lambda g, o, i, **how: dist.scatter(o[0], i, self.root, **how),
            lambda g, o, i, **how: g.scatter(o[0], i, self.root),
        )

    def _reduce_scatter(self):
        return (
            [self.rows],
            [self.rows] * self.n,
            lambda g, o, i, **how: dist.reduce_scatter(o[0], i, self.op, **how),
            lambda g, o, i, **how: g.reduce_scatter(o[0], i, self.op),
        )

    def _reduce_scatter_tensor(self):
        return (
            [self.rows],
            [self.rows * self.n],
            lambda g, o, i, **how: dist.reduce_scatter_tensor(*o, *i, self.op, **how),
        )

    def _all_to_all(self):
        return (
            [self.rows] * self.n,
            [self.rows] * self.n,
            lambda g, o, i, **how: dist.all_to_all(o, i, **how),
            lambda g, o, i, **how: g.alltoall(o, i),
        )

    def _all_to_all_single(self):
        sends, receives = self.splits[self.rank], [each[self.rank] for each in self.splits]
        return (
            [sum(receives)],
            [sum(sends)],
            lambda g, o, i, **how: dist.all_to_all_single(*o, *i, receives, sends, **how),
            lambda g, o, i, **how: g.alltoall_base(*o, *i, receives, sends),
        )


def place(call, draw):
    """Where a rank's tensors lie in one buffer, as (shape, strides, offset), and its length."""
    gap = 4 * max(call.outputs + (call.inputs or []), default=0) + 8

    def view(rows, offset, *more):
        return (rows, 2), draw.choice([(2, 1)] * 4 + [(1, rows), (4, 2), *more]), offset

    outputs = [view(rows, index * gap) for index, rows in enumerate(call.outputs)]
    if len(outputs) > 1 and draw.random() < 0.2:
        outputs[-1] = outputs[0]
    inputs = []
    for index, rows in enumerate(call.inputs or [], start=len(outputs) + 1):
        aliased = draw.randrange(len(outputs) or 1) * gap
        aliased += draw.choice([0, 0, 1, 2 * rows * draw.randrange(call.n)])
        inputs.append(view(rows, aliased if draw.random() < 0.4 else index * gap, (0, 1)))
    return outputs, inputs, (len(outputs) + len(inputs) + 3) * gap


def compare(rank, calls, link, group=None):
    """gloo ignores strides and races on aliases, so it gets contiguous copies of the tensors."""
    n, own, kinds = dist.get_world_size(), random.Random(rank), set()
    values = torch.Generator().manual_seed(rank)
    with stock_group() as stock, emulation.over(link):
        for seed in range(calls):
            call = Call(random.Random(seed), rank, n)
            *sides, length = place(call, own)
            ours = torch.randint(0, 5, (length,), generator=values).to(call.dtype)
            expected = ours.clone()
            outputs, inputs = ([expected.as_strided(*each) for each in side] for side in sides)
            copies = [[t.clone(memory_format=torch.contiguous_format) for t in outputs]]
            copies.append([t.clone(memory_format=torch.contiguous_format) for t in inputs])
            call.run(stock, *copies)
            for output, result in zip(outputs, copies[0], strict=True):
                output.copy_(result)
            views = ([ours.as_strided(*each) for each in side] for side in sides)
            call.run(group or dist.group.WORLD, *views)
            # gloo leaves partial sums with the ranks that are not a reduce's root.
            if (call.kind != "reduce" or call.is_root) and not ours.equal(expected):
                what = f"seed {seed}: {call.kind} ({call.op}) of {call.dtype} at {sides}"
                assert_close(ours, expected, msg=lambda text, what=what: f"{what}\n{text}")
            kinds.add(call.kind)
    return len(kinds)


@GROUPS
def test_random_calls_give_what_stock_gloo_gives(ranks, n, backend):
    assert ranks(n, compare, 200, None, backend=backend) == [12] * n


def test_random_calls_give_the_same_over_a_link(ranks):
    assert ranks(3, compare, 100, Link(1e11)) == [12] * 3


def test_all_gather_into_its_own_input(everywhere):
    def work(rank):
        mine = torch.tensor(rank + 1)
        parts = [mine, *torch.zeros(dist.get_world_size() - 1, dtype=torch.int64)]
        dist.all_gather(parts, mine)
        return [int(part) for part in parts]

    assert everywhere(work) == [[1, 2, 3][: everywhere.size]] * everywhere.size


def ones(count, length=2, dtype=None):
    return list(torch.ones(count, length, dtype=dtype))


BAD_CALLS = {
    "premultiplied all-reduce": lambda g, n: g.allreduce(ones(1), dist._make_nccl_premul_sum(2.0)),
    "premultiplied reduce": lambda g, n: g.reduce(*ones(1), 0, dist._make_nccl_premul_sum(2.0)),
    "premultiplied reduce-scatter": lambda g, n: dist.reduce_scatter_tensor(
        torch.ones(1), torch.ones(n), dist._make_nccl_premul_sum(2.0), g, True
    ),
    "bitwise op on floats": lambda g, n: g.allreduce(ones(1), Op.BOR),
    "sparse maximum": lambda g, n: g.allreduce(torch.ones(2).to_sparse(), Op.MAX),
    "no such root to reduce to": lambda g, n: g.reduce(*ones(1), n),
    "no such root to gather to": lambda g, n: g.gather([], *ones(1), n),
    "no such root to scatter from": lambda g, n: g.scatter(*ones(1), [], n),
    "no such root to broadcast from": lambda g, n: g.broadcast(*ones(1), n),
    "too many outputs": lambda g, n: g.allgather(ones(n + 1), *ones(1)),
    "too many inputs": lambda g, n: g.reduce_scatter(*ones(1), ones(n + 1)),
    "too many on both sides": lambda g, n: g.alltoall(ones(n + 1), ones(n + 1)),
    "outputs of another dtype": lambda g, n: g.allgather(ones(n, 2, torch.int32), *ones(1)),
    "an output of another size": lambda g, n: g.reduce_scatter(*ones(1, 3), ones(n)),
    "two dtypes coalesced": lambda g, n: g.allreduce_coalesced(ones(1) + ones(1, 2, torch.int32)),
    "nothing coalesced": lambda g, n: g.allreduce_coalesced([]),
    "splits that leave a row": lambda g, n: g.alltoall_base(*ones(2, n + 1), [1] * n, [1] * n),
}


@pytest.mark.parametrize(("n", "backend"), [(1, "shm"), (2, "shm"), (2, "gloo")])
def test_what_stock_gloo_refuses_is_refused(ranks, n, backend):
    def work(rank):
        for call in BAD_CALLS.values():
            with stock_group() as stock, pytest.raises((RuntimeError, ValueError)):
                call(stock, n).wait()
            with pytest.raises(ValueError):  # noqa: PT011
                call(dist.group.WORLD, n)
        dist.all_reduce(total := torch.tensor(rank + 1.0))
        return total.item()

    assert ranks(n, work, backend=backend) == [n * (n + 1) / 2] * n


SHORT, LONG = timedelta(seconds=0.1), timedelta(hours=1)


def pass_a_message(group, timeout):
    call = group.send if group.rank() else group.recv
    call(ones(1), 1 - group.rank(), 0).wait(timeout)


def after(change):
    return lambda group, timeout: (change(timeout, group), group.allreduce(ones(1)).wait())


def blocking_all_reduce(group, timeout):
    options = dist.AllreduceOptions()
    options.asyncOp, options.timeout = False, timeout
    group.allreduce(ones(1), options).wait()


# The ways to give a call a timeout other than the one that its group had.
TIMEOUTS = {
    "set_timeout": after(lambda timeout, group: group.set_timeout(timeout)),
    "_set_pg_timeout": after(lambda *arguments: dist.distributed_c10d._set_pg_timeout(*arguments)),
    "options": blocking_all_reduce,
    "barrier": lambda g, timeout: g.barrier(timeout=timeout).wait(),
    "monitored_barrier": lambda g, timeout: g.monitored_barrier(timeout),
    "broadcast": lambda g, timeout: g.broadcast(*ones(1), 1, timeout).wait(),
    "all_gather": lambda g, timeout: g.allgather(ones(2), *ones(1), timeout).wait(),
    "reduce": lambda g, timeout: g.reduce(*ones(1), 0, timeout=timeout).wait(),
    "all_to_all": lambda g, timeout: g.alltoall_base(*ones(2), [], [], timeout).wait(),
    "recv": pass_a_message,
}


def meet_late(rank, link):
    """Each way is tried at once, on two groups: one that rank 1 is late for, and one it skips."""
    late, skipped = ({name: dist.new_group() for name in TIMEOUTS} for _ in range(2))
    for name in TIMEOUTS:
        late[name].set_timeout(SHORT)
        skipped[name].set_timeout(LONG)
    dist.barrier()
    with ThreadPoolExecutor(2 * len(TIMEOUTS)) as threads, emulation.over(link):
        time.sleep(0.5 * rank)
        calls = [(name, late, LONG) for name in TIMEOUTS]
        calls += [(name, skipped, SHORT) for name in TIMEOUTS if rank == 0]
        futures = [threads.submit(TIMEOUTS[name], on[name], limit) for name, on, limit in calls]
        errors = [future.exception() for future in futures]
    dist.barrier()
    for group in [*late.values(), *skipped.values()]:
        dist.destroy_process_group(group)
    return [
        (name, limit)
        for (name, _, limit), error in zip(calls, errors, strict=True)
        if isinstance(error, RuntimeError) != (limit == SHORT)
    ]


@pytest.mark.parametrize(
    ("backend", "link"), [("stock", None), ("shm", None), ("gloo", None), ("shm", Link(1e9))]
)
def test_a_timeout_of_a_call_s_own_replaces_its_group_s(ranks, backend, link):
    assert ranks(2, meet_late, link, backend=backend) == [[], []]
