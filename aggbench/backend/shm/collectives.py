"""The collectives on shared memory: describes each call to the kernels, and sees it through."""

import time
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from aggbench.backend.shm import lockstep, reducers
from aggbench.backend.shm.atomics import YIELDS
from aggbench.backend.shm.lockstep import LINE
from aggbench.backend.shm.segment import Segment
from aggbench.backend.shm.watch import Watch
from aggbench.backend.work import timeout_in
from aggbench.kernels import threads
from aggbench.kernels.dtypes import DTYPE_CODES, DTYPES
from aggbench.kernels.jit import Kernel

#: Two slots and the data in hand stay within a core's second-level cache.
SLOT_BYTES = 256 * 1024
_LEAST_THREAD_BYTES = 2**22

_REDUCING = ("all_reduce", "reduce_scatter", "reduce")
_ROOTED = {"broadcast": "from", "scatter": "from", "gather": "to"}
_KINDS = (*_REDUCING, *_ROOTED, "all_gather", "all_to_all", "barrier")

#: The address and size of a message.
Span = tuple[int, int]
NOTHING: Span = (0, 0)


def encode_call(kind: str, dtype: torch.dtype, detail: int = 0) -> int:
    """One number for what all ranks must agree on. `detail` is the op or the root."""
    return _KINDS.index(kind) | DTYPE_CODES[dtype] << 8 | detail << 16


def _table(spans: list[Span]) -> "array[int]":
    addresses, sizes = zip(*spans, strict=True)
    return array("q", addresses + sizes)


def table_of(tensors: Sequence[torch.Tensor]) -> "array[int]":
    """Their addresses, and then the offsets of their ends in the joined bytes, from 0."""
    if len(tensors) == 1:
        return array("q", (tensors[0].data_ptr(), 0, tensors[0].nbytes))
    table = array("q", [tensor.data_ptr() for tensor in tensors])
    table.extend(accumulate([tensor.nbytes for tensor in tensors], initial=0))
    return table


def wait_out(
    resume: Callable[[], int],
    steps: Callable[[], int],
    watch: Watch,
    doing: str,
    behind: Callable[[], list[int]],
    options: Any,
) -> int:
    """Resume a kernel until it is no longer WAITING. Each of its `steps` renews the timeout."""
    status, since, done = lockstep.WAITING, 0.0, -1
    while status == lockstep.WAITING:
        if done != steps():
            since, done = time.monotonic(), steps()
        watch.check(doing, since, behind, timeout_in(options))
        status = resume()
    return status


def _describe(header: np.ndarray, world_size: int) -> str:
    call = int(header[lockstep.CALL])
    kind, dtype, detail = _KINDS[call & 255], DTYPES[call >> 8 & 255], call >> 16
    if kind == "barrier":
        return kind
    name = f"{kind} {_ROOTED[kind]} rank {detail}" if kind in _ROOTED else kind
    if kind in _REDUCING:
        name += f" ({reducers.OPS[detail] if detail < len(reducers.OPS) else 'another op'})"
    if kind == "all_reduce":
        size = header[lockstep.BYTES] // dtype.itemsize
        return f"{name} of {f'{size} × ' if size else ''}{dtype}"
    sizes = header[lockstep.PEER_BYTES :][: 2 * world_size] // dtype.itemsize
    sends, expects = sizes.reshape(2, -1).tolist()
    return f"{name} of {dtype}, sending {sends} and expecting {expects} elements"


