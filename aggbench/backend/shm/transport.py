"""The transport that moves tensors through shared memory, and leaves the rest to gloo."""

import copy
from ctypes import memmove
from datetime import timedelta
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.backend.gloo import GlooTransport
from aggbench.backend.shm import reducers
from aggbench.backend.shm.collectives import NOTHING, Collectives, Span, encode_call
from aggbench.backend.shm.mailbox import Mailbox
from aggbench.backend.shm.segment import Segment
from aggbench.backend.shm.sequencer import Sequencer
from aggbench.backend.shm.watch import Watch

_OPS = {getattr(dist.ReduceOp, name.upper()): name for name in reducers.OPS}


@cache
def _reduction(dtype: torch.dtype, op: Any) -> tuple[int, int]:
    """The code of an all-reduce, and the address of its reducer or zero."""
    name = _OPS.get(op)
    reducer = reducers.reducer(dtype, name)
    call = encode_call("all_reduce", dtype, reducers.OPS.index(name) if name else len(_OPS))
    return call, 0 if reducer is None else reducer.address


def _span(tensor: Tensor) -> Span:
    return tensor.data_ptr(), tensor.nbytes


def _pieces(tensor: Tensor, sizes: list[int]) -> list[Span]:
    starts = accumulate(sizes[:-1], initial=tensor.data_ptr())
    return list(zip(starts, sizes, strict=True))


class ShmTransport(GlooTransport):
    """Raises `UnavailableError` on every rank unless all of them can share memory."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        rings_at = 2 * Collectives.bytes_needed(size)
        self._segment = Segment(store, rank, size, rings_at + Mailbox.bytes_needed(size))
        super().__init__(store, rank, size, timeout)
        self._watch = Watch(self._segment, rank, timeout.total_seconds())
        self._collectives = Collectives(self._segment, 0, rank, size, self._watch)
        self._mailbox = Mailbox(self._segment, rings_at, rank, size, self._watch)
        self._sequencer = Sequencer()

    def for_control(self) -> "ShmTransport":
        """It has the segment's second set of slots, and is for blocking collectives only."""
        other, offset = copy.copy(self), Collectives.bytes_needed(self.size)
        other._collectives = Collectives(self._segment, offset, self.rank, self.size, self._watch)
        other._sequencer = Sequencer()
        return other

    def drain(self) -> None:
        self._sequencer.drain()

    def close(self) -> None:
        self._watch.give_up(RuntimeError("it was destroyed"))
        self._sequencer.close()
        self._mailbox.close()
        self._segment.leave()

    def all_reduce(self, outputs: list[Tensor], _: list[Tensor], blocking: bool, op: Any) -> Any:
        call, reducer = _reduction(outputs[0].dtype, op)
        if not reducer:
            # Meet first, in case another rank is about to reduce something else without gloo.
            meet = partial(self._collectives.all_reduce, call, [outputs[0].new_empty(0)], 0)
            self._sequencer.start(meet, blocking=True)
            return super().all_reduce(outputs, outputs, blocking, op)
        reduce = partial(self._collectives.all_reduce, call, outputs, reducer)
        return self._sequencer.start(reduce, blocking)

    def reduce_now(self, tensors: list[Tensor], op: Any) -> int | None:
        """A blocking all-reduce. It returns the bytes reduced, or None if that takes gloo."""
        call, reducer = _reduction(tensors[0].dtype, op)
        if not reducer:
            return None
        return self._sequencer.run(self._collectives.all_reduce, call, tensors, reducer)

    def all_gather(self, outputs: list[Tensor], inputs: list[Tensor], blocking: bool) -> Any:
        sends, receives = [_span(inputs[0])] * self.size, [*map(_span, outputs)]
        call = encode_call("all_gather", inputs[0].dtype)
        return self._exchange(call, sends, receives, (outputs, inputs), blocking)

    def broadcast(
        self, outputs: list[Tensor], inputs: list[Tensor], blocking: bool, root: int
    ) -> Any:
        tensor = (outputs or inputs)[0]
        sends = [_span(tensor) if self.rank == root else NOTHING] * self.size
        receives = [_span(tensor) if peer == root else NOTHING for peer in range(self.size)]
        call = encode_call("broadcast", tensor.dtype, root)
        return self._exchange(call, sends, receives, tensor, blocking)

    def all_to_all(
        self,
        outputs: list[Tensor],
        inputs: list[Tensor],
        blocking: bool,
        output_bytes: list[int],
        input_bytes: list[int],
    ) -> Any:
        sends, receives = _pieces(inputs[0], input_bytes), _pieces(outputs[0], output_bytes)
        call = encode_call("all_to_all", inputs[0].dtype)
        return self._exchange(call, sends, receives, (outputs, inputs), blocking, personal=True)

    def barrier(self, _: list[Tensor], __: list[Tensor], blocking: bool) -> Any:
        nothing = [NOTHING] * self.size
        return self._exchange(encode_call("barrier", torch.uint8), nothing, nothing, (), blocking)

    def send(self, _: list[Tensor], inputs: list[Tensor], __: bool, peer: int, tag: int) -> Any:
        return self._mailbox.start(True, inputs[0], peer, tag)

    def recv(self, outputs: list[Tensor], _: list[Tensor], __: bool, peer: int, tag: int) -> Any:
        return self._mailbox.start(False, outputs[0], peer, tag)

    def _exchange(
        self,
        call: int,
        sends: list[Span],
        receives: list[Span],
        tensors: object,
        blocking: bool,
        personal: bool = False,
    ) -> Any:
        (source, size), (target, capacity) = sends[self.rank], receives[self.rank]

        def exchange(_keep_alive: object) -> None:
            self._collectives.exchange(call, sends, receives, personal)
            if size != capacity:
                raise ValueError(
                    f"rank {self.rank} sends itself {size} bytes but expects {capacity}"
                )
            if source != target:
                memmove(target, source, size)

        return self._sequencer.start(partial(exchange, tensors), blocking)
