"""What each transport's algorithms put on a host's links, and how many latencies they wait for.

For n ranks on h hosts, with k ranks on each, and a payload of s bytes:

                                                  latencies in a row
    call            bytes on a host's link        nccl       gloo                       ring
    all-reduce      2s(n - 1)/n                   2 log2 h   4(n - 1), + 4 per 2 MiB    2(h - 1)
    all-gather      s(n - 1)                      h - 1      2(n - 1)                   h - 1
    reduce-scatter  s(n - 1)/n; gloo: all-to-all  h - 1      2                          h - 1
    all-to-all      sk(n - k)/n                   1          2                          h - 1
    broadcast       s; gloo's root: s log2 n      h - 1      log2 n + 1                 h - 1
    reduce          s                             h - 1      2n, + 2 per 2 MiB          h - 1
    gather          s(n - k)                      1          2                          h - 1
    scatter         s(n - k)/n                    1          2                          h - 1
    barrier         0                             2 log2 h   2 log2 n                   h - 1
    send            s                             1          2, or 1 if posted early    1

gloo's logarithms are rounded up, and its rings pay the extra latencies only for the bytes beyond 2
MiB a rank. On `shm`, an all-to-all, a gather, a scatter and a send cost what gloo's do on n ranks,
and the other calls what gloo's do on h. Bytes within a host flow at the same time as those between
hosts, so the slower of the two levels counts.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from aggbench.network.layout import Layout

_GLOO_SEGMENT_BYTES = 2**20


@dataclass(frozen=True)
class Traffic:
    """One call as one host sees it.

    `up` and `down` are the bytes on the host's links, and `inside` those that its busiest rank
    exchanges with the others there. `hops` and `inside_hops` are one-way latencies in a row.
    The share `pipelined` of the hops pass while the second of two segments is on the wire.
    Another algorithm that the transport may pick sends `at_worst` times as much.
    """

    up: float = 0.0
    down: float = 0.0
    hops: float = 0.0
    inside: float = 0.0
    inside_hops: float = 0.0
    pipelined: float = 0.0
    at_worst: float = 1.0

    def hidden_s(self, wire_s: float, waiting_s: float) -> float:
        """How much of the time of its hops passes behind its time on the wire."""
        return self.pipelined * min(waiting_s, wire_s / 2)


def _depth(count: int) -> int:
    return (count - 1).bit_length()


def _ring(kind: str, size: float, layout: Layout, at_root: bool) -> Traffic:
    """Ideal rings, in which a host's ranks are neighbours, so that each leaves a host once."""
    ranks, here = layout.ranks, layout.per_host
    share, remote, phases = (ranks - 1) / ranks, ranks - here, 2 if kind == "all_reduce" else 1
    around = {"all_reduce": 2 * share, "all_gather": ranks - 1, "reduce_scatter": share}
    if kind in around:
        up = down = inside = around[kind]
    elif kind == "all_to_all":
        up = down = here * remote / ranks
        inside = (here - 1) / ranks
    elif kind == "gather":
        up, down, inside = (0, remote, here - 1) if at_root else (here, 0, 0)
    elif kind == "scatter":
        up, down, inside = (
            (remote / ranks, 0, (here - 1) / ranks) if at_root else (0, here / ranks, 0)
        )
    elif kind == "barrier":
        up = down = inside = 0
    else:
        passes_on = not at_root and layout.hosts > 2
        first, last = at_root or passes_on, not at_root
        up, down = {"broadcast": (first, last), "reduce": (last, first), "send": (1, 1)}[kind]
        inside = 1
    hops, inside_hops = phases * (layout.hosts - 1), phases * (ranks - layout.hosts)
    return Traffic(up * size, down * size, hops, inside * size, inside_hops)


