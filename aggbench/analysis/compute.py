"""A strategy's compute time on other ranks, or on a GPU, from the times that were measured."""

import statistics
from collections.abc import Callable

from aggbench.analysis.costs import Time
from aggbench.analysis.flows import Traffic
from aggbench.analysis.measured import Measured
from aggbench.analysis.rows import Row
from aggbench.errors import InputError

# How far a time may be off, as factors: from one run to the next, when scaled up from a sample,
# when the ranks shared cores, and when it is estimated for a GPU.
BETWEEN_RUNS, _SAMPLED, _OVERSUBSCRIBED, _ESTIMATED = 1.15, 1.35, 2, 3
# What is added or taken away for other ranks may be off by this share of itself.
_EXTRAPOLATED = 0.5

_DECODING_SHARE = 0.5
_YARDSTICK_BYTES = 3 * 2**23
# A few kernels are launched around each call, however small its tensors are.
_LAUNCHES_S = 50e-6


def _unstretched_s(row: Row, key: str) -> float:
    """A measured time, without the wait for emulated stragglers."""
    cluster = row.emulated_on
    return float(row[key] / (cluster.slowest(row["world_size"], row["period"]) if cluster else 1))


def carried(runs: list[Measured], decoded_in: Callable[[Measured], float], there: Traffic) -> Time:
    """A strategy's compute time in the job that makes the calls `there`.

    One part is shared by a host's ranks, and another is in proportion to the bytes decoded.
    `runs` come nearest first, and `decoded_in` gives the bytes that one of them decoded.
    """
    base, row = runs[0], runs[0].row
    compute_s, decoded = _unstretched_s(row, "compute_s"), decoded_in(base)
    decode_s = _DECODING_SHARE * compute_s
    decode_s = decode_s if row["decode_s"] is None else _unstretched_s(row, "decode_s")
    slope = decode_s / decoded if decoded else 0
    for other in [run for run in runs[1:] if run.host_size == base.host_size][:1]:
        more, more_s = (
            decoded_in(other) - decoded,
            _unstretched_s(other.row, "compute_s") - compute_s,
        )
        if abs(more) > decoded / 5 and more_s / more > 0:
            slope = more_s / more
    # Every rank copies the whole model to its host's shards and back, however many share it.
    copies_s = 2 * (row["copy_s"] or 0) / row["period"] * base.is_hierarchical
    had_copies, has_copies = base.host_size > 1, there.host_size > 1
    shared_s = max(0, compute_s - slope * decoded - copies_s * had_copies) * base.shares_work
    changes_s = [
        slope * (there.decoded_bytes - decoded),
        shared_s * (base.host_size / there.host_size - 1),
        copies_s * (has_copies - had_copies),
    ]
    seconds = max(0, compute_s + sum(changes_s))
    doubt_s = _EXTRAPOLATED * sum(map(abs, changes_s))
    noise = BETWEEN_RUNS * (_SAMPLED if row["sample"] else 1)
    time = Time(seconds, max(seconds * (1 - _EXTRAPOLATED), seconds - doubt_s), seconds + doubt_s)
    return time.widened(1 / noise / (_OVERSUBSCRIBED if row["oversubscribed"] else 1), noise)


def copy_seconds(run: Measured) -> float:
    """The time of one pass that reads and writes the model, on the machine of the run."""
    row = run.row
    if row["copy_s"]:
        return float(row["copy_s"])
    if not row["launches"]:
        raise InputError(
            f"the case {row['spec']} has no measure of its machine's memory to estimate a GPU's "
            "time from: run it again, or use --compute-scale"
        )
    # The yardstick's passes stay in the cache, for which the time of its small ops makes up.
    yardstick_s = statistics.median(launch["yardstick_s"] for launch in row["launches"])
    return float(yardstick_s * run.row.model_bytes / _YARDSTICK_BYTES)


def on_gpu(on_cpu: Time, run: Measured, there: Traffic, bytes_per_s: float) -> Time:
    """An estimate: as many passes over memory as on the CPU, at the bandwidth of a GPU."""
    passes = on_cpu * (1 / copy_seconds(run))
    calls = sum(flow.times for flow in there.flows)
    launches_s = min(on_cpu.seconds, _LAUNCHES_S * calls)
    time = passes * (2 * run.row.model_bytes / bytes_per_s) + Time(1, 1, 1) * launches_s
    # The estimate's own doubt is far larger than that of the time which it came from.
    low_s, high_s = time.seconds / _ESTIMATED, time.seconds * _ESTIMATED
    return Time(time.seconds, min(low_s, time.low_s), max(high_s, time.high_s))
