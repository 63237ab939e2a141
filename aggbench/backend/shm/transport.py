"""The transport that moves tensors through shared memory, and leaves the rest to gloo."""

import copy
import json
import os
import sys
from collections.abc import Callable
from ctypes import memmove
from datetime import timedelta
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.backend.gloo import GlooTransport, Tensors
from aggbench.backend.shm import reducers
from aggbench.backend.shm.collectives import NOTHING, Collectives, Span, encode_call
from aggbench.backend.shm.mailbox import Mailbox
from aggbench.backend.shm.pairs import Pairs
from aggbench.backend.shm.segment import Segment
from aggbench.backend.shm.sequencer import Sequencer
from aggbench.backend.shm.watch import Watch
from aggbench.backend.work import CallOptions

_OPS = {getattr(dist.ReduceOp, name.upper()).value: name for name in reducers.OPS}
_MOST_THREADS = 4
_EMPTY = torch.empty(0, device="cpu")


@cache
def _reduction(kind: str, dtype: torch.dtype, op: int) -> tuple[int, int]:
    """The code of a call that reduces, and the address of its reducer or zero.

    It takes an op's value, since to look up the op itself takes a microsecond.
    """
    name = _OPS.get(op)
    reducer = reducers.reducer(dtype, name)
    call = encode_call(kind, dtype, reducers.OPS.index(name) if name else len(_OPS))
    return call, 0 if reducer is None else reducer.address


def _run(collective: Callable[[], None], _tensors: object) -> None:
    """The second argument keeps alive the tensors that a queued collective has addresses of."""
    collective()


def _span(tensor: Tensor) -> Span:
    return tensor.data_ptr(), tensor.nbytes


def _pieces(tensor: Tensor, sizes: list[int]) -> list[Span]:
    starts = accumulate(sizes[:-1], initial=tensor.data_ptr())
    return list(zip(starts, sizes, strict=True))