def _gloo(kind: str, size: float, layout: Layout, at_root: bool) -> Traffic:
    """A sender waits for the receiver's "ready", so every step of an algorithm is a round trip."""
    ranks = layout.ranks
    ring = _ring("all_to_all" if kind == "reduce_scatter" else kind, size, layout, at_root)
    if kind == "broadcast" and at_root:
        # In a binomial tree the root sends the whole tensor in every round.
        ring = replace(ring, up=size * min(_depth(ranks), ranks - layout.per_host))
    # A ring has two segments in flight, and at least two for each rank.
    segments = (ranks - 1) * max(2, math.ceil(size / _GLOO_SEGMENT_BYTES / ranks))
    round_trips = {
        "all_reduce": 2 * math.ceil(segments / 2),
        "reduce": math.ceil(segments / 2) + 1,
        "all_gather": ranks - 1,
        "broadcast": (_depth(ranks) + 1) / 2,
        "barrier": _depth(ranks),
    }.get(kind, 1)
    if layout.hosts == 1:
        return replace(ring, inside_hops=2 * round_trips)
    # Two ranks have one connection, on which each "ready" waits behind the data.
    phases = {"all_reduce": 2, "all_gather": 1}.get(kind) if ranks > 2 else None
    pipelined = 1 - phases / round_trips if phases else 0
    return replace(ring, hops=2 * round_trips, inside_hops=0, pipelined=pipelined)


def _two_levels(kind: str, size: float, layout: Layout, at_root: bool) -> Traffic:
    """Shared memory within each host, where all ranks meet at once, and gloo between the hosts.

    The ranks of a host each take a part of the tensor to their fellows on the other hosts.
    """
    here, hosts = layout.per_host, layout.hosts
    inside = _ring(kind, size, Layout(here, 1, here), at_root).inside
    phases = 2 if kind == "all_reduce" else 1
    if hosts == 1:
        return Traffic(inside=inside, inside_hops=phases)
    parts = {
        "all_reduce": (here, size / here),
        "reduce_scatter": (here, size / here),
        "all_gather": (here, size),
        **dict.fromkeys(("broadcast", "reduce", "barrier"), (1, size)),
    }
    if kind not in parts:
        return _gloo(kind, size, layout, at_root)
    senders, part = parts[kind]
    across = _gloo(kind, part, Layout(hosts, hosts, 1), at_root)
    inside *= hosts if kind == "all_gather" else 1
    up, down = senders * across.up, senders * across.down
    return replace(across, up=up, down=down, inside=inside, inside_hops=phases)


def _nccl(kind: str, size: float, layout: Layout, at_root: bool) -> Traffic:
    """An all-reduce has the latency of NCCL's trees and the bytes of its ring, the best of each.

    The trees are a chain in each host and two binary trees of the hosts, which carry half each. A
    host in the middle of one sends twice the payload, where a ring sends a little less.
    """
    ring = _ring(kind, size, layout, at_root)
    if kind in ("all_reduce", "barrier"):
        hops, inside_hops = 2 * math.log2(layout.hosts), 2 * layout.per_host - 2
        at_worst = layout.ranks / (layout.ranks - 1) if layout.hosts > 2 else 1
        return replace(ring, hops=hops, inside_hops=inside_hops, at_worst=at_worst)
    if kind in ("all_to_all", "gather", "scatter"):
        return replace(ring, hops=1, inside_hops=layout.hosts == 1)
    return ring


ALGORITHMS: dict[str, Callable[[str, float, Layout, bool], Traffic]] = {
    "shm": _two_levels,
    "gloo": _gloo,
    "nccl": _nccl,
    "ring": _ring,
}


def traffic(
    transport: str, kind: str, size: float, layout: Layout, at_root: bool = True
) -> Traffic:
    """`size` is the input of the rank that hands over most, in bytes."""
    found = ALGORITHMS[transport](kind, size, layout, at_root)
    if layout.hosts == 1:
        found = replace(found, up=0, down=0, hops=0)
    return found if layout.per_host > 1 else replace(found, inside=0, inside_hops=0)


def wire_bytes(kind: str, payload_bytes: float, peers: int) -> float:
    """Bytes that a rank sends to carry out one call with `peers` other ranks, by ideal rings.

    `payload_bytes` is what the rank hands over to be sent, so it is zero on a rank that only
    receives a broadcast. In a gather or a reduce, it is the others that send to the root.
    """
    layout = Layout(peers + 1, peers + 1, 1)
    return traffic("ring", kind, payload_bytes, layout, kind not in ("gather", "reduce")).up
