"""Carrying measured curves to other sizes, collectives and numbers of hosts.

A curve is split into three parts, and read at the payload that put as many bytes on a link.

- The time on the wire is the slope at the largest sizes. It grows with the bytes on a host's link,
  over the number of links in use.
- The latency comes from the smallest sizes, and grows with the latencies in a row.
- The remainder comes from changes of protocol and from pipelines that take time to fill. It grows
  with the square root of the latencies in a row.

A collective with no curve uses the all-reduce's. Several curves are averaged, each weighted by the
inverse square of its distance from the call. A log with one rank on each host cannot show whether
more ranks would bring more links. They are taken to share one, and the range covers one for each.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from statistics import fmean
from typing import NamedTuple

from aggbench.network.algorithms import Traffic, traffic
from aggbench.network.curve import Curve, Load
from aggbench.network.layout import Layout
from aggbench.network.link import Link
from aggbench.units import format_bytes

# A host that sends more than the fastest common adapter, of 400 Gbit/s, has several.
_FASTEST_LINK_BYTES_PER_S = 50e9


class Estimate(NamedTuple):
    """A call's time on the wire and its time waiting.

    `reach` is how far it lies from what was measured, in doublings. `least_s` and `most_s` bound
    the time by what the measurements leave open altogether.
    """

    wire_s: float
    wait_s: float
    reach: float
    least_s: float
    most_s: float


def _doublings(one: float, other: float) -> float:
    return abs(math.log2(one / other))


@dataclass(frozen=True)
class Level:
    """The curves that were measured between hosts, or those within one. There is at least one."""

    curves: tuple[Curve, ...]

    def _like(self, kind: str) -> Sequence[Curve]:
        for wanted in (kind, "all_reduce"):
            if found := [curve for curve in self.curves if curve.kind == wanted]:
                return found
        return self.curves

    @property
    def sources(self) -> str:
        """The names of their files, or the first of many."""
        first, *others = dict.fromkeys(curve.source or "a probe" for curve in self.curves)
        if len(others) > 1:
            return f"{first} and {len(others)} more files"
        return " and ".join([first, *others])

    @cached_property
    def links(self) -> float:
        """How many links a host has, by its bandwidth and how that grows with its ranks.

        It is infinite if every rank that was added brought one.
        """
        if self.curves[0].layout.hosts == 1:
            return math.inf
        by_ranks = sorted((c.layout.per_host, 1 / c.byte_s) for c in self._like("all_reduce"))
        (fewest, first_rate), (most, rate) = by_ranks[0], by_ranks[-1]
        count = math.ceil(rate / _FASTEST_LINK_BYTES_PER_S)
        if most > fewest and round(rate / first_rate) > 1:
            count = max(count, round(fewest * rate / first_rate))
        return math.inf if count >= most > 1 else min(count, most)

    def link(self, ranks_per_host: int, inside_is_free: bool = True) -> Link:
        """The link on which the nearest curve's smallest and largest calls take as long."""
        curve = min(
            self._like("all_reduce"),
            key=lambda c: (_doublings(c.layout.per_host, ranks_per_host), -c.layout.hosts),
        )
        smallest = curve.payload_bytes[0]
        hops = curve.load(smallest).hops
        if curve.layout.hosts == 1:
            return Link(8 / curve.byte_s, curve.hop_s)
        between = traffic(curve.transport, curve.kind, smallest, curve.layout).hops
        rate = 8 / curve.byte_s / min(self.links, curve.layout.per_host)
        latency_s = curve.hop_s * (hops / between if inside_is_free else 1)
        return Link(rate, latency_s, None, int(min(self.links, ranks_per_host, 999)))

    def estimate(self, kind: str, call: Traffic, layout: Layout, sharing: float) -> Estimate:
        """The mean of what each curve says, in which the nearest count by far the most."""
        each = [self._carry(curve, kind, call, layout, sharing) for curve in self._like(kind)]
        weights = [1 / (estimate.reach + 1e-6) ** 2 for estimate in each]
        mean = Estimate(*(fmean(values, weights) for values in zip(*each, strict=True)))
        # The range covers curves that are equally near and disagree.
        mean_s, totals_s = mean.wire_s + mean.wait_s, [e.wire_s + e.wait_s for e in each]
        spread_s = math.sqrt(fmean([(total_s - mean_s) ** 2 for total_s in totals_s], weights))
        return mean._replace(
            reach=min(estimate.reach for estimate in each),
            least_s=min(mean.least_s, max(mean_s - spread_s, min(totals_s))),
            most_s=max(mean.most_s, mean_s + spread_s),
        )

    def caveats(self) -> list[str]:
        """Sentences on the sizes that were not measured, and on curves that disagree."""
        curves, found = self._like("all_reduce"), []
        if (smallest := min(curve.payload_bytes[0] for curve in curves)) > 2**16:
            found.append(
                f"The measured sizes start at {format_bytes(smallest)}, so smaller messages may be "
                "far quicker than shown: run nccl-tests with -b 8."
            )
        if all(curve.shortfall > 1 for curve in curves):
            largest = max(curve.payload_bytes[-1] for curve in curves)
            found.append(
                f"The measured sizes end at {format_bytes(largest)}, too early to show the "
                "bandwidth, so larger messages may be far quicker than shown: run nccl-tests with "
                "-e 1G."
            )
        whole = [curve for curve in curves if curve.shortfall == 1]
        for one, other in permutations(whole, 2):
            if one.layout.per_host >= other.layout.per_host and one.byte_s > 2 * other.byte_s:
                found.append(
                    f"{other.source} shows {one.byte_s / other.byte_s:.2g} times the bandwidth of "
                    f"{one.source}, and they are averaged as one cluster. To compare two "
                    "clusters, predict for each in turn."
                )
                break
        return found

    def _carry(
        self, curve: Curve, kind: str, call: Traffic, layout: Layout, sharing: float
    ) -> Estimate:
        load, is_across = Load.of(call, layout), layout.hosts > 1
        senders = sharing * layout.per_host
        # The curve is read at the payload that put as many bytes on each link.
        carried = load.bytes
        if is_across:
            carried *= sharing * min(self.links, curve.layout.per_host) / min(self.links, senders)
        payload = carried / curve.load(1).bytes
        wire_s, growth = carried * curve.byte_s, load.hops / curve.load(payload).hops
        excess_s, worst_s = curve.excess_s(payload)
        # The excess may be paid once or at every hop, so the geometric mean of the two is taken.
        # A small group escapes it at some size by changing to a ring, and a large one cannot.
        excess_s += (worst_s if growth > 1 else excess_s) * (math.sqrt(growth) - 1)
        total_s = max(wire_s + load.waiting_s(wire_s, curve.hop_s) + excess_s, wire_s / 2)
        wire_s = min(wire_s, total_s)
        beyond = curve.doublings_beyond(payload)
        reach = beyond + (kind != curve.kind) + _doublings(layout.hosts, curve.layout.hosts)
        reach += _doublings(layout.per_host, curve.layout.per_host)
        factors = self._wire_factors(curve.kind, senders) if is_across else [1.0]
        least_s, most_s = (total_s + wire_s * (pick(factors) - 1) for pick in (min, max))
        if payload < curve.payload_bytes[0]:  # All that is known is that no byte goes faster.
            least_s /= 2**beyond
        elif beyond:  # The bandwidth may still have been rising, and is no less than it was.
            least_s /= min(2**beyond, curve.shortfall)
            slowest_s = curve.seconds[-1] / curve.load(curve.payload_bytes[-1]).bytes
            most_s = max(most_s, carried * slowest_s)
        if kind != curve.kind:
            # An all-reduce does the job of any other with twice the bytes and hops, and a library
            # may tune one of them and not the other.
            least_s, most_s = min(least_s, (wire_s + total_s) / 2), max(most_s, 2 * total_s)
        return Estimate(wire_s, total_s - wire_s, reach, least_s, most_s)

    def _wire_factors(self, kind: str, senders: float) -> list[float]:
        """Factors on the time on the wire, if a host's senders share links or each have one.

        Both are 1 if curves with as few and as many ranks on a host show which it is.
        """
        measured = [curve.layout.per_host for curve in self.curves if curve.kind == kind]
        nearest = min(max(senders, min(measured)), max(measured))
        assumed = min(self.links, senders) / min(self.links, nearest)
        return [assumed, assumed * nearest / senders]
