"""From timings to samples."""

import statistics

import pytest

from aggbench.backend.meter import Meter
from aggbench.bench import summary
from aggbench.bench.timing import Timing
from aggbench.network.trace import Call


@pytest.mark.parametrize("sizes", [[1, 1, 50, 1, 1], [1, 1, 1, 1, 50], [50, 1, 1, 1]])
def test_bytes_with_no_cycle_leave_two_samples_whose_median_is_the_mean(sizes):
    calls = [(Call("all_reduce", size, (0, 1)),) for size in sizes]
    timing = Timing([*map(float, sizes)], None, None, Meter(), calls, [0, 0], 1, 1, 0, 1.0)
    samples = summary._samples([timing.elapsed_s], summary._span([*zip(calls)], timing))
    assert len(samples) == 2
    assert statistics.median(samples) == pytest.approx(statistics.fmean(sizes))
