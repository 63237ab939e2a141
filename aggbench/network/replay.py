"""Calls taking their turns on a cluster's links: live for the emulator, or from a trace."""

import heapq
import threading
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Literal, NamedTuple

from aggbench.network.cluster import Cluster
from aggbench.network.costs import call_cost
from aggbench.network.trace import POINT_TO_POINT, Call, Trace

_REMEMBERED = 256

#: Which end of each call's expected range to take, if either.
Bound = Literal["low", "high"] | None


class Lane:
    """One direction of a link. Transfers take the earliest time that is free, in any order."""

    def __init__(self) -> None:
        self.busy: list[tuple[float, float]] = []
        self._lock = threading.Lock()

    def book(self, start: float, seconds: float) -> float:
        """Take `seconds` of the lane from `start` on, and say when that ends."""
        with self._lock:
            first = last = bisect_left(self.busy, start, key=lambda span: span[1])
            begin, end = start, start + seconds
            while last < len(self.busy) and self.busy[last][0] < end:
                since, until = self.busy[last]
                begin, end, last = min(begin, since), end + until - max(since, start), last + 1
            self.busy[first:last] = [(begin, end)]
            del self.busy[:-_REMEMBERED]
            return end


class Share(NamedTuple):
    """One rank's part in a call: the lanes that it takes, and the bytes on its host's link.

    `least_s` is the time for which the data flow if nothing else does.
    """

    bookings: list[tuple[Lane, float]]
    least_s: float
    latency_s: float
    ready_s: float
    host_bytes: dict[tuple[int, str], float]

    def book(self, start: float) -> float:
        return max([start + self.least_s, *(lane.book(start, s) for lane, s in self.bookings)])


