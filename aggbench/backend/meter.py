"""Counts what this process hands to the backend, and how its time there is spent."""

import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter, thread_time
from typing import Any

import torch

from aggbench.network import wire_bytes
from aggbench.network.trace import POINT_TO_POINT, Call

# Less work than this between two looks at a handle is the polling loop's own.
_POLLING_S = 1e-4
# The place of a call that has none of its own in the list.
_PIECE = -1


def stream_of(group_name: str, is_control: bool = False) -> int:
    """A group's number in a trace, which is the same on all its ranks."""
    return 2 * zlib.crc32(group_name.encode()) + is_control


def evened(parts: list[int], rank: int) -> int:
    """The size of the even all-to-all that moves as many bytes between a rank and the others."""
    if len(parts) == 1:
        return parts[0]
    return (sum(parts) - parts[rank]) * len(parts) // (len(parts) - 1)


def handed_over(call: Call, rank: int) -> int:
    """A rank that only receives hands nothing over, and a root's own part goes nowhere."""
    if call.kind in ("broadcast", "scatter"):
        return int(call.bytes) * (call.peer == rank)
    return int(call.bytes) * (call.kind not in ("reduce", "gather") or call.peer != rank)


@dataclass
class Meter:
    """The calls on all groups of this process.

    Attributes:
        device: a GPU that is waited for whenever the time is read.
        calls: if it is a list, each call is added to it, for a trace.
        tally: if it is a counter, each call is counted in it, for a run too long to list them.
        operations: counts (kind, bytes handed over, peers).
        groups: the names of those that they were on.
        decode_s: the time from the end of a gather or a receive to the next call, or to the end
            of the bucket. It is the work that grows with the number of messages.
        pipelined_s: the time spent working in a `pipeline`.
        send_rounds: sends that began with no other in flight. The rest hide their latency.
        deferred_bytes, deferred_steps: the wire bytes of the calls in `calls` that were in flight
            at an `end_step`, and the steps at whose end any were.
        unseen: the way by which traffic has bypassed the meter, if it is known to have.
        clock: what times are read from.
    """

    device: torch.device | None = None
    calls: list[Call] | None = None
    tally: Counter[Call] | None = None
    operations: Counter[tuple[str, int, int]] = field(default_factory=Counter)
    groups: set[str] = field(default_factory=set)
    blocked_s: float = 0.0
    decode_s: float = 0.0
    pipelined_s: float = 0.0
    send_rounds: int = 0
    deferred_bytes: float = 0.0
    deferred_steps: int = 0
    unseen: str | None = None
    clock: Callable[[], float] = perf_counter
    _calls_before_step: int = 0
    _in_flight: dict[int, Any] = field(default_factory=dict)
    _pieces: dict[int, list[tuple[Call, str, int]]] = field(default_factory=dict)
    _sending: int = 0
    _has_arrived: bool = False
    _decoding_since: float | None = None
    _blocked_until: float = 0.0
    _waiting_since: tuple[int, float, float] | None = None

    @property
    def payload_bytes(self) -> int:
        return sum(size * count for (_, size, _), count in self.operations.items())

    @property
    def wire_bytes(self) -> float:
        return sum(wire_bytes(*call) * count for call, count in self.operations.items())

    def now(self) -> float:
        if self.device is not None and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return self.clock()

    def count(self, call: Call, group: str, payload: int) -> int:
        """Count a call for which this rank hands over `payload`, and give its place in `calls`."""
        if self._pieces and (pieces := self._pieces.get(threading.get_ident())) is not None:
            pieces.append((call, group, payload))
            return _PIECE
        kind, peers = call.kind, len(call.ranks) - 1
        if peers and kind != "recv":
            self.operations[kind, payload, 1 if kind == "send" else peers] += 1
            self.groups.add(group)
        if self.tally is not None:
            self.tally[call] += 1
        if (calls := self.calls) is None:
            return 0
        calls.append(call)
        return len(calls) - 1

    @contextmanager
    def pipeline(self) -> Iterator[None]:
        """This thread's calls of one kind in the block are the pieces of one call, on one group.

        How many there are follows from the ranks and the transport, so a trace has the whole.
        """
        start, blocked_s = self.now(), self.blocked_s
        pieces = self._pieces[threading.get_ident()] = []
        try:
            yield
        finally:
            del self._pieces[threading.get_ident()]
        self.pipelined_s += self.now() - start - (self.blocked_s - blocked_s)
        for kind in dict.fromkeys(call.kind for call, _, _ in pieces):
            calls, groups, payloads = zip(*(p for p in pieces if p[0].kind == kind), strict=True)
            whole = calls[0]._replace(bytes=sum(call.bytes for call in calls), pipelined=True)
            self.count(whole, groups[0], sum(payloads))

    def launch(self, index: int, kind: str, work: Any) -> None:
        """The caller goes on while a call is in flight, until `end`."""
        if kind == "send":
            self.send_rounds += not self._sending
            self._sending += 1
        if self.calls is not None and index != _PIECE:
            self._in_flight[index] = work

    def end(self, index: int, kind: str, source: int | None = None) -> None:
        """The caller has seen a call end. `source` is the sender, if it took any rank's message."""
        self._sending -= kind == "send"
        if self.calls is not None and index in self._in_flight:
            del self._in_flight[index]
            call, later = self.calls[index], len(self.calls) - 1 - index
            peer = call.peer if source is None else call.ranks[source]
            self.calls[index] = call._replace(in_flight=later, peer=peer)

    def end_step(self) -> None:
        """What is in flight now can travel while a training loop computes."""
        calls = self.calls or []
        for index in self._in_flight:
            if index >= self._calls_before_step and (call := calls[index]).kind != "recv":
                peers = 1 if call.kind == "send" else len(call.ranks) - 1
                self.deferred_bytes += wire_bytes(call.kind, call.bytes, peers)
        self.deferred_steps += bool(self._in_flight)
        self._calls_before_step = len(calls)

    def finish(self) -> None:
        """Wait for the collectives in flight, so that a time covers their bytes.

        A send or a receive is left in flight, since its other half may come in a later step.
        """
        for index, work in list(self._in_flight.items()):
            assert self.calls is not None
            if work is not None and self.calls[index].kind not in POINT_TO_POINT:
                work.wait()
            if index in self._in_flight:
                self.end(index, "")

    def arrive(self) -> None:
        """Messages have come, so decoding begins when the caller is no longer blocked."""
        self._has_arrived = True

    def block(self) -> float:
        """The caller enters the backend. It gives the time to pass to `unblock`."""
        start = self.now()  # Read first, so that no time falls between two looks at a handle.
        self._end_waiting()
        return start

    def unblock(self, since: float) -> None:
        now = self.now()
        # Two threads may be blocked at once.
        seconds = now - (since if since > self._blocked_until else self._blocked_until)
        self._blocked_until = now
        self.blocked_s += seconds
        if self._decoding_since is not None:
            self._decoding_since += seconds
        elif self._has_arrived:
            self._decoding_since = now
        self._has_arrived = False

    def expect_waiting(self, since: float | None = None) -> None:
        """The caller may now wait out of sight, by polling or on a future.

        Until it is next seen, the time in which its thread does no work counts as blocked.
        """
        since = since or self.clock()
        self._end_waiting()
        self._waiting_since = threading.get_ident(), since, thread_time()

    def _end_waiting(self) -> None:
        if (waiting := self._waiting_since) is not None and waiting[0] == threading.get_ident():
            self._waiting_since, worked_s = None, thread_time() - waiting[2]
            self.unblock(min(self.clock(), waiting[1] + worked_s * (worked_s > _POLLING_S)))

    def end_decoding(self) -> None:
        if self._waiting_since is not None:
            self._end_waiting()
        if self._decoding_since is not None:
            self.decode_s += self.now() - self._decoding_since
            self._decoding_since = None


def total(meters: Iterable[Meter]) -> Meter:
    """A meter with the counts of several, without their lists of calls."""
    summed = Meter()
    for each in meters:
        summed.operations.update(each.operations)
        summed.decode_s += each.decode_s
        summed.pipelined_s += each.pipelined_s
        summed.deferred_bytes += each.deferred_bytes
        summed.deferred_steps += each.deferred_steps
        summed.send_rounds += each.send_rounds
        summed.unseen = summed.unseen or each.unseen
    return summed


#: The meter that the backend reports to. With none, counting costs nothing.
active: Meter | None = None


def end_decoding() -> None:
    """What follows takes as long however many messages have come, which predictions rely on."""
    if active is not None:
        active.end_decoding()


@contextmanager
def recording(meter: Meter | None = None) -> Iterator[Meter]:
    """Count the calls in a block, on a new meter or on top of an earlier count."""
    global active
    outer, counter = active, meter or Meter()
    active = counter
    try:
        yield counter
    finally:
        counter.end_decoding()
        active = outer
