"""Stragglers in a user's own program. A busy machine only adds time, so the bounds are lower."""

import time

import torch

import aggbench
from aggbench.backend import hosts
from aggbench.network import Cluster


def test_a_straggler_is_as_slow_in_each_step_as_its_seed_says():
    def work(rank):
        optimizer, times = torch.optim.SGD([torch.ones(1)]), []
        optimizer.step()
        for _ in range(3):
            start = time.time()
            time.sleep(0.02)
            optimizer.step()
            times.append(time.time() - start)
        return times, hosts.of_ranks(None)

    cluster = Cluster(stragglers=2, seed=5)
    results = aggbench.launch(work, 2, ranks_per_host=2, stragglers="200%", straggler_seed=5)
    for rank, (times, found) in enumerate(results):
        assert found == [0, 0]
        for step, seconds in enumerate(times, 1):
            assert seconds > 0.999 * 0.02 * cluster.slowdown(rank, step)
