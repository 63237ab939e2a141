"""Holding operations until a cluster's links would have finished them.

The real operation starts at once, and a time stamp travels beside it. So an operation is timed
from when its last rank joined, or its message was sent, whenever this rank gets to look. Stamps
are read off the wall clock, which hosts share roughly; none is believed to be in the future.
"""

import threading
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from datetime import timedelta
from functools import cached_property, partial
from itertools import chain
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.futures import Future
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from aggbench import torch_private
from aggbench.backend.gloo import GlooTransport
from aggbench.backend.shm.sequencer import Sequencer
from aggbench.backend.stragglers import Straggler, WatchedJob
from aggbench.backend.work import CallOptions, Job, Work, sleep_until
from aggbench.errors import InputError, fold
from aggbench.network import Cluster, Link
from aggbench.network.replay import Lane, Links
from aggbench.network.trace import Call

_STAMP_TAG = 1 << 29
_ASYNC = CallOptions(blocking=False)


class SharedLane(Lane):
    """A lane that a host's ranks share. It is kept in the store, wherever they really run."""

    def __init__(self, host: int, direction: str) -> None:
        super().__init__()
        # A connection of its own, since another thread may be waiting on the group's.
        self._store = torch_private.store_of(dist.group.WORLD).clone()  # type: ignore[attr-defined]
        self._key, self._known = f"aggbench/lanes/{host}/{direction}", b""
        self._rank, self._turn = dist.get_rank(), threading.Lock()

    def book(self, start: float, seconds: float) -> float:
        with self._turn:
            while True:
                times = array("d", self._known)
                self.busy = list(zip(times[1::2], times[2::2], strict=True))
                end = super().book(start, seconds)
                # With the rank in it, another's equal booking cannot pass for this one.
                wanted = array("d", [self._rank, *chain(*self.busy)]).tobytes()
                self._known = self._store.compare_set(self._key, self._known, wanted)
                if self._known == wanted:
                    return end


class Port:
    """This process's place in a cluster, which all its groups share.

    Attributes:
        sending_until: when the last message that it has sent will have left.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.rank = cluster, dist.get_rank()
        self.links, self.straggler = Links(cluster, SharedLane), Straggler(cluster)
        self.sending_until = 0.0


#: What the backend's operations go through. All ranks must change it at the same point.
active: Port | None = None

# The cluster that the ranks are placed on, also while nothing is delayed.
_placed: Port | None = None
_emulators: "WeakSet[Emulator]" = WeakSet()
_step_hook: RemovableHandle | None = None
_in_pipeline = ContextVar("in_pipeline", default=False)


def host() -> int | None:
    """This rank's emulated host, if it is placed on a cluster that has hosts."""
    if _placed is None or not (_placed.cluster.between or _placed.cluster.ranks_per_host > 1):
        return None
    return _placed.cluster.host_of(_placed.rank)


def install(cluster: Cluster) -> None:
    """Emulate a cluster from now on. For its stragglers, an optimizer's step ends a step."""
    global active, _placed, _step_hook
    _placed = Port(cluster)
    active = None if cluster.is_free else _placed
    if _step_hook is not None:
        _step_hook.remove()
    if cluster.stragglers:
        _step_hook = register_optimizer_step_post_hook(lambda *_: end_step())


@contextmanager
def placed_on(cluster: Cluster | None) -> Iterator[Port | None]:
    """Put the ranks on a cluster's hosts for a block, without delaying anything."""
    global _placed
    outer = _placed
    if cluster is not None and (outer is None or outer.cluster != cluster):
        _placed = Port(cluster)
    try:
        yield _placed if cluster else None
    finally:
        _placed = outer


@contextmanager
def over(network: Cluster | Link | None) -> Iterator[None]:
    """Run a block over a network, or with no delay. It ends when what it began has been sent."""
    global active
    outer = active
    with placed_on(Cluster(network) if isinstance(network, Link) else network) as port:
        active = None if port is None or port.cluster.is_free else port
        try:
            if active is not None:
                active.straggler.resume()
            yield
            if active is not None:
                for emulator in list(_emulators):
                    emulator.drain()
                sleep_until(active.sending_until)
        finally:
            active = outer


@contextmanager
def pipeline() -> Iterator[None]:
    """A block in which the ranks keep in step, and `wait` for each collective that they start.

    Over shared memory this thread then carries the bytes at once, and only the link's time runs on.
    A helper thread would fight it for the core, which costs more than the bytes do.
    """
    token = _in_pipeline.set(True)
    try:
        yield
    finally:
        _in_pipeline.reset(token)


def end_step() -> None:
    """A straggler has another speed in the next step."""
    if active is not None:
        active.straggler.end_step()