def _agree_on_threads(store: dist.Store, rank: int, size: int) -> int:
    """As many as all ranks have, and have cores for: a thread that waits for another spins."""
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    store.set(f"shm/threads/{rank}", json.dumps([min(torch.get_num_threads(), len(cores)), cores]))
    posted = store.multi_get([f"shm/threads/{peer}" for peer in range(size)])
    threads, masks = zip(*map(json.loads, posted), strict=True)
    return max(1, min(*threads, len(set().union(*masks)) // size, _MOST_THREADS))


class ShmTransport(GlooTransport):
    """Raises `UnavailableError` on every rank unless all of them can share memory.

    Attributes:
        threads: how many share a large all-reduce. It is settled when the group is made.
    """

    name = "shm"

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.threads, each = _agree_on_threads(store, rank, size), Collectives.bytes_needed(size)
        rings_at = (1 + self.threads) * each
        pairs_at = rings_at + Mailbox.bytes_needed(size)
        self._segment = Segment(store, rank, size, pairs_at + Pairs.bytes_needed(size))
        super().__init__(store, rank, size, timeout)
        self._watch = Watch(self._segment, rank, self.group_timeout)
        self._collectives = Collectives(self._segment, 0, rank, size, self._watch)
        for offset in range(2 * each, rings_at, each):
            self._collectives.helpers += [
                Collectives(self._segment, offset, rank, size, self._watch)
            ]
        self._mailbox = Mailbox(self._segment, rings_at, rank, size, self._watch)
        self.pairs = Pairs(self._segment, pairs_at, rank, size, self._watch)
        self._sequencer = Sequencer()

    def for_control(self) -> "ShmTransport":
        """It has the segment's second set of slots, and is for blocking collectives only."""
        other, offset = copy.copy(self), Collectives.bytes_needed(self.size)
        other._collectives = Collectives(self._segment, offset, self.rank, self.size, self._watch)
        other._sequencer = Sequencer()
        return other

    def drain(self) -> None:
        self._sequencer.drain()

    def give_up(self, error: BaseException) -> None:
        """Refuse all later calls, and end the other ranks' wait for this one."""
        self._watch.give_up(error)
        self._segment.leave()

    def close(self) -> None:
        self._watch.give_up(RuntimeError("it was destroyed"))
        self._sequencer.close()
        self._mailbox.close()
        self._segment.leave()

    def all_reduce(self, outputs: Tensors, _: Tensors, options: CallOptions, op: Any) -> Any:
        call, reducer = _reduction("all_reduce", outputs[0].dtype, op.value)
        if not reducer:
            self._meet(call, options)
            return super().all_reduce(outputs, outputs, options, op)
        reduce = partial(self._collectives.all_reduce, call, outputs, reducer, options)
        return self._sequencer.start(reduce, options.blocking)

    def _meet(self, call: int, options: CallOptions) -> None:
        """For a call that is left to gloo: another rank may be making one that is not."""
        self._sequencer.run(self._collectives.all_reduce, call, [_EMPTY], 0, options)

    def reduce_now(self, tensors: Tensors, op: Any, opts: Any) -> int | None:
        """A blocking all-reduce. It returns the bytes reduced, or None if that takes gloo."""
        call, reducer = _reduction("all_reduce", tensors[0].dtype, op.value)
        if not reducer:
            return None
        return self._sequencer.run(self._collectives.all_reduce, call, tensors, reducer, opts)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Tensors, options: CallOptions, op: Any
    ) -> Any:
        call, reducer = _reduction("reduce_scatter", outputs[0].dtype, op.value)
        if not reducer:
            return super().reduce_scatter(outputs, inputs, options, op)
        arguments = call, [*map(_span, inputs)], _span(outputs[0]), reducer, options
        reduce = partial(self._collectives.reduce_scatter, *arguments)
        return self._sequencer.start(partial(_run, reduce, (outputs, inputs)), options.blocking)

    def reduce(self, outputs: Tensors, _: Tensors, options: CallOptions, op: Any, root: int) -> Any:
        """A reduce-scatter in which only the root has a part."""
        call, reducer = _reduction("reduce", outputs[0].dtype, op.value)
        if not reducer:
            self._meet(_reduction("all_reduce", outputs[0].dtype, -1)[0], options)
            return super().reduce(outputs, outputs, options, op, root)
        parts = self._only(root, _span(outputs[0]))
        arguments = call, parts, parts[self.rank], reducer, options
        reduce = partial(self._collectives.reduce_scatter, *arguments)
        return self._sequencer.start(partial(_run, reduce, outputs), options.blocking)

    def _only(self, root: int, span: Span) -> list[Span]:
        return [span if peer == root else NOTHING for peer in range(self.size)]

    def all_gather(self, outputs: Tensors, inputs: Tensors, options: CallOptions) -> Any:
        sends, receives = [_span(inputs[0])] * self.size, [*map(_span, outputs)]
        call = encode_call("all_gather", inputs[0].dtype)
        return self._exchange(call, sends, receives, (outputs, inputs), options)

    def gather(self, outputs: Tensors, inputs: Tensors, options: CallOptions, root: int) -> Any:
        sends = self._only(root, _span(inputs[0]))
        receives = [*map(_span, outputs)] or [NOTHING] * self.size
        call = encode_call("gather", inputs[0].dtype, root)
        return self._exchange(call, sends, receives, (outputs, inputs), options, personal=True)

    def scatter(self, outputs: Tensors, inputs: Tensors, options: CallOptions, root: int) -> Any:
        sends = [*map(_span, inputs)] or [NOTHING] * self.size
        receives = self._only(root, _span(outputs[0]))
        call = encode_call("scatter", outputs[0].dtype, root)
        return self._exchange(call, sends, receives, (outputs, inputs), options, personal=True)

    def broadcast(self, outputs: Tensors, inputs: Tensors, options: CallOptions, root: int) -> Any:
        tensor = (outputs or inputs)[0]
        sends = [_span(tensor) if self.rank == root else NOTHING] * self.size
        call = encode_call("broadcast", tensor.dtype, root)
        return self._exchange(call, sends, self._only(root, _span(tensor)), tensor, options)

    def all_to_all(
        self,
        outputs: Tensors,
        inputs: Tensors,
        options: CallOptions,
        output_bytes: list[int],
        input_bytes: list[int],
    ) -> Any:
        sends, receives = _pieces(inputs[0], input_bytes), _pieces(outputs[0], output_bytes)
        call = encode_call("all_to_all", inputs[0].dtype)
        return self._exchange(call, sends, receives, (outputs, inputs), options, personal=True)

    def barrier(self, _: Tensors, __: Tensors, options: CallOptions) -> Any:
        nothing = [NOTHING] * self.size
        return self._exchange(encode_call("barrier", torch.uint8), nothing, nothing, (), options)

    def send(self, _: Tensors, inputs: Tensors, __: CallOptions, peer: int, tag: int) -> Any:
        return self._mailbox.start(True, inputs[0], peer, tag)

    def recv(self, outputs: Tensors, _: Tensors, __: CallOptions, peer: int, tag: int) -> Any:
        return self._mailbox.start(False, outputs[0], peer, tag)

    def _exchange(
        self,
        call: int,
        sends: list[Span],
        receives: list[Span],
        tensors: object,
        options: CallOptions,
        personal: bool = False,
    ) -> Any:
        (source, size), (target, capacity) = sends[self.rank], receives[self.rank]

        def exchange() -> None:
            self._collectives.exchange(call, sends, receives, personal, options)
            if size != capacity:
                raise ValueError(
                    f"rank {self.rank} sends itself {size} bytes but expects {capacity}"
                )
            if source != target:
                memmove(target, source, size)

        return self._sequencer.start(partial(_run, exchange, tensors), options.blocking)
