"""From all ranks' timings to the keys of a result."""

import math
import statistics
from collections import Counter, defaultdict
from typing import Any, Protocol

from aggbench.analysis import flows
from aggbench.backend import meter
from aggbench.bench import tracing
from aggbench.bench.timing import Timing
from aggbench.network import Cluster
from aggbench.network.replay import replay
from aggbench.network.trace import ROOTED

_COVERED = 0.05
_MACHINE_SHARE = 0.1


class Case(Protocol):
    """Where a case of `run` or of `train` ran."""

    @property
    def world_size(self) -> int: ...

    @property
    def cluster(self) -> Cluster | None: ...


def _operations(counted: meter.Meter, timing: Timing) -> list[dict[str, Any]]:
    """Calls per step. Sizes that vary from step to step are pooled with those near them."""
    pools: defaultdict[object, Counter[int]] = defaultdict(Counter)
    for (kind, size, peers), count in counted.operations.items():
        is_steady = count >= len(timing.calls)
        pools[kind, peers, size if is_steady else -size.bit_length()][size] += count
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


def _split(timings: list[Timing], span: float, median_s: float) -> dict[str, Any]:
    """The rank that computes longest sets the pace, and the others' wait for it is not traffic."""
    working = [
        [max(0.0, e - b) for e, b in zip(t.elapsed_s, t.blocked_s or (), strict=True)]
        for t in timings
    ]
    compute_s = statistics.median(_samples(working, span))
    decoding = [min(compute_s, t.decode_s) for t in timings if t.decode_s is not None]
    return {
        "compute_s": compute_s,
        "decode_s": max(decoding, default=None),
        "pipelined_s": min(compute_s, max(t.counted.pipelined_s / t.steps for t in timings)),
        "comm_s": median_s - compute_s,
    }


def _samples(ranks_seconds: list[list[float]], span: float) -> list[float]:
    """The slowest rank's seconds in each period, averaged over `span` periods at a time."""
    slowest = [max(period) for period in zip(*ranks_seconds, strict=True)]
    # In halves, since two samples may share the middle period.
    return tracing.means([seconds for seconds in slowest for _ in range(2)], round(2 * span))


def _span(periods: list[tracing.Period], timing: Timing) -> float:
    """The periods in a sample, so that the median sample has the mean bytes.

    Where the bytes follow no cycle that leaves two samples, whose median is their mean.
    """
    sizes = tracing.means([tracing.bytes_in(period) for period in periods], timing.cycle)
    if math.isclose(statistics.median(sizes), statistics.fmean(sizes), rel_tol=_COVERED):
        return timing.cycle
    return len(timing.elapsed_s) / 2


def _machine_warning(split: dict[str, Any], links_s: float, cluster: Cluster) -> str | None:
    """A call ends no sooner than it really does, so a small machine can outlast the links."""
    excess_s = split.get("comm_s", 0) - links_s
    if cluster.between is None or excess_s <= _MACHINE_SHARE * split["median_s"]:
        return None
    return (
        f"on {cluster.in_words()}, over {_MACHINE_SHARE:.0%} of the emulated step is this "
        "machine's own time to communicate or to wait for a core. A prediction leaves that out"
    )


def _traced(
    periods: list[tracing.Period], timing: Timing, case: Case, split: dict[str, Any]
) -> dict[str, Any]:
    if (trace := tracing.trace_of(periods, timing.steps, timing.hosts)) is None:
        return {}
    ranks_per_host = timing.hosts.count(0)
    found: dict[str, Any] = {"trace": trace.to_json(), "host_link_bytes": None}
    in_order = [rank // ranks_per_host for rank in range(case.world_size)]
    if timing.hosts == in_order and in_order[-1] > 0:
        cluster = case.cluster or Cluster(ranks_per_host=ranks_per_host)
        replayed = replay(trace, cluster)
        found["host_link_bytes"] = _whole(round(replayed.host_link_bytes, 3))
        traffic = flows.Traffic(tuple(flows.of_trace(trace, 1)), case.world_size)
        hidden_s = traffic.hidden_s(cluster, None, split.get("pipelined_s", 0))
        found["warning"] = _machine_warning(split, replayed.seconds - hidden_s, cluster)
    return found


def summarize(timings: list[Timing], case: Case) -> dict[str, Any]:
    """The result keys from all ranks' timings."""
    first, meters = timings[0], [timing.counted for timing in timings]
    periods = list(zip(*(timing.calls for timing in timings), strict=True))
    span = _span(periods, first)
    samples = _samples([timing.elapsed_s for timing in timings], span)
    result: dict[str, Any] = {"samples_s": samples, "median_s": statistics.median(samples)}
    pace_s = max(timing.yardstick_s for timing in timings)
    result["launches"] = [{"samples": len(samples), "yardstick_s": pace_s}]
    result |= {"sample_steps": math.ceil(span * first.period), "delay": first.delay}
    if way := next(filter(None, (each.unseen for each in meters)), None):
        return result | {"unseen": way}
    if all(timing.blocked_s is not None for timing in timings):
        result |= _split(timings, span, result["median_s"])
    busiest = max(meters, key=lambda m: (m.wire_bytes, m.payload_bytes))
    totals = ["send_rounds", "payload_bytes", "wire_bytes"]
    totals += ["deferred_bytes", "deferred_steps"] * bool(first.delay)
    result |= {key: _whole(getattr(busiest, key) / first.steps) for key in totals}
    operations = [o for o in _operations(busiest, first) if o["kind"] not in ROOTED]
    everyones = [_operations(each, first) for each in meters]
    for kind in ROOTED:
        # One end of such a call hands nothing over, and yet its link carries all of it.
        calls = ([o for o in each if o["kind"] == kind] for each in everyones)
        operations += max(calls, key=lambda some: sum(o["bytes"] * o["count"] for o in some))
    return result | {"operations": operations} | _traced(periods, first, case, result)
