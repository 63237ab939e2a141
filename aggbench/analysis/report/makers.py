"""The charts that there are, in the order of the page."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from aggbench.analysis.compare.entries import Entry
from aggbench.analysis.report import charts, learning
from aggbench.analysis.report.panels import Axis, Panel
from aggbench.analysis.rows import Row, rows_of
from aggbench.analysis.sources import Source


@dataclass(frozen=True)
class Maker:
    """`needs` says what to run if the files give it no panel."""

    heading: str
    caption: str
    needs: str
    panels: Callable[[list[Source]], Iterator[Panel]]


def drawable(sources: list[Source]) -> list[Row]:
    """Those that succeeded, with a time that covers their traffic. Of like cases, the last."""
    rows = (row for source in sources for row in rows_of(source.document) if row.ok)
    rows = (row for row in rows if not row.escaped_the_link)
    keyed = {(Entry([r]).key(), r.is_training and r["seed"], r.is_recording): r for r in rows}
    return list(keyed.values())


def _of_rows(
    panels: Callable[[list[Row]], Iterator[Panel]],
) -> Callable[[list[Source]], Iterator[Panel]]:
    return lambda sources: panels(drawable(sources))


MAKERS = {
    "winner": Maker(
        "What reaches the target soonest",
        "Predicted, not measured, with the speed against allreduce. A tie goes to the simpler "
        "strategy. Every number of hosts is assumed to need the steps that were measured.",
        "aggbench advise, or train on two ranks or more",
        learning.winners,
    ),
    "loss-steps": Maker(
        "Loss against steps",
        "Each strategy at its best rate. A band spans the seeds.",
        "aggbench train or advise",
        partial(learning.losses, "step", Axis("steps", is_log=False)),
    ),
    "time": Maker(
        "Time to aggregate",
        "The median on the slowest rank. The whisker spans the middle half of the samples.",
        "aggbench run",
        _of_rows(charts.times),
    ),
    "error": Maker(
        "Error against bytes",
        "Lower and further left is better. A sweep is one curve. Exact results are drawn at 1e-7.",
        "aggbench run with two strategies or more",
        _of_rows(charts.errors),
    ),
    "bandwidth": Maker(
        "Step time against bandwidth",
        "Dashed lines are predicted, with their ranges as bands, and solid marks were measured on "
        "an emulated link. A ring marks the predicted break-even against allreduce, and the legend "
        "gives its bandwidth.",
        "aggbench run on two ranks or more",
        _of_rows(charts.bandwidths),
    ),
    "size": Maker(
        "Throughput against message size",
        "Uncompressed bytes over the time of a step.",
        "aggbench run --size 4KiB..64MiB",
        _of_rows(charts.sizes),
    ),
    "ranks": Maker(
        "Throughput against ranks",
        "One rank's uncompressed bytes over the time of a step.",
        "aggbench run with more than one --world-size",
        _of_rows(charts.ranks),
    ),
    "loss-time": Maker(
        "Loss against time",
        "From the first evaluation after the start. A band spans the seeds.",
        "aggbench train",
        partial(learning.losses, "seconds", Axis("training time", "s")),
    ),
    "loss-bytes": Maker(
        "Loss against bytes",
        "What the busiest rank, or emulated host, has sent so far. A band spans the seeds.",
        "aggbench train",
        partial(learning.losses, "wire_bytes", Axis("sent", "B")),
    ),
    "sweep": Maker(
        "Final loss against an option",
        "After equal steps, with each value at its best rate. A band spans the seeds.",
        "aggbench train with several --lr, or a --strategy such as 'topk:ratio=[0.01,0.1]'",
        learning.sweeps,
    ),
    "recorded-time": Maker(
        "Recorded time per step",
        "The median of a whole training step on rank 0. Its pale part is the wait for aggregation.",
        "training.record",
        _of_rows(charts.recorded_steps),
    ),
    "recorded-loss": Maker(
        "Recorded loss against time",
        "Rank 0's training loss. A point is the mean of the steps since the one before.",
        "training.record with a loss",
        _of_rows(charts.recorded_losses),
    ),
    "consensus": Maker(
        "Disagreement against gossip rounds",
        "With no training between the rounds. Anything below 1e-4 is drawn at that.",
        "aggbench run --strategy gossip",
        _of_rows(charts.consensus),
    ),
}
