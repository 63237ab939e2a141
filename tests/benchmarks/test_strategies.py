"""Every built-in strategy's step, to follow from commit to commit with --benchmark-compare."""

import pytest

from aggbench.aggregators.registry import BUILT_IN


@pytest.mark.benchmark(group="a step on resnet18")
@pytest.mark.parametrize("name", BUILT_IN)
def test_step(aggbench_benchmark, name):
    assert aggbench_benchmark(name, "resnet18", iters=15)["wire_bytes"] > 0
