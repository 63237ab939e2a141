"""What one call costs on a cluster. The emulator and the predictions both ask here."""

import math
from dataclasses import dataclass, replace

from aggbench.network.algorithms import Traffic, traffic
from aggbench.network.cluster import Cluster
from aggbench.network.layout import Layout
from aggbench.network.link import Link
from aggbench.network.measured import Estimate
from aggbench.network.pipelining import count_pieces

# What is allowed for a measurement that is only repeated.
_BETWEEN_RUNS = 1.1


@dataclass(frozen=True)
class CallCost:
    """One call, as one of its hosts sees it.

    It keeps the host's links busy for `up_s` and `down_s`, and a rank's link within the host for
    `host_s`, all at once. It ends `latency_s` after the longest of the three. `ready_s` is the part
    of a send's latency that is spared if the receive was posted that much earlier. The real time is
    expected between `low` and `high` times `seconds`.
    """

    up_s: float = 0.0
    down_s: float = 0.0
    host_s: float = 0.0
    latency_s: float = 0.0
    ready_s: float = 0.0
    up_bytes: float = 0.0
    down_bytes: float = 0.0
    low: float = 1.0
    high: float = 1.0

    def __mul__(self, count: int) -> "CallCost":
        """So many such calls, one after the other."""
        amounts = {name: count * amount for name, amount in vars(self).items()}
        return CallCost(**amounts | {"low": self.low, "high": self.high})

    @property
    def seconds(self) -> float:
        return max(self.up_s, self.down_s, self.host_s) + self.latency_s

    @property
    def link_bytes(self) -> float:
        """The bytes on the host's links, in the busier direction."""
        return max(self.up_bytes, self.down_bytes)


def call_cost(
    cluster: Cluster,
    kind: str,
    payload_bytes: float,
    layout: Layout,
    sharing: float = 1,
    at_root: bool = True,
    pipelined: bool = False,
) -> CallCost:
    """The cost of one call, when `sharing` such groups on each host make it at once.

    `payload_bytes` is the input of the rank that hands over most. The times and bytes on the host's
    links are those of all the groups together. `at_root` says whether the host is the root's. A
    send has the layout of its two ranks, and takes the sender's way up and the receiver's way down.
    """
    if layout.ranks == 1:
        return CallCost()
    if pipelined:
        count = pieces_on(cluster, kind, payload_bytes, layout)
        return call_cost(cluster, kind, payload_bytes / count, layout, sharing, at_root) * count
    call = traffic(cluster.transport, kind, payload_bytes, layout, at_root)
    host_s = inside_s = 0.0
    if link := cluster.within:
        host_s, inside_s = 8 * call.inside / link.bits_per_s, call.inside_hops * link.latency_s
    cost = CallCost(host_s=host_s, up_bytes=sharing * call.up, down_bytes=sharing * call.down)
    if level := cluster.measured(layout):
        found = level.estimate(kind, call, layout, sharing)
        cost = _as_measured(cost, found, layout)
        if found.reach == 0 and layout.hosts > 1:
            cost = replace(cost, host_s=min(host_s, found.wire_s))
        reach, bounds_s = found.reach, [found.least_s, found.most_s]
        if layout.hosts > 1 and cluster.speedup != 1:
            up_s, down_s = cost.up_s / cluster.speedup, cost.down_s / cluster.speedup
            changed = replace(cost, up_s=up_s, down_s=down_s)
            bounds_s = [each * changed.seconds / (cost.seconds or 1) for each in bounds_s]
            cost = changed
    else:
        cost = _on_link(replace(cost, latency_s=inside_s), cluster.link, call, layout, sharing)
        reach = math.log2(max(2, layout.hosts))
        bounds_s = [cost.seconds + (call.at_worst - 1) * max(cost.up_s, cost.down_s)]
    if kind == "send" and cluster.transport in ("shm", "gloo"):
        cost = replace(cost, ready_s=cost.latency_s / 2)
    return _with_range(cost, reach, bounds_s)


def pieces_on(cluster: Cluster, kind: str, payload_bytes: float, layout: Layout) -> int:
    """Those of a pipelined call."""

    def latency_s() -> float:
        return call_cost(cluster, "all_reduce", 8, layout).latency_s

    return count_pieces(kind, payload_bytes, layout.ranks, cluster.transport, latency_s)


def _on_link(
    cost: CallCost, link: Link | None, call: Traffic, layout: Layout, sharing: float
) -> CallCost:
    if link is None:
        return cost
    bits = 8 * sharing / min(link.count, sharing * layout.per_host)
    up_s = bits * call.up / link.bits_per_s
    down_s = bits * call.down / (link.down_bits_per_s or link.bits_per_s)
    waiting_s = call.hops * link.latency_s
    waiting_s -= call.hidden_s(max(up_s, down_s), waiting_s)
    return replace(cost, up_s=up_s, down_s=down_s, latency_s=cost.latency_s + waiting_s)


def _as_measured(cost: CallCost, found: Estimate, layout: Layout) -> CallCost:
    """The measured wait includes the latencies within the hosts."""
    if layout.hosts == 1:
        return replace(cost, host_s=found.wire_s, latency_s=found.wait_s)
    byte_s = found.wire_s / (cost.link_bytes or 1)
    up_s, down_s = byte_s * cost.up_bytes, byte_s * cost.down_bytes
    return replace(cost, up_s=up_s, down_s=down_s, latency_s=found.wait_s)


def _with_range(cost: CallCost, reach: float, bounds_s: list[float]) -> CallCost:
    """Waiting is less sure than the time on the wire, which congestion can only lengthen.

    `reach` is the distance d from what was measured, in doublings of the hosts, of the ranks on a
    host, and of the size beyond a curve's ends. Another collective counts as one doubling, and a
    described link as log2 of the hosts. The range is 10% each way, times these conventional
    factors:

        time on the wire    1              to (1 + d)^(1/8)
        waiting             (1 + d)^(-1/4) to (1 + d)^(1/4)

    It also covers `bounds_s`, the times that the measurements leave open altogether: whether ranks
    share a link, sizes and collectives that no log has, logs that disagree, and NCCL's trees.
    """
    if not (seconds := cost.seconds):
        return cost
    waiting, doubt = cost.latency_s / seconds, (1 + reach) ** 0.25
    low = 1 - waiting + waiting / doubt
    high = (1 - waiting) * math.sqrt(doubt) + waiting * doubt
    bounds = [bound_s / seconds for bound_s in bounds_s]
    low, high = min([low, *bounds]), max([high, *bounds])
    return replace(cost, low=low / _BETWEEN_RUNS, high=high * _BETWEEN_RUNS)
