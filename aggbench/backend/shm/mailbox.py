"""Send and receive on shared memory: tags, matching, and who moves the bytes."""

import threading
import time
from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from aggbench.backend.shm import rings
from aggbench.backend.shm.atomics import YIELDS
from aggbench.backend.shm.collectives import Span
from aggbench.backend.shm.segment import Segment
from aggbench.backend.shm.watch import Watch
from aggbench.backend.work import Job

ANYONE = -1
_HEADER_BYTES = 64
_HELPER_PERIOD_S = 0.002
_IDLE: Span = (0, -1)


@dataclass(eq=False)
class _Message:
    peer: int
    tag: int
    tensor: torch.Tensor
    job: Job

    def accepts(self, sender: int, tag: int) -> bool:
        return self.tag == tag and self.peer in (sender, ANYONE)


class Mailbox:
    """One rank's ends of the rings, which start at `offset`.

    A message is a header with its tag and size, and then its bytes. Each stream is a generator
    that yields the next span to move. A thread that waits for any message moves all of them, and
    a helper thread looks in on those that nobody waits for.
    """

    def __init__(self, segment: Segment, offset: int, rank: int, size: int, watch: Watch) -> None:
        self._rank, self._size, self._watch = rank, size, watch
        self._capacity = self._ring_capacity(size)
        self._outgoing: list[deque[_Message]] = [deque() for _ in range(size)]
        self._posted: list[_Message] = []
        self._arriving: dict[int, _Message] = {}
        self._early: list[tuple[int, int, torch.Tensor]] = []
        self._ended: deque[tuple[Job, Exception | None]] = deque()
        self._scripts = [*map(self._write, range(size)), *map(self._read, range(size))]
        self._streams = array("q")
        for writes in (True, False):
            for peer in range(size):
                pair = rank * size + peer if writes else peer * size + rank
                ring = segment.address + offset + pair * (rings.COUNTS_BYTES + self._capacity)
                self._streams.extend((ring, writes, *_IDLE))
        self._lock = threading.Lock()
        self._waiters = 0
        self._helper: threading.Thread | None = None
        self._last_moved = 0.0

    @staticmethod
    def _ring_capacity(size: int) -> int:
        return min(256, max(1, 2048 // size**2)) * 4096

    @classmethod
    def bytes_needed(cls, size: int) -> int:
        return size**2 * (rings.COUNTS_BYTES + cls._ring_capacity(size))

    def start(self, sends: bool, tensor: torch.Tensor, peer: int, tag: int) -> Job:
        """Begin to send or to receive a contiguous tensor."""
        self._watch.require_usable()
        if not (0 if sends else ANYONE) <= peer < self._size:
            raise ValueError(f"there is no rank {peer} in a group of {self._size}")
        message = _Message(peer, tag, tensor, Job(self._drive))
        with self._lock:
            self._last_moved = time.monotonic()
            if sends:
                self._outgoing[peer].append(message)
                self._resume(peer)
            else:
                self._post(message)
            if self._helper is None:
                self._helper = threading.Thread(target=self._help, name="aggbench-p2p", daemon=True)
                self._helper.start()
        self._advance(-1)
        return message.job

    def close(self) -> None:
        """Wait for the helper, which ends once the watch has given up."""
        if (helper := self._helper) is not None and helper is not threading.current_thread():
            helper.join()

    def _post(self, receive: _Message) -> None:
        for index, (sender, tag, _) in enumerate(self._early):
            if receive.accepts(sender, tag):
                self._deliver(receive, sender, self._early.pop(index)[2])
                return
        self._posted.append(receive)
        for peer in range(self._size) if receive.peer == ANYONE else [receive.peer]:
            self._resume(self._size + peer)

    def _write(self, peer: int) -> Iterator[Span]:
        header, queue = array("q", bytes(_HEADER_BYTES)), self._outgoing[peer]
        while True:
            while not queue:
                yield _IDLE
            header[0], header[1] = queue[0].tag, queue[0].tensor.nbytes
            yield header.buffer_info()[0], _HEADER_BYTES
            yield queue[0].tensor.data_ptr(), header[1]
            self._ended.append((queue.popleft().job, None))

    def _read(self, peer: int) -> Iterator[Span]:
        header = array("q", bytes(_HEADER_BYTES))
        while True:
            while not any(receive.peer in (peer, ANYONE) for receive in self._posted):
                yield _IDLE
            yield header.buffer_info()[0], _HEADER_BYTES
            tag, size = header[:2]
            receive = self._claim(peer, tag)
            if receive is not None and receive.tensor.nbytes == size:
                yield receive.tensor.data_ptr(), size
                receive.job.source = peer
                self._ended.append((receive.job, None))
            else:
                data = torch.empty(size, dtype=torch.uint8, device="cpu")
                yield data.data_ptr(), size
                if receive := receive or self._claim(peer, tag):
                    self._deliver(receive, peer, data)
                else:
                    self._early.append((peer, tag, data))
                del data
            # An idle stream must not keep the last message's memory.
            del receive
            self._arriving.pop(peer, None)

    def _claim(self, sender: int, tag: int) -> _Message | None:
        receive = next((r for r in self._posted if r.accepts(sender, tag)), None)
        if receive is not None:
            self._posted.remove(receive)
            self._arriving[sender] = receive
        return receive

    def _deliver(self, receive: _Message, sender: int, data: torch.Tensor) -> None:
        error = None
        if data.nbytes != receive.tensor.nbytes:
            error = dist.DistBackendError(
                f"rank {sender} sent {data.nbytes} bytes, but rank {self._rank} expects "
                f"{receive.tensor.nbytes}: pass the same size and dtype on both sides"
            )
        elif data.nbytes:
            with torch.inference_mode():
                receive.tensor.view(-1).view(torch.uint8).copy_(data)
        receive.job.source = sender
        self._ended.append((receive.job, error))

    def _resume(self, stream: int) -> None:
        at = stream * rings.FIELDS
        if self._streams[at + rings.LEFT] < 0:
            span = next(self._scripts[stream])
            self._streams[at + rings.ADDRESS], self._streams[at + rings.LEFT] = span

    def _move(self, yields: int) -> bool:
        streams_at, moved = self._streams.buffer_info()[0], False
        move = partial(rings.move.compiled, streams_at, 2 * self._size, self._capacity)
        while (outcome := move(yields)) >= 0:
            self._resume(outcome)
            moved, yields = True, -1
        if moved or outcome == rings.MOVED:
            self._last_moved = time.monotonic()
            return True
        return False

    def _advance(
        self, yields: int, awaited: Job | None = None, timeout: timedelta | None = None
    ) -> bool:
        """Move what can be moved, and say whether anything was."""
        moved = False
        with self._lock:
            try:
                self._watch.require_usable()
                if awaited is None or not (awaited.done or self._ended):
                    moved = self._move(yields)
                    if not moved and awaited is not None:
                        silent = partial(self._silent, awaited)
                        self._watch.check("send or recv", self._last_moved, silent, timeout)
            except BaseException as error:
                self._watch.give_up(error)
                self._abandon()
                if not isinstance(error, Exception):
                    raise
        # Outside the lock, since a future's callbacks may send or receive.
        while self._ended:
            try:
                job, failure = self._ended.popleft()
            except IndexError:
                break
            job.finish(failure)
        return moved

    def _silent(self, job: Job) -> list[int]:
        """The ranks that `job` waits for, unless something still moves."""
        if self._move(-1):
            return []
        peers = [message.peer for message in self._unfinished() if message.job is job]
        if ANYONE in peers:
            others = [peer for peer in range(self._size) if peer != self._rank]
            return self._watch.present(others) or others
        return peers

    def _unfinished(self) -> list[_Message]:
        sends = [message for queue in self._outgoing for message in queue]
        return [*sends, *self._posted, *self._arriving.values()]

    def _abandon(self) -> None:
        error = dist.DistBackendError(self._watch.failure)
        self._ended.extend((message.job, error) for message in self._unfinished())
        for queue in self._outgoing:
            queue.clear()
        self._posted, self._arriving = [], {}

    def _drive(self, job: Job, seconds: float | None) -> None:
        deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        # As on gloo, a wait with a limit of its own may outlast the group's timeout.
        timeout = None if seconds is None else timedelta.max
        self._waiters += 1
        try:
            self._last_moved, yields = time.monotonic(), YIELDS
            while not job.done and time.monotonic() < deadline:
                yields = YIELDS if self._advance(yields, job, timeout) else 0
                if not yields and not job.done:
                    time.sleep(1e-5)  # Lets another thread take the lock.
        finally:
            self._waiters -= 1

    def _help(self) -> None:
        while True:
            if self._waiters or not self._advance(-1):
                time.sleep(_HELPER_PERIOD_S)
            if self._watch.failure or time.monotonic() - self._last_moved > 0.1:
                with self._lock:
                    if not self._unfinished():
                        self._helper = None
                        return