def require_emulable(cluster: Cluster | None, backend: str) -> None:
    if cluster is not None and not cluster.is_free and fold(backend) == "nccl":
        raise InputError(
            "a link cannot be emulated on NCCL: use the backend auto, shm or gloo, or measure "
            "without a link and use aggbench predict"
        )


def on_backend(cluster: Cluster, backend: str) -> Cluster:
    """The cluster with the costs of the backend that will carry its calls, unless it has others."""
    if cluster.is_transport_given or fold(backend) not in ("gloo", "nccl"):
        return cluster
    return replace(cluster, transport=fold(backend))


def _stamp(*values: float) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def _finish(job: Any) -> None:
    Work(job, []).result()


def _end_at(deadline: float, job: Job, _: float | None) -> None:
    sleep_until(deadline)
    job.finish()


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
        self, port: Port, call: Call, begin: Callable[[], Any], options: CallOptions
    ) -> "Job | WatchedJob | None":
        """`begin` starts the real operation."""
        carry = partial(self._carry, port, call, begin, CallOptions(True, options), time.time())
        job: Job | None
        with port.straggler.waiting():
            if _in_pipeline.get() and not options.blocking and self._transport.name == "shm":
                job = Job(partial(_end_at, self._sequencer.run(carry)))
            else:
                job = self._sequencer.start(lambda: sleep_until(carry()), options.blocking)
        return WatchedJob(job, port.straggler) if job and port.cluster.stragglers else job

    def _latest(self, options: CallOptions, *values: float) -> list[float]:
        """The largest of each value on the group's ranks."""
        stamp = _stamp(*values)
        _finish(self._transport.all_reduce([stamp], [stamp], options, dist.ReduceOp.MAX))
        return stamp.tolist()

    def _carry(
        self,
        port: Port,
        call: Call,
        begin: Callable[[], Any],
        options: CallOptions,
        called_at: float,
    ) -> float:
        """Do the real operation, and say when the links will have finished it."""
        if port.cluster.within is None and port.cluster.layout(call.ranks).hosts == 1:
            _finish(begin())  # It is free, and time stamps would only slow it.
            return 0
        joined_at, largest = self._latest(options, max(called_at, self._free_at), call.bytes)
        # A pipeline's next piece comes before the last has ended.
        start = min(joined_at, max(time.time(), self._free_at))
        end = port.links.collective(port.rank, call._replace(bytes=largest), start)
        if port.cluster.ranks_per_host > 1 or call.peer is not None:
            # Only one of a host's ranks has booked its link, and a root's is the busiest.
            end = start + self._latest(options, end - start)[0]
        self._free_at = end
        _finish(begin())
        return end

    def send(self, port: Port, call: Call, tensor: torch.Tensor, peer: int, tag: int) -> "Held":
        """It ends when the last byte has left."""
        now, job = time.time(), self._transport.send([], [tensor], _ASYNC, peer, tag)
        end = port.links.send(port.rank, call, now)
        port.sending_until, stamp = max(port.sending_until, end), _stamp(now, end - now)
        notice = Work(self._transport.send([], [stamp], _ASYNC, peer, tag ^ _STAMP_TAG), [stamp])
        return Held(job, [notice], lambda: end, port.straggler)

    def recv(self, port: Port, call: Call, tensor: torch.Tensor, peer: int, tag: int) -> "Held":
        """It ends when the last byte has left the sender and has come through this rank's link."""
        posted_at, stamp = time.time(), _stamp(0, 0)

        def listen(source: int) -> Work:
            return Work(self._transport.recv([stamp], [], _ASYNC, source, tag ^ _STAMP_TAG), [])

        notices = [listen(peer)] if peer >= 0 else []
        job = self._transport.recv([tensor], [], _ASYNC, peer, tag)

        def deadline() -> float:
            source = peer if notices else job._source_rank()
            if not notices:
                listen(source).result()
            sent_at, sending_s = stamp.tolist()
            sent_at, known = min(sent_at, time.time()), call._replace(peer=call.ranks[source])
            return port.links.recv(port.rank, known, posted_at, sent_at, sent_at + sending_s)

        return Held(job, notices, deadline, port.straggler)


class Held:
    """A send or a receive, with the methods of gloo's handles."""

    def __init__(
        self, job: Any, notices: list[Work], deadline: Callable[[], float], straggler: Straggler
    ) -> None:
        self._works, self._find_deadline = [Work(job, []), *notices], deadline
        self._straggler = straggler

    @cached_property
    def _deadline(self) -> float:
        return self._find_deadline()

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = time.time() + timeout.total_seconds() if timeout else float("inf")
        with self._straggler.waiting():
            for work in self._works:
                work._settle(timeout)
            sleep_until(min(self._deadline, limit))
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
