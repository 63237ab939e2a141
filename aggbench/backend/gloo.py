"""The transport that hands tensors to stock gloo."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import torch_private
from aggbench.backend.staging import as_bytes, concatenated
from aggbench.backend.work import CallOptions, Work

Tensors = list[Tensor]

_SUM, _AVG = dist.ReduceOp.SUM, dist.ReduceOp.AVG
_ELEMENTWISE: dict[Any, Any] = {
    _SUM: torch.add,
    _AVG: torch.add,
    dist.ReduceOp.PRODUCT: torch.mul,
    dist.ReduceOp.MIN: torch.minimum,
    dist.ReduceOp.MAX: torch.maximum,
    dist.ReduceOp.BAND: torch.bitwise_and,
    dist.ReduceOp.BOR: torch.bitwise_or,
    dist.ReduceOp.BXOR: torch.bitwise_xor,
}


def _bytes(tensors: list[Tensor]) -> list[Tensor]:
    return [*map(as_bytes, tensors)]


def _divide(total: Tensor, size: int) -> None:
    is_exact = total.is_floating_point() or total.is_complex()
    total.div_(size, rounding_mode=None if is_exact else "trunc")


def _reduce_rows(output: Tensor, rows: Tensor, op: Any) -> None:
    """In rank order, and 16-bit floats in float32, as shared memory does."""
    total = rows[0].float() if rows.is_floating_point() and rows.itemsize < 4 else rows[0]
    for row in rows[1:]:
        _ELEMENTWISE[op](total, row, out=total)
    if op == _AVG:
        _divide(total, len(rows))
    output.data.view(-1).copy_(total)


@contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Threads that start in this block do not take a core from another when they wake.

    gloo's event thread would take it from the thread whose lock it needs, and then spin for a
    whole time slice. With no core to spare, that adds milliseconds to a call.
    """
    changed = False
    with suppress(AttributeError, OSError):  # Only Linux has the policy.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


class GlooTransport:
    """The operations that the backend is built from.

    Each takes contiguous host tensors to write, those to read, and the call's options. It returns
    a handle, or None if the operation has ended.
    """

    name = "gloo"

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.rank, self.size, self._store = rank, size, store
        store = dist.PrefixStore("gloo", store)
        with _batch_scheduling():
            self.gloo: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self.group_timeout = torch_private.timeout_getter(self.gloo)

    def for_control(self) -> "GlooTransport":
        """A transport among the same ranks whose calls have an order of their own."""
        store = dist.PrefixStore("control", self._store)
        other = GlooTransport(store, self.rank, self.size, self.group_timeout())
        other.group_timeout = self.group_timeout
        return other

    def drain(self) -> None:
        """Wait for the collectives in flight, which gloo does itself before it ends."""

    def close(self) -> None:
        """gloo ends its threads when the last reference to it goes."""

    def _opts(self, kind: Any, options: CallOptions, **fields: Any) -> Any:
        opts = kind()
        opts.timeout = options.timeout or self.group_timeout()
        for name, value in fields.items():
            setattr(opts, name, value)
        return opts

    def all_reduce(self, outputs: Tensors, _: Tensors, options: CallOptions, op: Any) -> Any:
        joined = outputs[0] if len(outputs) == 1 else torch.cat([t.view(-1) for t in outputs])

        def after() -> None:
            if op == _AVG:
                _divide(joined.data, self.size)
            if len(outputs) > 1:
                for tensor, part in zip(
                    outputs, joined.split([t.numel() for t in outputs]), strict=True
                ):
                    tensor.data.view(-1).copy_(part)

        return Work(self._all_reduce(joined, options, _SUM if op == _AVG else op), outputs, after)

    def _all_reduce(self, tensor: Tensor, options: CallOptions, op: Any) -> Any:
        opts = self._opts(dist.AllreduceOptions, options, reduceOp=op)
        return self.gloo.allreduce([tensor], opts)

    def sum_sparse(self, tensors: Tensors, options: CallOptions) -> Any:
        return self.gloo.allreduce(tensors, self._opts(dist.AllreduceOptions, options))

    def reduce_scatter(
        self, outputs: Tensors, inputs: Tensors, options: CallOptions, op: Any
    ) -> Any:
        """An all-to-all and a local reduction. gloo's own is a whole all-reduce."""
        (output,), sends = outputs, [part.nbytes for part in inputs]
        rows = torch.empty(self.size, output.numel(), dtype=output.dtype, device="cpu")
        whole = concatenated(inputs)
        job = self.all_to_all([rows], [whole], options, [output.nbytes] * self.size, sends)
        return Work(job, outputs, partial(_reduce_rows, output, rows, op))

    def all_gather(self, outputs: Tensors, inputs: Tensors, options: CallOptions) -> Any:
        opts = self._opts(torch_private.AllgatherOptions, options)
        return self.gloo.allgather([_bytes(outputs)], _bytes(inputs), opts)

    def broadcast(self, outputs: Tensors, inputs: Tensors, options: CallOptions, root: int) -> Any:
        opts = self._opts(dist.BroadcastOptions, options, rootRank=root)
        return self.gloo.broadcast(_bytes(outputs or inputs), opts)

    def all_to_all(
        self,
        outputs: Tensors,
        inputs: Tensors,
        options: CallOptions,
        output_bytes: list[int],
        input_bytes: list[int],
    ) -> Any:
        opts = self._opts(dist.AllToAllOptions, options)
        return self.gloo.alltoall_base(*_bytes(outputs + inputs), output_bytes, input_bytes, opts)

    def barrier(self, _: Tensors, __: Tensors, options: CallOptions) -> Any:
        return self.gloo.barrier(self._opts(dist.BarrierOptions, options))

    def monitored_barrier(
        self, _: Tensors, __: Tensors, ___: CallOptions, timeout: timedelta | None, wait_all: bool
    ) -> None:
        """Here alone a timeout of zero is one, rather than none."""
        self.gloo.monitored_barrier(self.group_timeout() if timeout is None else timeout, wait_all)

    def send(self, _: Tensors, inputs: Tensors, __: CallOptions, peer: int, tag: int) -> Any:
        return self.gloo.send(_bytes(inputs), peer, tag)

    def recv(self, outputs: Tensors, _: Tensors, __: CallOptions, peer: int, tag: int) -> Any:
        if peer < 0:
            return self.gloo.recv_anysource(_bytes(outputs), tag)
        return self.gloo.recv(_bytes(outputs), peer, tag)

    def reduce(self, outputs: Tensors, _: Tensors, options: CallOptions, op: Any, root: int) -> Any:
        job = self._reduce(outputs[0], options, _SUM if op == _AVG else op, root)
        divides = op == _AVG and self.rank == root
        after = partial(_divide, outputs[0].data, self.size) if divides else None
        return Work(job, outputs, after)

    def _reduce(self, tensor: Tensor, options: CallOptions, op: Any, root: int) -> Any:
        opts = self._opts(dist.ReduceOptions, options, reduceOp=op, rootRank=root)
        return self.gloo.reduce([tensor], opts)

    def gather(self, outputs: Tensors, inputs: Tensors, options: CallOptions, root: int) -> Any:
        opts = self._opts(dist.GatherOptions, options, rootRank=root)
        return self.gloo.gather([_bytes(outputs)] if outputs else [], _bytes(inputs), opts)

    def scatter(self, outputs: Tensors, inputs: Tensors, options: CallOptions, root: int) -> Any:
        opts = self._opts(dist.ScatterOptions, options, rootRank=root)
        return self.gloo.scatter(_bytes(outputs), [_bytes(inputs)] if inputs else [], opts)
