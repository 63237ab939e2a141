"""A link, as users write it."""

import math
import re
from dataclasses import dataclass

from aggbench import units
from aggbench.errors import InputError, choose, fold

LOCAL = "local"

_EXAMPLES = "100mbit,5ms or up=20mbit,down=100mbit,5ms or 200gbit,5us,links=4"
_RATE = re.compile(rf"({units.NUMBER})\s*([kmgt]i?)?\s*(\S*)", re.IGNORECASE)
_BITS = re.compile(r"(?i:bits?(/s(ec)?|ps)?)|bps|b/s")
_BYTES = re.compile(r"(?i:bytes?(/s(ec)?|ps)?)|Bps|B/s")


def parse_rate(text: str) -> float:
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


def _spell_rate(bits_per_s: float) -> str:
    power = min(4, int(math.log10(bits_per_s)) // 3)
    return f"{bits_per_s / 1000**power:.10g}{' kmgt'[power].strip()}bit"


def _split(text: str) -> dict[str, str]:
    """The parts of a link's text by name. The rate and the latency may go by their places."""
    parts, places = {}, ["up", "latency"]
    for part in text.split(","):
        name, equals, value = part.rpartition("=")
        if equals:
            name = choose("part of a link", name, ("up", "down", "latency", "links"))
        else:
            name = next((place for place in places if place not in parts), "latency")
        if name in parts:
            raise InputError(f"the link {text!r} has too many parts: write it like {_EXAMPLES}")
        parts[name] = value.strip()
    if "up" not in parts:
        raise InputError(f"the link {text!r} has no rate up: write it like {_EXAMPLES}")
    return parts


@dataclass(frozen=True)
class Link:
    """A host's full-duplex link, of which it has `count`.

    `bits_per_s` is what is left for data on one of them. It holds in both directions unless
    `down_bits_per_s` is given. `latency_s` is one way.
    """

    bits_per_s: float
    latency_s: float = 0.0
    down_bits_per_s: float | None = None
    count: int = 1

    @classmethod
    def parse(cls, text: str | None) -> "Link | None":
        """Read `1gbit`, `100mbit,5ms`, `up=20mbit,down=100mbit,5ms` or `200gbit,5us,links=4`.

        None stands for `local`, which is no link at all.
        """
        if text is not None and not isinstance(text, str):
            raise InputError(f"a link is text such as '1gbit' or '100mbit,5ms', not {text!r}")
        if text is None or fold(text) == LOCAL:
            return None
        if re.match(r"\s*\d+\s*,\d", text):
            raise InputError(f"cannot read the link {text!r}: write a number like 2.5 or 1000")
        parts = _split(text)
        up = parse_rate(parts["up"])
        down = parse_rate(parts.get("down", parts["up"]))
        latency_s = units.parse_seconds(parts.get("latency", "0"))
        if not 1e3 <= min(up, down) <= max(up, down) <= 1e15 or latency_s > 60:
            raise InputError(
                f"the link {text!r} is out of range: give 1kbit to 1000tbit, and at most 60s"
            )
        count = parts.get("links", "1")
        if not re.fullmatch(r"[1-9][0-9]{0,2}", count):
            raise InputError(f"a host cannot have {count!r} links: give links=1 to links=999")
        return cls(up, latency_s, None if down == up else down, int(count))

    def __str__(self) -> str:
        """The spelling that result files use."""
        parts = [_spell_rate(self.bits_per_s)]
        if self.down_bits_per_s:
            parts = [f"up={parts[0]}", f"down={_spell_rate(self.down_bits_per_s)}"]
        if self.latency_s:
            parts.append(f"{self.latency_s * 1e3:.10g}ms")
        if self.count > 1:
            parts.append(f"links={self.count}")
        return ",".join(parts)

    def in_words(self) -> str:
        words = units.format_rate(self.bits_per_s)
        if self.down_bits_per_s:
            words += f" up, {units.format_rate(self.down_bits_per_s)} down"
        if self.count > 1:
            words = f"{self.count} × {words}"
        return words + (f" and {self.latency_s * 1e3:.3g} ms" if self.latency_s else "")
