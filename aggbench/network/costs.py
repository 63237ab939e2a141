"""What one call costs on a cluster. The emulator and the predictions both ask here."""

from dataclasses import dataclass

from aggbench.network.algorithms import traffic
from aggbench.network.cluster import Cluster
from aggbench.network.layout import Layout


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
) -> CallCost:
    """The cost of one call, when `sharing` such groups on each host make it at once.

    `payload_bytes` is the input of the rank that hands over most. The times and bytes on the host's
    links are those of all the groups together. `at_root` says whether the host is the root's. A
    send has the layout of its two ranks, and takes the sender's way up and the receiver's way down.
    """
    if layout.ranks == 1:
        return CallCost()
    load = traffic(cluster.transport, kind, payload_bytes, layout, at_root)
    up_s = down_s = host_s = latency_s = 0.0
    if link := cluster.link:
        bits = 8 * sharing / min(link.count, sharing * layout.per_host)
        up_s = bits * load.up / link.bits_per_s
        down_s = bits * load.down / (link.down_bits_per_s or link.bits_per_s)
        latency_s = load.hops * link.latency_s
    if link := cluster.host_link:
        host_s = 8 * load.inside / link.bits_per_s
        latency_s += load.inside_hops * link.latency_s
    ready_s = latency_s / 2 if kind == "send" and cluster.transport in ("shm", "gloo") else 0.0
    return CallCost(
        up_s, down_s, host_s, latency_s, ready_s, sharing * load.up, sharing * load.down, 0.9, 1.3
    )
