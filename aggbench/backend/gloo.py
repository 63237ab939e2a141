"""The transport that hands tensors to stock gloo."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.backend.staging import as_bytes
from aggbench.backend.work import Work


def _bytes(tensors: list[Tensor]) -> list[Tensor]:
    return [*map(as_bytes, tensors)]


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

    Each takes contiguous host tensors to write, those to read, and whether the caller will wait
    at once. It returns a handle, or None if the operation has ended.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.rank, self.size, self._store, self.timeout = rank, size, store, timeout
        store = dist.PrefixStore("gloo", store)
        with _batch_scheduling():
            self.gloo: Any = dist.ProcessGroupGloo(store, rank, size, timeout)

    def for_control(self) -> "GlooTransport":
        """A transport among the same ranks whose calls have an order of their own."""
        store = dist.PrefixStore("control", self._store)
        return GlooTransport(store, self.rank, self.size, self.timeout)

    def close(self) -> None:
        """gloo ends its threads when the last reference to it goes."""

    def all_reduce(self, outputs: list[Tensor], _: list[Tensor], blocking: bool, op: Any) -> Any:
        joined = outputs[0] if len(outputs) == 1 else torch.cat([t.view(-1) for t in outputs])
        options: Any = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.SUM if op == dist.ReduceOp.AVG else op

        def after() -> None:
            if op == dist.ReduceOp.AVG:
                joined.div_(
                    self.size, rounding_mode=None if joined.is_floating_point() else "trunc"
                )
            if len(outputs) > 1:
                for tensor, part in zip(
                    outputs, joined.split([t.numel() for t in outputs]), strict=True
                ):
                    tensor.view(-1).copy_(part)

        return Work(self.gloo.allreduce([joined], options), outputs, after)

    def all_gather(self, outputs: list[Tensor], inputs: list[Tensor], blocking: bool) -> Any:
        return self.gloo.allgather([_bytes(outputs)], _bytes(inputs))

    def broadcast(
        self, outputs: list[Tensor], inputs: list[Tensor], blocking: bool, root: int
    ) -> Any:
        options = dist.BroadcastOptions()
        options.rootRank = root
        return self.gloo.broadcast(_bytes(outputs or inputs), options)

    def all_to_all(
        self,
        outputs: list[Tensor],
        inputs: list[Tensor],
        blocking: bool,
        output_bytes: list[int],
        input_bytes: list[int],
    ) -> Any:
        return self.gloo.alltoall_base(*_bytes(outputs + inputs), output_bytes, input_bytes)

    def barrier(self, _: list[Tensor], __: list[Tensor], blocking: bool) -> Any:
        return self.gloo.barrier()

    def send(self, _: list[Tensor], inputs: list[Tensor], __: bool, peer: int, tag: int) -> Any:
        return self.gloo.send(_bytes(inputs), peer, tag)

    def recv(self, outputs: list[Tensor], _: list[Tensor], __: bool, peer: int, tag: int) -> Any:
        if peer < 0:
            return self.gloo.recv_anysource(_bytes(outputs), tag)
        return self.gloo.recv(_bytes(outputs), peer, tag)

    def reduce(self, outputs: list[Tensor], _: list[Tensor], blocking: bool, options: Any) -> Any:
        return self.gloo.reduce(outputs, options)

    def gather(self, outputs: list[Tensor], inputs: list[Tensor], _: bool, options: Any) -> Any:
        return self.gloo.gather([_bytes(outputs)] if outputs else [], _bytes(inputs), options)

    def scatter(self, outputs: list[Tensor], inputs: list[Tensor], _: bool, options: Any) -> Any:
        return self.gloo.scatter(_bytes(outputs), [_bytes(inputs)] if inputs else [], options)