class Collectives:
    """One rank's view of the counters, headers and slots, which start at `offset`.

    A call's `options` are torch's or the transport's, or None. Their timeout is read only when
    the call has to wait, since that takes as long as a small call's copying.

    Attributes:
        helpers: further sets of slots, through which other threads share a large all-reduce.
    """

    def __init__(self, segment: Segment, offset: int, rank: int, size: int, watch: Watch) -> None:
        header_bytes = self._header_bytes(size)
        headers = offset + size * LINE
        slots = headers + 2 * size * header_bytes
        self._counters = segment.words(offset, size * LINE)[:: LINE // 8]
        self._headers = segment.words(headers, slots - headers).reshape(size, 2, -1)
        base = segment.address
        fields = [rank, size, base + offset, base + headers, header_bytes, base + slots]
        self._context = array("q", [*fields, self._slot_bytes(size), 0, 0])
        self._context_at = self._context.buffer_info()[0]
        self._rank, self._size, self._watch = rank, size, watch
        self.helpers: list[Collectives] = []
        self._workspace = torch.empty(size * lockstep.BLOCK, dtype=torch.uint8, device="cpu")

    @staticmethod
    def _header_bytes(size: int) -> int:
        return -(-8 * (lockstep.PEER_BYTES + 2 * size) // LINE) * LINE

    @staticmethod
    def _slot_bytes(size: int) -> int:
        return max(SLOT_BYTES, size * LINE)

    @classmethod
    def bytes_needed(cls, size: int) -> int:
        return size * (LINE + 2 * cls._header_bytes(size) + 2 * cls._slot_bytes(size))

    def all_reduce(
        self, call: int, tensors: Sequence[torch.Tensor], reducer: int, options: Any
    ) -> int:
        """Reduce contiguous tensors of one dtype in place, and return their size in bytes."""
        table = table_of(tensors)
        at, count, size = table.buffer_info()[0], len(tensors), table[-1]
        if not self.helpers or size < 2 * _LEAST_THREAD_BYTES:
            self._complete(lockstep.all_reduce, options, call, at, count, 0, size, reducer)
            return size
        # The calls are compared first: a rank with fewer bytes would leave the helpers waiting.
        self._complete(lockstep.all_reduce, options, call, at, count, 0, 0, reducer)
        workers = [self, *self.helpers][: size // _LEAST_THREAD_BYTES]
        arguments = lockstep.all_reduce, options, call, at, count
        threads.run(
            [
                partial(worker._complete, *arguments, *stretch, reducer)
                for worker, stretch in zip(
                    workers, threads.cut(size, len(workers), LINE), strict=True
                )
            ]
        )
        return size

    def exchange(
        self, call: int, sends: list[Span], receives: list[Span], personal: bool, options: Any
    ) -> None:
        """Send a span to each rank and receive one from each; this rank's own are ignored."""
        spans = [*sends, *receives]
        spans[self._rank] = spans[self._size + self._rank] = NOTHING
        table, trades = _table(spans), personal or self._size == 2
        self._complete(lockstep.exchange, options, call, table.buffer_info()[0], int(trades))

    def reduce_scatter(
        self, call: int, parts: list[Span], output: Span, reducer: int, options: Any
    ) -> None:
        """Send each rank its part, and reduce all ranks' parts for this one into `output`."""
        table = _table(parts + [output] * self._size)
        arguments = table.buffer_info()[0], reducer, self._workspace.data_ptr()
        self._complete(lockstep.reduce_scatter, options, call, *arguments)

    def _complete(self, kernel: Kernel, options: Any, call: int, *arguments: int) -> None:
        self._watch.require_usable()
        try:
            status = kernel.compiled(self._context_at, call, *arguments, YIELDS, YIELDS)
            if status == lockstep.WAITING:
                resume = partial(kernel.compiled, self._context_at, call, *arguments, YIELDS, 0)
                steps, kind = partial(self._counters.item, self._rank), _KINDS[call & 255]
                status = wait_out(resume, steps, self._watch, kind, self._behind, options)
        except BaseException as error:
            self._watch.give_up(error)
            raise
        if status == lockstep.MISMATCH:
            headers = self._headers[:, self._context[lockstep.FIRST] & 1]
            calls = [f"rank {r}: {_describe(h, self._size)}" for r, h in enumerate(headers)]
            self._context[lockstep.FIRST] += 1
            raise dist.DistBackendError(
                f"the ranks called different collectives ({'; '.join(calls)}). All ranks must "
                "pass the same sizes and dtypes, in the same order"
            )

    def _behind(self) -> list[int]:
        return [int(r) for r in np.flatnonzero(self._counters < self._counters[self._rank])]
