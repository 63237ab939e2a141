"""A collective's measured times, and the link that lies behind them."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from functools import cached_property
from statistics import median
from typing import Any, NamedTuple

from aggbench.errors import InputError, choose, number_in, whole_number
from aggbench.network.algorithms import ALGORITHMS, Traffic, traffic
from aggbench.network.layout import Layout
from aggbench.network.trace import KINDS

_MOST_SIZES = 4096
_TINY_BYTES = 64
_MOST_RANKS, _MOST_BYTES = 2**20, 10**14
# NCCL's own tuning table has 1 µs for a hop within a host, and 5 µs for one between hosts.
_INSIDE_HOP = 0.2
# A call shows a link's bandwidth if it has the bytes at which nccl-tests' own example ends, or if
# its bytes take far longer than a change of protocol does.
_ENOUGH_BYTES, _ENOUGH_S = 2**27, 0.01


class Load(NamedTuple):
    """A call's bytes and latencies at the level that bounds it: between its hosts, if several."""

    bytes: float
    hops: float
    call: Traffic

    @classmethod
    def of(cls, call: Traffic, layout: Layout) -> "Load":
        if layout.hosts == 1:
            return cls(call.inside, call.inside_hops, call)
        return cls(max(call.up, call.down), call.hops + _INSIDE_HOP * call.inside_hops, call)

    def waiting_s(self, wire_s: float, hop_s: float) -> float:
        return self.hops * hop_s - self.call.hidden_s(wire_s, self.hops * hop_s)


@dataclass(frozen=True)
class Curve:
    """The times of one kind of call on one group, for two or more payloads of rising size.

    `source` is the name of the file that they came from.
    """

    kind: str
    layout: Layout
    transport: str
    payload_bytes: tuple[int, ...]
    seconds: tuple[float, ...]
    source: str = ""

    def load(self, payload_bytes: float) -> Load:
        return Load.of(traffic(self.transport, self.kind, payload_bytes, self.layout), self.layout)

    @cached_property
    def shortfall(self) -> float:
        """The factor by which its largest call is too small to show the bandwidth, or else 1."""
        more_s = max(self.seconds[-1] - min(self.seconds), 1e-9)
        largest = max(self.payload_bytes[-1], self.load(self.payload_bytes[-1]).bytes)
        factors = _ENOUGH_BYTES / largest, _ENOUGH_S / more_s
        return max(factors) if min(factors) > 1 else 1

    @cached_property
    def _line(self) -> tuple[float, float]:
        """The seconds for a byte and for a hop that explain the smallest and the largest sizes."""
        sizes, times = self.payload_bytes, self.seconds
        # A curve that ends early may end on a plateau or in a jump, so its last slope is no guide.
        lower = max(0, bisect_right(sizes, sizes[-1] / 4) - 1) if self.shortfall == 1 else 0
        first, some, most = (self.load(sizes[i]) for i in (0, lower, -1))
        first_s = median(times[: max(1, bisect_right(sizes, _TINY_BYTES))])
        byte_s, slowest_s = 0.0, times[-1] / most.bytes
        for _ in range(12):  # Each of the two is a correction to the other.
            hop_s = max(0, first_s - first.bytes * byte_s) / first.hops
            early_s, late_s = (load.waiting_s(load.bytes * byte_s, hop_s) for load in (some, most))
            slope = (times[-1] - late_s - times[lower] + early_s) / (most.bytes - some.bytes)
            # Noise must not make the link slower than it was seen to be, or endlessly fast.
            byte_s = min(max(slope, slowest_s / 10), slowest_s)
        return byte_s, hop_s

    @property
    def byte_s(self) -> float:
        return self._line[0]

    @property
    def hop_s(self) -> float:
        return self._line[1]

    def straight_s(self, payload_bytes: float) -> float:
        """The time by bandwidth and latency alone."""
        load = self.load(payload_bytes)
        return load.bytes * self.byte_s + load.waiting_s(load.bytes * self.byte_s, self.hop_s)

    @cached_property
    def _excesses_s(self) -> list[float]:
        points = zip(self.payload_bytes, self.seconds, strict=True)
        return [seconds - self.straight_s(size) for size, seconds in points]

    def excess_s(self, payload_bytes: float) -> tuple[float, float]:
        """What a payload takes beyond `straight_s`, and the most that any up to its size took.

        It comes of changes of protocol, and of pipelines that take time to fill.
        """
        sizes, excesses = self.payload_bytes, self._excesses_s
        after = bisect_left(sizes, payload_bytes)
        if after in (0, len(sizes)):
            excess_s = excesses[-1 if after else 0]
        else:
            low, high = sizes[after - 1], sizes[after]
            share = (payload_bytes - low) / (high - low)
            excess_s = (1 - share) * excesses[after - 1] + share * excesses[after]
        return excess_s, max(0, excess_s, *excesses[:after])

    def doublings_beyond(self, payload_bytes: float) -> float:
        """How far a payload lies outside the sizes measured. A curve is flat below a kilobyte."""
        size = max(payload_bytes, 1024)
        return math.log2(max(1, size / self.payload_bytes[-1], self.payload_bytes[0] / size))

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            **dict(zip(("ranks", "hosts", "ranks_per_host"), astuple(self.layout), strict=True)),
            "transport": self.transport,
            "payload_bytes": list(self.payload_bytes),
            "seconds": list(self.seconds),
            "source": self.source,
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Curve":
        """It raises `InputError` for anything that could not have been measured."""
        try:
            ranks, hosts, here = (
                whole_number(name, saved[name], 1) for name in ("ranks", "hosts", "ranks_per_host")
            )
            sizes = tuple(whole_number("a payload", size, 1) for size in saved["payload_bytes"])
            times = tuple(number_in("a time", each, "[1e-9, 1e6]") for each in saved["seconds"])
            kind = choose("collective", str(saved["kind"]), {*KINDS} - {"barrier", "recv"})
            transport = choose("transport", str(saved["transport"]), ALGORITHMS)
            source = str(saved.get("source", ""))
        except KeyError as error:
            raise InputError(f"a measured curve has no {error}") from None
        except TypeError:
            raise InputError("a measured curve must have lists of payloads and seconds") from None
        if not max(2, hosts + here - 1) <= ranks <= min(hosts * here, _MOST_RANKS):
            raise InputError(f"{ranks} ranks cannot have been on {hosts} hosts of {here}")
        if not 2 <= len(sizes) == len(times) <= _MOST_SIZES or [*sizes] != sorted({*sizes}):
            raise InputError(f"a curve needs a time for each of 2 to {_MOST_SIZES} rising payloads")
        if sizes[-1] > _MOST_BYTES:
            raise InputError(f"a curve's payloads may have at most {_MOST_BYTES:,} bytes")
        return cls(kind, Layout(ranks, hosts, here), transport, sizes, times, source)