class Links:
    """The lanes of a cluster, and when the calls that take them end.

    A rank has lanes within its host, and lanes out of it that are as fast as one rank can send. A
    host's ranks also share `host_lane(host, direction)`, which stands for all its links together.
    """

    def __init__(
        self,
        cluster: Cluster,
        host_lane: Callable[[int, str], Lane] = lambda host, direction: Lane(),
        bound: Bound = None,
    ) -> None:
        self.cluster, self._host_lane, self._bound = cluster, host_lane, bound
        self.host_bytes = defaultdict[tuple[int, str], float](float)
        self._lanes: dict[tuple[str, int, str], Lane] = {}
        self._shares: dict[tuple[int, Call], Share] = {}

    def collective(self, rank: int, call: Call, start: float) -> float:
        """When a rank's part ends, if the last rank joins at `start`. The call ends with all."""
        share = self._use(rank, call)
        return share.book(start) + share.latency_s

    def send(self, rank: int, call: Call, start: float) -> float:
        """When the last byte has left."""
        return self._use(rank, call).book(start)

    def recv(self, rank: int, call: Call, posted: float, sent: float, left: float) -> float:
        """When the last byte has come, of a send that began at `sent` and ended at `left`."""
        share = self._use(rank, call)
        one_way_s = share.latency_s - share.ready_s
        first = max(sent + one_way_s, posted + share.latency_s if share.ready_s else posted)
        return max(share.book(first), left + one_way_s)

    def host_bytes_of(self, rank: int, call: Call) -> dict[tuple[int, str], float]:
        """The bytes that a rank's call puts on its host's link, in each direction."""
        return self._share(rank, call).host_bytes

    def _use(self, rank: int, call: Call) -> Share:
        if (share := self._shares.get((rank, call))) is None:
            if len(self._shares) > 2**16:  # Sizes may vary for as long as a program runs.
                self._shares.clear()
            share = self._shares[rank, call] = self._share(rank, call)
        for lane, size in share.host_bytes.items():
            self.host_bytes[lane] += size
        return share

    def _share(self, rank: int, call: Call) -> Share:
        cluster, host = self.cluster, self.cluster.host_of(rank)
        kind, members, directions = call.kind, call.ranks, ["up", "down"]
        if kind in POINT_TO_POINT:
            assert call.peer is not None
            kind, members = "send", sorted({rank, call.peer})
            directions = ["up" if call.kind == "send" else "down"]
        layout = cluster.layout(members)
        at_root = kind == "send" or call.peer is None or cluster.host_of(call.peer) == host
        # As many such groups as fit on the host use all of its links, where one alone may not.
        groups = max(1, cluster.ranks_per_host // layout.per_host)
        alone, together = (
            call_cost(cluster, kind, call.bytes, layout, sharing, at_root, call.pipelined)
            for sharing in (1, groups)
        )
        scale = getattr(alone, self._bound) if self._bound else 1.0
        earlier = range(host * cluster.ranks_per_host, rank)
        speaks_for_host = kind == "send" or not any(other in members for other in earlier)
        seconds, host_bytes = dict[tuple[str, int, str], float](), {}
        for way in directions:
            seconds["inside", rank, way] = alone.host_s
            seconds["outside", rank, way] = getattr(alone, f"{way}_s")
            if speaks_for_host:
                host_bytes[host, way] = getattr(alone, f"{way}_bytes")
                if cluster.ranks_per_host > 1:
                    seconds["host", host, way] = getattr(together, f"{way}_s") / groups
        bookings = [(self._lane(key), scale * taken) for key, taken in seconds.items() if taken]
        # A message leaves at its sender's rate, and cannot arrive any faster.
        least_s = scale * (alone.seconds - alone.latency_s) * (call.kind != "send")
        return Share(bookings, least_s, scale * alone.latency_s, scale * alone.ready_s, host_bytes)

    def _lane(self, key: tuple[str, int, str]) -> Lane:
        if key not in self._lanes:
            owner, number, way = key
            self._lanes.setdefault(key, self._host_lane(number, way) if owner == "host" else Lane())
        return self._lanes[key]


@dataclass(frozen=True)
class Replay:
    """A mean step's communication, and its bytes on the busiest host's link in one direction."""

    seconds: float
    host_link_bytes: float


def replay(trace: Trace, cluster: Cluster, bound: Bound = None) -> Replay:
    """What the emulator would make of a trace, if the ranks computed nothing between calls."""
    seconds, host_bytes = 0.0, defaultdict[Hashable, float](float)
    for pattern in trace.patterns:
        links = Links(cluster, bound=bound)
        seconds += pattern.per_step * _Simulation(pattern.calls, links).run()
        for lane, size in links.host_bytes.items():
            host_bytes[lane] += pattern.per_step * size
    return Replay(seconds, max(host_bytes.values(), default=0.0))


class _Started(NamedTuple):
    """A call that a rank has made, at an index in its list and at a time."""

    rank: int
    position: int
    call: Call
    time: float


@dataclass
class _Rank:
    """`awaited` lists under each index the calls that must end before that one starts."""

    calls: Sequence[Call]
    position: int = 0
    awaited: defaultdict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    ended: set[int] = field(default_factory=set)


@dataclass
class _Group:
    """Each present member's collectives that have not yet had their turn."""

    queues: dict[int, deque[_Started]]
    is_busy: bool = False


class _Simulation:
    """Events in the order of time, so that lanes are taken in the order in which they would be."""

    def __init__(self, calls: Mapping[int, Sequence[Call]], links: Links) -> None:
        self._links, self._now = links, 0.0
        self._ranks = {rank: _Rank(theirs) for rank, theirs in calls.items()}
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._groups: dict[Hashable, _Group] = {}
        self._sends = defaultdict[Hashable, deque[tuple[float, float]]](deque)
        self._receives = defaultdict[Hashable, deque[_Started]](deque)

    def run(self) -> float:
        for rank in self._ranks:
            self._advance(rank)
        while self._events or self._release():
            self._now, _, event = heapq.heappop(self._events)
            event()
        return self._now

    def _at(self, time: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (max(time, self._now), next(self._order), event))

    def _release(self) -> bool:
        """Nothing can go on, so some call has its other half in the step before or after."""
        for queue in self._receives.values():
            if queue:
                self._receive(started := queue.popleft(), started.time, started.time)
        for group in self._groups.values() if not self._events else ():
            if any(group.queues.values()):
                self._take_turn(group)
        return bool(self._events)

    def _advance(self, rank: int) -> None:
        state = self._ranks[rank]
        while (index := state.position) < len(state.calls):
            awaited = state.awaited[index]
            while awaited and awaited[-1] in state.ended:
                awaited.pop()
            if awaited:
                return
            call, state.position = state.calls[index], index + 1
            state.awaited[index + 1 + call.in_flight].append(index)
            started = _Started(rank, index, call, self._now)
            (self._transfer if call.kind in POINT_TO_POINT else self._join)(started)

    def _end(self, started: _Started) -> None:
        self._ranks[started.rank].ended.add(started.position)
        self._advance(started.rank)

    def _join(self, started: _Started) -> None:
        members, key = started.call.ranks, (started.call.ranks, started.call.stream)
        if (group := self._groups.get(key)) is None:
            present = filter(members.__contains__, self._ranks)
            group = self._groups[key] = _Group({rank: deque() for rank in present})
        group.queues[started.rank].append(started)
        if not group.is_busy and all(group.queues.values()):
            self._take_turn(group)

    def _take_turn(self, group: _Group) -> None:
        joined = [queue.popleft() for queue in group.queues.values() if queue]
        largest = max((each.call for each in joined), key=lambda call: call.bytes)
        end = max(self._links.collective(each.rank, largest, self._now) for each in joined)
        group.is_busy = True
        self._at(end, partial(self._end_turn, group, joined))

    def _end_turn(self, group: _Group, joined: list[_Started]) -> None:
        group.is_busy = False
        if all(group.queues.values()):
            self._take_turn(group)
        for started in joined:
            self._end(started)

    def _transfer(self, started: _Started) -> None:
        rank, _, call, now = started
        ends = (rank, call.peer) if call.kind == "send" else (call.peer, rank)
        key = call.ranks, call.stream, call.tag, *ends
        sends, receives = self._sends[key], self._receives[key]
        if call.kind == "send":
            sends.append((now, left := self._links.send(rank, call, now)))
            self._at(left, partial(self._end, started))
        else:
            receives.append(started)
            if call.peer not in self._ranks:
                sends.append((now, now))
        if sends and receives:
            self._receive(receives.popleft(), *sends.popleft())

    def _receive(self, started: _Started, sent: float, left: float) -> None:
        end = self._links.recv(started.rank, started.call, started.time, sent, left)
        self._at(end, partial(self._end, started))
