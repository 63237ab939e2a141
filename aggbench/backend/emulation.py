"""Holding operations until a rank's link would have finished them.

The real operation starts at once, and a time stamp travels beside it. So an operation is timed
from when its last rank joined, or its message was sent, whenever this rank gets to look. Stamps
are read off the wall clock, which hosts share roughly; none is believed to be in the future.
"""

import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property, partial
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.futures import Future

from aggbench import network
from aggbench.backend.gloo import GlooTransport
from aggbench.backend.shm.sequencer import Sequencer
from aggbench.backend.work import CallOptions, Job, Work
from aggbench.errors import InputError, fold
from aggbench.network import Link, Load

_REMEMBERED = 256
_SPIN_S = 1e-4  # About what a sleep overshoots by.
_STAMP_TAG = 1 << 29
_ASYNC = CallOptions(blocking=False)


class Lane:
    """One direction of a link. Transfers take the earliest time that is free, in any order."""

    def __init__(self) -> None:
        self._busy: list[tuple[float, float]] = []
        self._lock = threading.Lock()

    def book(self, start: float, seconds: float) -> float:
        """Take `seconds` of the lane from `start` on, and say when that ends."""
        with self._lock:
            first = last = bisect_left(self._busy, start, key=lambda span: span[1])
            begin, end = start, start + seconds
            while last < len(self._busy) and self._busy[last][0] < end:
                since, until = self._busy[last]
                begin, end, last = min(begin, since), end + until - max(since, start), last + 1
            self._busy[first:last] = [(begin, end)]
            del self._busy[:-_REMEMBERED]
            return end


class Port:
    """This process's end of a link, which all its groups share."""

    def __init__(self, link: Link) -> None:
        self.link, self.up, self.down = link, Lane(), Lane()

    def seconds(self, size: float) -> float:
        return self.link.seconds(Load(size))


#: What the backend's operations go through. All ranks must change it at the same point.
active: Port | None = None

_emulators: "WeakSet[Emulator]" = WeakSet()


def host() -> int | None:
    """This rank's emulated host, if a cluster is emulated."""
    return None if active is None else dist.get_rank()


@contextmanager
def over(link: Link | None) -> Iterator[None]:
    """Run a block over a link, or over none. It ends when the collectives that it began have."""
    global active
    outer, active = active, Port(link) if link else None
    try:
        yield
        for emulator in list(_emulators) if link else ():
            emulator.drain()
    finally:
        active = outer


def require_emulable(link: Link | None, backend: str) -> None:
    if link is not None and fold(backend) == "nccl":
        raise InputError(
            "a link cannot be emulated on NCCL: use the backend auto, shm or gloo, or measure "
            "without a link and use aggbench predict"
        )


def _sleep_until(deadline: float) -> None:
    while (left := deadline - time.time()) > 0:
        if left > _SPIN_S:
            time.sleep(left - _SPIN_S)


def _stamp(*values: float) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def _finish(job: Any) -> None:
    Work(job, []).result()


class Emulator:
    """A group's operations over the active link.

    Collectives take their turn in one thread, as on a CUDA stream, so their futures' callbacks
    come in the same order on every rank.
    """

    def __init__(self, transport: GlooTransport | None) -> None:
        self._transport: Any = transport  # A group of one has none, and nothing to hold.
        self._sequencer = Sequencer()
        self._free_at = 0.0
        _emulators.add(self)

    def drain(self) -> None:
        """A later call off the link would overtake those that are held, on some ranks only."""
        self._sequencer.drain()

    def close(self) -> None:
        self._sequencer.close()

    def collective(
        self, port: Port, call: tuple[str, int, int], begin: Callable[[], Any], options: CallOptions
    ) -> Job | None:
        """`call` is (kind, bytes, peers), and `begin` starts the real operation."""
        hold = partial(self._hold, port, call, begin, CallOptions(True, options), time.time())
        return self._sequencer.start(hold, options.blocking)

    def _hold(
        self,
        port: Port,
        call: tuple[str, int, int],
        begin: Callable[[], Any],
        options: CallOptions,
        called_at: float,
    ) -> None:
        kind, size, peers = call
        stamp = _stamp(max(called_at, self._free_at), size)
        _finish(self._transport.all_reduce([stamp], [stamp], options, dist.ReduceOp.MAX))
        joined_at, largest = stamp.tolist()
        start, load = min(joined_at, time.time()), network.load(kind, largest, peers)
        ends = [lane.book(start, port.seconds(load.bytes)) for lane in (port.up, port.down)]
        self._free_at = max(ends) + load.hops * port.link.latency_s
        _finish(begin())
        _sleep_until(self._free_at)

    def send(self, port: Port, tensor: torch.Tensor, peer: int, tag: int) -> "Held":
        """It ends when the last byte has left."""
        now = time.time()
        end = port.up.book(now, port.seconds(tensor.nbytes))
        stamp = _stamp(now, end - now)
        notice = Work(self._transport.send([], [stamp], _ASYNC, peer, tag ^ _STAMP_TAG), [stamp])
        return Held(self._transport.send([], [tensor], _ASYNC, peer, tag), [notice], lambda: end)

    def recv(self, port: Port, tensor: torch.Tensor, peer: int, tag: int) -> "Held":
        """It ends when the last byte has left the sender and has come through this rank's link."""
        posted_at, stamp = time.time(), _stamp(0, 0)

        def listen(source: int) -> Work:
            return Work(self._transport.recv([stamp], [], _ASYNC, source, tag ^ _STAMP_TAG), [])

        notices = [listen(peer)] if peer >= 0 else []
        job = self._transport.recv([tensor], [], _ASYNC, peer, tag)

        def deadline() -> float:
            if not notices:
                listen(job._source_rank()).result()
            sent_at, sending_s = stamp.tolist()
            first = min(sent_at, time.time()) + port.link.latency_s
            through = port.down.book(max(first, posted_at), port.seconds(tensor.nbytes))
            return float(max(through, first + sending_s))

        return Held(job, notices, deadline)


class Held:
    """A send or a receive, with the methods of gloo's handles."""

    def __init__(self, job: Any, notices: list[Work], deadline: Callable[[], float]) -> None:
        self._works, self._find_deadline = [Work(job, []), *notices], deadline

    @cached_property
    def _deadline(self) -> float:
        return self._find_deadline()

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = time.time() + timeout.total_seconds() if timeout else float("inf")
        for work in self._works:
            work._settle(timeout)
        _sleep_until(min(self._deadline, limit))
        if limit < self._deadline:
            raise dist.DistBackendError(f"timed out after {timeout}: the operation goes on")
        return True

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works) and time.time() >= self._deadline

    def get_future(self) -> Future[bool]:
        ended: Future[Exception | None] = Future()

        def watch() -> None:
            try:
                self.wait()
            finally:
                ended.set_result(None)

        threading.Thread(target=watch, name="aggbench-link", daemon=True).start()
        return ended.then(lambda _: self.wait())

    def _source_rank(self) -> int:
        return self._works[0]._source_rank()
