"""The checks of `check_network.py` against times that others published."""

import csv
from pathlib import Path
from statistics import median

from aggbench.analysis import text
from aggbench.network import Cluster, Layout, Link, call_cost
from aggbench.units import format_rate, format_seconds

Report = tuple[list[text.Table | str], bool]

_FOLDER = Path(__file__).parents[1] / "results" / "reference" / "network" / "published"
_GIB = 2**30
_MODEL_BYTES = 123_386_880


def _cluster(names: list[str]) -> Cluster:
    return Cluster.parse(network=[_FOLDER / f"{name}.json" for name in names])


def _compare(known: list[str], others: list[str], only: int | None = None) -> list[float]:
    """The count, the median and worst factors, the share inside the range, and its widest."""
    cluster, factors, inside, widths = _cluster(known), [], 0, []
    for curve in _cluster(others).curves:
        for size, seconds in zip(curve.payload_bytes, curve.seconds, strict=True):
            if only in (None, size):
                cost = call_cost(cluster, curve.kind, size, curve.layout)
                factors.append(max(seconds / cost.seconds, cost.seconds / seconds))
                inside += cost.low <= seconds / cost.seconds <= cost.high
                widths.append(cost.high / cost.low)
    return [len(factors), median(factors), max(factors), inside / len(factors), max(widths)]


def logs() -> Report:
    """Each log's all-reduce, predicted from other logs of the same cluster."""
    larger = ["polaris-8x4", "polaris-256x4", "polaris-540x4"]
    cases = [
        (["polaris-2x4"], larger, None),
        (["polaris-256x4"], ["polaris-540x4"], None),
        (["h100-10x1", "h100-10x4"], ["h100-10x8"], _GIB),
        *((["polaris-2x4"], [name], None) for name in larger),
        (["h100-10x1", "h100-10x4"], ["h100-10x8"], None),
        (["h100-10x4"], ["h100-10x8"], _GIB),
        (["h100-10x1"], ["h100-10x8"], _GIB),
    ]
    found, rows = [_compare(*case) for case in cases], []
    for (known, others, _), (count, middle, worst, inside, width) in zip(cases, found, strict=True):
        names = [", ".join(name.partition("-")[2] for name in each) for each in (known, others)]
        figures = [f"{count}", f"{middle:.2f}", f"{worst:.2f}", f"{inside:.0%}", f"{width:.1f}"]
        rows.append([known[0].partition("-")[0], *names, *figures])
    header = ["cluster", "from", "to", "sizes", "median", "worst", "in range", "widest range"]
    (_, middle, worst, inside, width), near, ranks, *_ = found
    is_met = middle <= 1.35 and worst <= 3.5 and inside >= 0.8 and width <= 4
    is_met &= near[1] <= 1.15 and ranks[2] <= 1.25
    return [text.Table("Published logs, as factors", header, rows, 3)], is_met


def shaped_ethernet() -> Report:
    """A step is its measured compute time and one all-reduce of the model at the nominal rate."""
    rows = []
    with (_FOLDER / "shaped-ethernet.csv").open(newline="") as file:
        for run in csv.DictReader(file):
            link, real_s = Link(float(run["bits_per_s"])), float(run["step_s"])
            cluster = Cluster(link, transport="nccl")
            cost = call_cost(cluster, "all_reduce", _MODEL_BYTES, Layout(4, 4, 1))
            step_s, low_s, high_s = (
                float(run["compute_s"]) + cost.seconds * factor
                for factor in (1, cost.low, cost.high)
            )
            cells = [format_seconds(real_s), format_seconds(step_s), f"{step_s / real_s - 1:+.0%}"]
            inside = "yes" if low_s <= real_s <= high_s else "no"
            rows.append([run["algorithm"], format_rate(link.bits_per_s), *cells, inside])
    header = ["algorithm", "shaped to", "real", "predicted", "off", "in range"]
    return [text.Table("Published runs on shaped Ethernet", header, rows, 2)], True
