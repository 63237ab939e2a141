"""From all ranks' timings to the keys of a result."""

import statistics
from collections import Counter, defaultdict
from typing import Any

from aggbench.backend import meter
from aggbench.bench.timing import Timing

_ROOTED = ("broadcast", "reduce", "gather", "scatter")


def _operations(counted: meter.Meter, timing: Timing) -> list[dict[str, Any]]:
    """Calls per step. Sizes that vary from step to step are pooled with those near them."""
    pools: defaultdict[object, Counter[int]] = defaultdict(Counter)
    for (kind, size, peers), count in counted.operations.items():
        pools[kind, peers, size if count >= timing.periods else -size.bit_length()][size] += count
    operations = []
    for (kind, peers, _), sizes in pools.items():  # type: ignore[misc]
        mean = sum(size * count for size, count in sizes.items()) / sizes.total()
        per_step = sizes.total() / timing.steps
        operations.append(
            {"kind": kind, "bytes": _whole(mean), "peers": peers, "count": _whole(per_step)}
        )
    return operations


def _whole(number: float) -> float:
    return int(number) if number == int(number) else number


def _split(timings: list[Timing], median_s: float) -> dict[str, Any]:
    """The rank that computes longest sets the pace, and the others' wait for it is not traffic."""
    working = [
        [max(0.0, e - b) for e, b in zip(t.elapsed_s, t.blocked_s or (), strict=True)]
        for t in timings
    ]
    compute_s = statistics.median(max(sample) for sample in zip(*working, strict=True))
    decoding = [min(compute_s, t.decode_s) for t in timings if t.decode_s is not None]
    return {
        "compute_s": compute_s,
        "decode_s": max(decoding, default=None),
        "comm_s": median_s - compute_s,
    }


def summarize(timings: list[Timing]) -> dict[str, Any]:
    """The result keys from all ranks' timings."""
    samples = [max(sample) for sample in zip(*(t.elapsed_s for t in timings), strict=True)]
    result: dict[str, Any] = {"samples_s": samples, "median_s": statistics.median(samples)}
    pace_s = max(timing.yardstick_s for timing in timings)
    result["launches"] = [{"samples": len(samples), "yardstick_s": pace_s}]
    meters = [timing.counted for timing in timings if timing.counted is not None]
    if len(meters) < len(timings):
        return result
    if all(timing.blocked_s is not None for timing in timings):
        result |= _split(timings, result["median_s"])
    busiest, steps = max(meters, key=lambda m: (m.wire_bytes, m.payload_bytes)), timings[0].steps
    totals = ("send_rounds", "payload_bytes", "wire_bytes")
    result |= {key: _whole(getattr(busiest, key) / steps) for key in totals}
    operations = [o for o in _operations(busiest, timings[0]) if o["kind"] not in _ROOTED]
    everyones = [_operations(each, timings[0]) for each in meters]
    for kind in _ROOTED:
        # One end of such a call hands nothing over, and yet its link carries all of it.
        calls = ([o for o in each if o["kind"] == kind] for each in everyones)
        operations += max(calls, key=lambda some: sum(o["bytes"] * o["count"] for o in some))
    return result | {"operations": operations}
