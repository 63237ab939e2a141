"""A step's calls, summed up by their kind and group, in a form that holds at any size."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from aggbench.analysis.rows import Row
from aggbench.network import CallCost, Cluster, Layout, call_cost
from aggbench.network.costs import pieces_on
from aggbench.network.replay import Bound, Replay
from aggbench.network.trace import POINT_TO_POINT, ROOTED, Trace

#: A call's group is all ranks, a host's ranks, one rank of each host, or none of those. Every rank
#: is in a group ACROSS the hosts, but only one rank of each host is among the LEADERS.
WORLD, HOST, ACROSS, LEADERS, OTHER = "world", "host", "across", "leaders", "other"

_TWO_HOSTS, _ONE_HOST = Layout(2, 2, 1), Layout(2, 1, 2)


class Flow(NamedTuple):
    """A rank makes this call so many `times` in a step. `ranks` is the size of an OTHER group."""

    kind: str
    bytes: float
    times: float
    group: str = WORLD
    ranks: int = 0
    pipelined: bool = False


def total_bytes(flows: Iterable[Flow]) -> float:
    return sum(flow.bytes * flow.times for flow in flows)


def _named_groups(size: int, host_size: int) -> dict[tuple[int, ...], str]:
    ranks = tuple(range(size))
    across = {ranks[first::host_size]: ACROSS for first in ranks[:host_size]}
    within = {ranks[first : first + host_size]: HOST for first in ranks[::host_size]}
    return across | within | {ranks: WORLD}


def block_size(trace: Trace) -> int:
    """The k for which all subgroups are blocks of k consecutive ranks, or go across those, or 1.

    That is how a two-level all-reduce looks. One with sends, or with several roots in a block, may
    make more calls in a larger block, and is not taken for one.
    """
    calls = {call for p in trace.patterns for calls in p.calls.values() for call in calls}
    roots = defaultdict[tuple[int, ...], set[int | None]](set)
    for call in calls:
        roots[*sorted(call.ranks),] |= {call.peer} - {None}
    is_plain = all(call.kind not in POINT_TO_POINT for call in calls)
    blocks = (len(g) for g in roots if g[-1] == len(g) - 1 and 1 < len(g) < trace.world_size)
    if is_plain and (size := next(blocks, None)) and trace.world_size % size == 0:
        named = _named_groups(trace.world_size, size)
        if all(group in named and len(roots[group]) <= 1 for group in roots):
            return size
    return 1


def of_trace(trace: Trace, host_size: int) -> list[Flow]:
    """The calls of a mean rank, on the host of the rank that sends most.

    A host's ranks share out the work, and only its sum is the same on every host.
    """
    named = _named_groups(trace.world_size, host_size)
    counts = defaultdict[int, dict[Flow, float]](lambda: defaultdict(float))
    for pattern in trace.patterns:
        for rank, calls in pattern.calls.items():
            for call, count in Counter(calls).items():
                if call.kind != "recv" and len(call.ranks) > 1:
                    group = named.get(tuple(sorted(call.ranks)), OTHER)
                    ranks = len(call.ranks) * (group == OTHER)
                    flow = Flow(call.kind, call.bytes, 0, group, ranks, call.pipelined)
                    counts[rank][flow] += count * pattern.per_step
    busiest = max(counts, key=lambda r: sum(f.bytes * n for f, n in counts[r].items()), default=0)
    host = range(first := busiest - busiest % host_size, first + host_size)
    across = [[f for f in counts[rank] if f.group == ACROSS] for rank in host]
    is_led = sum(map(bool, across)) == 1 and all(f.kind != "send" for fs in across for f in fs)
    return [
        flow._replace(group=LEADERS, times=count)
        if is_led and flow.group == ACROSS
        else flow._replace(times=count / host_size)
        for rank in host
        for flow, count in counts[rank].items()
    ]


def of_operations(row: Row) -> list[Flow]:
    """The calls of a case that has no trace, as in the files of earlier releases."""
    largest = {
        kind: max((call["bytes"] for call in row["operations"] if call["kind"] == kind), default=0)
        for kind in ROOTED
    }
    flows = []
    for call in row["operations"]:
        kind, ranks = call["kind"], int(call["peers"]) + 1
        # A rank hands nothing over to another's broadcast, and yet it waits for all of it.
        flow = Flow(kind, call["bytes"] or largest.get(kind, 0), call["count"])
        is_whole = kind == "send" or ranks == row["world_size"]
        flows += [flow if is_whole else flow._replace(group=OTHER, ranks=ranks)] * (ranks > 1)
    return flows


@dataclass(frozen=True)
class Traffic:
    """The flows of a job of `size` ranks.

    Attributes:
        host_size: the ranks in a HOST group.
        send_rounds: how many of a rank's sends wait for a latency. The rest go beside another.
        senders: the sends that leave a host, in multiples of one rank's.
        low, high: factors on the ends of the range, for what the flows may have got wrong.
    """

    flows: tuple[Flow, ...]
    size: int
    host_size: int = 1
    send_rounds: float = 0
    senders: float = 1
    low: float = 1
    high: float = 1

    def members(self, flow: Flow) -> range:
        """The ranks of a group like the flow's. An unknown one is taken to be spread out."""
        ends = {
            WORLD: (self.size, 1),
            HOST: (self.host_size, 1),
            ACROSS: (self.size, self.host_size),
            LEADERS: (self.size, self.host_size),
            OTHER: (self.size, self.size // max(1, flow.ranks)),
        }
        end, step = ends[flow.group]
        return range(0, end, max(1, step))[: flow.ranks or None]

    @property
    def decoded_bytes(self) -> float:
        """The bytes of the messages that a rank takes in one by one."""
        return sum(
            flow.bytes * flow.times * (1 if flow.kind == "send" else len(self.members(flow)))
            for flow in self.flows
            if flow.kind in ("all_gather", "gather", "send") and flow.group != HOST
        )

    def _one_round(self, cluster: Cluster, sent_bytes: float) -> CallCost:
        """The cost of a rank's sends that are in flight together, within its host and beyond."""
        here = min(self.size, cluster.ranks_per_host)
        leaving, costs = self.senders * (self.size > here), [CallCost()]
        if leaving < here > 1:
            costs += [call_cost(cluster, "send", sent_bytes * (1 - leaving / here), _ONE_HOST)]
        if leaving:
            sharing = max(1, min(here, round(leaving)))
            costs += [
                call_cost(cluster, "send", sent_bytes * leaving / sharing, _TWO_HOSTS, sharing)
            ]
        slowest = max(costs, key=lambda cost: cost.seconds)
        return replace(slowest, up_bytes=sent_bytes * leaving, down_bytes=sent_bytes * leaving)

    def _costs(self, cluster: Cluster) -> Iterator[tuple[CallCost, float]]:
        """Each call's cost, and its count. All groups of one sort make their calls at once."""
        layout_of, here = cache(cluster.layout), min(self.size, cluster.ranks_per_host)
        for flow in self.flows:
            if flow.kind != "send":
                layout = layout_of(self.members(flow))
                sharing = 1 if flow.group == LEADERS else max(1, here // layout.per_host)
                # With different rates up and down, the root's host may not be the slowest.
                costs = [
                    call_cost(
                        cluster, flow.kind, flow.bytes, layout, sharing, at_root, flow.pipelined
                    )
                    for at_root in (True, False)[: 1 + (flow.kind in ROOTED)]
                ]
                slowest = max(costs, key=lambda cost: cost.seconds)
                up, down = costs[0].up_bytes, costs[0].down_bytes
                yield replace(slowest, up_bytes=up, down_bytes=down), flow.times
        if self.send_rounds and (sent := total_bytes(f for f in self.flows if f.kind == "send")):
            yield self._one_round(cluster, sent / self.send_rounds), self.send_rounds

    def send(self, cluster: Cluster, bound: Bound = None) -> Replay:
        """As a replay of its calls, if they take turns."""
        seconds = up = down = 0.0
        for cost, count in self._costs(cluster):
            doubt = getattr(cost, bound) * getattr(self, bound) if bound else 1
            seconds += count * cost.seconds * doubt
            up, down = up + count * cost.up_bytes, down + count * cost.down_bytes
        return Replay(seconds, max(up, down))

    def hidden_s(self, cluster: Cluster, bound: Bound, pipelined_s: float) -> float:
        """How long pipelined calls travel while the rank works, for so long, on their other pieces.

        The shorter of the two hides behind the longer, except for its part in one piece.
        """
        flows, share = [flow for flow in self.flows if flow.pipelined and flow.bytes], 0.0
        for flow in flows:
            count = pieces_on(cluster, flow.kind, flow.bytes, cluster.layout(self.members(flow)))
            share += total_bytes([flow]) / total_bytes(flows) * (1 - 1 / count)
        comm_s = replace(self, flows=tuple(flows)).send(cluster, bound).seconds
        return share * min(comm_s, pipelined_s)
