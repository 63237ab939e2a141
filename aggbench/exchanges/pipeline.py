"""A bucket in pieces, of which one is encoded while another travels and a third is decoded."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from aggbench.backend import default_group, emulation, meter, routes
from aggbench.backend.group import Group
from aggbench.network.costs import pieces_on
from aggbench.network.pipelining import count_pieces

if TYPE_CHECKING:
    from aggbench.aggregators.bucket import Bucket

# No quantizer's block is cut.
_ALIGNMENT = 4096
_LATENCY_SAMPLES = 6

_latencies_s: "WeakKeyDictionary[dist.ProcessGroup, float]" = WeakKeyDictionary()


class Piece(NamedTuple):
    """Some elements, which buffer is theirs, and whether their collectives give handles."""

    start: int
    stop: int
    slot: int
    async_op: bool


def _latency_s(group: dist.ProcessGroup) -> float:
    """Of a tiny all-reduce. It is measured once, and all ranks get the same."""
    if group not in _latencies_s:
        seconds, samples = torch.zeros(1, dtype=torch.float64, device="cpu"), []
        for _ in range(_LATENCY_SAMPLES):
            start = time.perf_counter()
            dist.all_reduce(seconds, group=group)
            samples.append(time.perf_counter() - start)
        # In the first, the ranks wait for each other.
        dist.all_reduce(seconds.fill_(min(samples[1:])), dist.ReduceOp.MAX, group)
        _latencies_s[group] = float(seconds)
    return _latencies_s[group]


def _count(group: dist.ProcessGroup, payload_bytes: int, is_cuda: bool) -> int:
    if (port := emulation.active) and isinstance(group, Group):
        layout = port.cluster.layout(group._members[0])
        return pieces_on(port.cluster, "all_reduce", payload_bytes, layout)
    transport = default_group.backend_of(group) if is_cuda else "gloo"
    latency_s = partial(_latency_s, group) if routes.has_link(group) else lambda: 0.0
    return count_pieces("all_reduce", payload_bytes, group.size(), transport, latency_s)


class Pipeline:
    """Cuts `size` elements in pieces, in the same way on all ranks.

    A bucket that has `async_op` stays whole, since the driver overlaps it with other work.

    Args:
        payload_bytes: what a rank hands over to the first collective, in all the pieces.
        rounds: the collectives of each piece.
        cached: the length of the pieces if no link has to be waited for.

    Attributes:
        length: that of the longest piece.
        slots: the buffers that are in use at once.
    """

    def __init__(
        self, bucket: "Bucket", size: int, payload_bytes: int, rounds: int, cached: int = 0
    ) -> None:
        group, is_cuda = bucket.group, bucket._layers.pack.device.type == "cuda"
        self._size, self._is_whole, self.length, self.slots = size, bucket.async_op, size, 1
        if self._is_whole or size <= _ALIGNMENT:
            return
        count = _count(group, payload_bytes, is_cuda)
        self.length = min(size, -(-size // (count * _ALIGNMENT)) * _ALIGNMENT)
        if routes.has_link(group):
            self.slots = min(count, rounds + 1)
        elif cached:
            self.length = min(size, cached)

    def run(self, steps: Callable[[Piece], Iterator[Any]]) -> Generator[Any, None, None]:
        """`steps(piece)` yields the handle of each of its collectives.

        In each turn a new piece starts, and each earlier one goes on to its next collective. That
        order owes nothing to timing, so all ranks launch their collectives alike.
        """
        if self._is_whole:
            yield from steps(Piece(0, self._size, 0, True))
            return
        in_flight: list[tuple[Iterator[Any], Any]] = []
        with emulation.pipeline(), meter.active.pipeline() if meter.active else nullcontext():
            for index, start in enumerate(range(0, self._size, self.length)):
                stop = min(self._size, start + self.length)
                piece = steps(Piece(start, stop, index % self.slots, self.slots > 1))
                in_flight = _advanced([(piece, None), *in_flight])
            while in_flight:
                in_flight = _advanced(in_flight)


def _advanced(pieces: list[tuple[Iterator[Any], Any]]) -> list[tuple[Iterator[Any], Any]]:
    """Wait for each piece's handle, and run it to its next. A blocking collective gives None."""
    unfinished = []
    for steps, handle in pieces:
        if handle is not None:
            handle.wait()
        if (handle := next((each for each in steps if each is not None), None)) is not None:
            unfinished.append((steps, handle))
        meter.end_decoding()
    return unfinished
