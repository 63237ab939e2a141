"""A step's calls, summed up by their kind and group, in a form that holds at any size."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from aggbench.analysis.rows import Row
from aggbench.network import CallCost, Cluster, Layout, call_cost
from aggbench.network.replay import Bound, Replay
from aggbench.network.trace import ROOTED, Trace

#: A call's group is all ranks, a host's ranks, one rank of each host, or none of those.
WORLD, HOST, ACROSS, OTHER = "world", "host", "across", "other"

_TWO_HOSTS, _ONE_HOST = Layout(2, 2, 1), Layout(2, 1, 2)


class Flow(NamedTuple):
    """A rank makes this call so many `times` in a step. `ranks` is the size of an OTHER group."""

    kind: str
    bytes: float
    times: float
    group: str = WORLD
    ranks: int = 0


def total_bytes(flows: Iterable[Flow]) -> float:
    return sum(flow.bytes * flow.times for flow in flows)


def _groups_by_host(hosts: Sequence[int]) -> dict[tuple[int, ...], str]:
    on_host, across = defaultdict[int, list[int]](list), defaultdict(list)
    for rank, host in enumerate(hosts):
        across[len(on_host[host])].append(rank)
        on_host[host].append(rank)
    return {(*ranks,): ACROSS for ranks in across.values()} | {
        (*ranks,): HOST for ranks in on_host.values()
    }


def of_trace(trace: Trace, hosts: Sequence[int] | None) -> list[Flow]:
    """The calls of the rank that sends most, or of a mean rank if it groups them by `hosts`.

    The ranks of a host then share out the work, and only its sum is the same on every host.
    """
    named = {} if hosts is None else _groups_by_host(hosts)
    named[*range(trace.world_size),] = WORLD
    counts = defaultdict[int, dict[Flow, float]](lambda: defaultdict(float))
    for pattern in trace.patterns:
        for rank, calls in pattern.calls.items():
            for call, count in Counter(calls).items():
                if call.kind != "recv" and len(call.ranks) > 1:
                    group = named.get(tuple(sorted(call.ranks)), OTHER)
                    flow = Flow(call.kind, call.bytes, 0, group, len(call.ranks) * (group == OTHER))
                    counts[rank][flow] += count * pattern.per_step
    chosen = [max(counts, key=lambda r: sum(f.bytes * n for f, n in counts[r].items()), default=0)]
    if hosts is not None:
        chosen = [rank for rank, host in enumerate(hosts) if host == hosts[chosen[0]]]
    return [
        flow._replace(times=count / len(chosen))
        for rank in chosen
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
                sharing = max(1, here // layout.per_host)
                yield call_cost(cluster, flow.kind, flow.bytes, layout, sharing), flow.times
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
