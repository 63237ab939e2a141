"""Sizes and times as people write and read them."""

import re

from aggbench.errors import InputError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(ib|i|b)?|b|bytes?)?")
_SWEEP_FACTOR = 4

NUMBER = r"(?:\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})(?:[eE][+-]?\d{1,2})?"
_TIME = re.compile(rf"({NUMBER})\s*(?:([muµμn]?)s(?:ec)?)?")
_TIME_UNITS = {"": 1, "m": 1e3, "u": 1e6, "µ": 1e6, "μ": 1e6, "n": 1e9}


def parse_size(text: str) -> int:
    """Bytes in `4096`, `4k` or `4KiB` (powers of 1024), or `100MB` (powers of 1000)."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise InputError(f"cannot read the size {text!r}: write it like 4096, 4KiB, 1MiB or 100MB")
    number, prefix, suffix = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    size = round(float(number) * (1000 if suffix == "b" else 1024) ** power)
    if size < 1:
        raise InputError(f"the size {text!r} is empty: give at least one element, such as 4KiB")
    return int(size)


def parse_sizes(text: str) -> list[int]:
    """One size, or the sweep `4KiB..64MiB`, which grows fourfold and includes both ends."""
    first, dots, last = text.partition("..")
    if not dots:
        return [parse_size(text)]
    size, end = parse_size(first), parse_size(last)
    if size > end:
        raise InputError(f"the sweep {text!r} runs backwards: write {last}..{first}")
    sizes = []
    while size < end:
        sizes.append(size)
        size *= _SWEEP_FACTOR
    return [*sizes, end]


def parse_seconds(text: str, needs_unit: bool = True) -> float:
    """Seconds in `5ms`, `50us` or `0.2s`."""
    match = _TIME.fullmatch(text.strip().lower())
    if not match or (needs_unit and match[2] is None and float(match[1])):
        raise InputError(f"cannot read the time {text!r}: write it like 5ms, 50us or 0.2s")
    return float(match[1]) / _TIME_UNITS[match[2] or ""]


def parse_duration(text: str) -> float:
    """Seconds in `90`, `150s`, `10min` or `1.5h`."""
    match = re.fullmatch(
        rf"({NUMBER})\s*(?:(s)(?:ec(?:ond)?s?)?|(m)(?:in(?:ute)?s?)?|(h)(?:(?:ou)?rs?)?)?",
        text.strip().lower(),
    )
    if not match:
        raise InputError(f"cannot read the time {text!r}: write it like 150s, 10min or 1h")
    return float(match[1]) * (60 if match[3] else 3600 if match[4] else 1)


def size_name(size: int) -> str:
    """The shortest spelling that `parse_size` reads back as exactly `size`."""
    units = {"GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6, "KiB": 2**10, "kB": 10**3}
    return next((f"{size // n}{unit}" for unit, n in units.items() if size % n == 0), f"{size}B")


def three_digits(value: float) -> str:
    """Three significant digits, or all those before the point."""
    rounded = float(f"{value:.3g}")
    if rounded >= 100:
        return f"{value:,.0f}"
    return f"{rounded:#.3g}" if rounded else "0"


def format_bytes(size: float) -> str:
    """A byte count in decimal units, as network speeds are."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= 0.9995 * scale:
            return f"{three_digits(size / scale)} {unit}"
    return f"{size:.0f} B"


def format_seconds(seconds: float) -> str:
    """A time in the unit that suits it."""
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= 0.9995 * scale:
            return f"{three_digits(seconds / scale)} {unit}"
    return f"{three_digits(seconds * 1e6)} µs"


def format_rate(bits_per_s: float) -> str:
    """A bandwidth, without trailing zeros."""
    scales = (("Tbit/s", 1e12), ("Gbit/s", 1e9), ("Mbit/s", 1e6), ("kbit/s", 1e3))
    unit, scale = next((each for each in scales if bits_per_s >= 0.9995 * each[1]), ("bit/s", 1))
    return f"{float(f'{bits_per_s / scale:.3g}'):,g} {unit}"
