"""From timings to samples."""

import statistics
from types import SimpleNamespace

import pytest

from aggbench.backend.meter import Meter
from aggbench.bench import summary
from aggbench.bench.timing import Timing
from aggbench.network import Cluster
from aggbench.network.trace import Call


@pytest.mark.parametrize("sizes", [[1, 1, 50, 1, 1], [1, 1, 1, 1, 50], [50, 1, 1, 1]])
def test_bytes_with_no_cycle_leave_two_samples_whose_median_is_the_mean(sizes):
    calls = [(Call("all_reduce", size, (0, 1)),) for size in sizes]
    timing = Timing([*map(float, sizes)], None, None, Meter(), calls, [0, 0], 1, 1, 0, 1.0)
    samples = summary._samples([timing.elapsed_s], summary._span([*zip(calls)], timing))
    assert len(samples) == 2
    assert statistics.median(samples) == pytest.approx(statistics.fmean(sizes))


@pytest.mark.parametrize(
    ("link", "blocked_s", "warns"),
    [("8mbit", 1.05, False), ("8mbit", 1.3, True), ("local", 1.3, False)],
)
def test_time_that_the_links_do_not_explain_is_warned_of(link, blocked_s, warns):
    """The call takes a second on the link."""
    calls = [(Call("all_reduce", 10**6, (0, 1)),)]
    timing = Timing([blocked_s + 0.5], [blocked_s], 0, Meter(), calls, [0, 1], 1, 1, 0, 1.0)
    case = SimpleNamespace(world_size=2, cluster=Cluster.parse(link))
    assert bool(summary.summarize([timing, timing], case)["warning"]) == warns
