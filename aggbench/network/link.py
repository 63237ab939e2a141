"""A link, as users write it."""

import math
import re
from dataclasses import dataclass

from aggbench import units
from aggbench.errors import InputError, fold

LOCAL = "local"

_RATE = re.compile(rf"({units.NUMBER})\s*([kmgt]i?)?\s*(\S*)", re.IGNORECASE)
_BITS = re.compile(r"(?i:bits?(/s(ec)?|ps)?)|bps|b/s")
_BYTES = re.compile(r"(?i:bytes?(/s(ec)?|ps)?)|Bps|B/s")


def _parse_rate(text: str) -> float:
    match = _RATE.fullmatch(text.strip())
    number, prefix, unit = match.groups("") if match else ("", "", "?")
    if not re.fullmatch(r"(b|bits?|bytes?)?(/s(ec)?|ps)?", unit, re.IGNORECASE):
        raise InputError(
            f"cannot read the bandwidth {text!r}: write it like 1gbit, 100mbit,5ms or 125MB/s"
        )
    scale = (1024 if len(prefix) == 2 else 1000) ** " kmgt".index(prefix[:1].lower() or " ")
    # Someone who types `mb/s` has not used the case of the b to say anything.
    careless = unit == "b/s" and prefix.islower() and prefix not in ("k", "ki")
    if _BITS.fullmatch(unit) and not careless:
        return float(number) * scale
    if _BYTES.fullmatch(unit):
        return 8 * float(number) * scale
    raise InputError(
        f"the bandwidth {text!r} could be in bits or in bytes a second: write "
        f"{number}{prefix.lower()}bit, or {number}{prefix.capitalize()}B/s for 8 times as much"
    )


@dataclass(frozen=True)
class Link:
    """A full-duplex link. `bits_per_s` is what is left for data, and `latency_s` is one way."""

    bits_per_s: float
    latency_s: float = 0.0

    @classmethod
    def parse(cls, text: str | None) -> "Link | None":
        """`1gbit` or `100mbit,5ms`. None stands for `local`, which is no link at all."""
        if text is not None and not isinstance(text, str):
            raise InputError(f"a link is text such as '1gbit' or '100mbit,5ms', not {text!r}")
        if text is None or fold(text) == LOCAL:
            return None
        rate, comma, latency = text.partition(",")
        if latency[:1].isdigit() and rate.strip().isdigit():
            raise InputError(f"cannot read the link {text!r}: write a number like 2.5 or 1000")
        link = cls(_parse_rate(rate), units.parse_seconds(latency) if comma else 0.0)
        if not 1e3 <= link.bits_per_s <= 1e15 or link.latency_s > 60:
            raise InputError(
                f"the link {text!r} is out of range: give 1kbit to 1000tbit, and at most 60s"
            )
        return link

    def __str__(self) -> str:
        """The spelling that result files use."""
        power = min(4, int(math.log10(self.bits_per_s)) // 3)
        rate = f"{self.bits_per_s / 1000**power:.10g}{' kmgt'[power].strip()}bit"
        return f"{rate},{self.latency_s * 1e3:.10g}ms" if self.latency_s else rate

    def in_words(self) -> str:
        latency = f" and {self.latency_s * 1e3:.3g} ms" if self.latency_s else ""
        return units.format_rate(self.bits_per_s) + latency

    def seconds(self, load: "Load") -> float:
        return 8 * load.bytes / self.bits_per_s + load.hops * self.latency_s


@dataclass(frozen=True)
class Load:
    """The bytes that cross the busiest link in one direction, and the latencies that add up."""

    bytes: float = 0.0
    hops: float = 0.0

    def __add__(self, other: "Load") -> "Load":
        return Load(self.bytes + other.bytes, self.hops + other.hops)

    def __mul__(self, count: float) -> "Load":
        return Load(self.bytes * count, self.hops * count)
