import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

from aggbench import comm, stats
from aggbench.backend import meter
from aggbench.units import format_seconds
from tests.benchmarks.race import race, stock_gloo

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("kind", [float, torch.tensor], ids=["numbers", "tensors"])
def test_a_dict_of_scalars(ranks, versus, kind):
    def work(rank):
        scalars, gloo = {f"loss{i}": kind(i + rank / 2) for i in range(20)}, stock_gloo()

        def one_by_one():
            totals = {key: torch.as_tensor(value).clone() for key, value in scalars.items()}
            for total in totals.values():
                dist.all_reduce(total, group=gloo)
            return totals

        at_once = partial(comm.all_reduce, scalars, group=gloo)
        assert at_once() == one_by_one()
        return race([at_once, one_by_one], lambda _: None, 15, 40)

    what = "numbers" if kind is float else "tensors"
    versus(f"all_reduce of 20 {what} on gloo; 20 calls", *ranks(2, work)[0], times_faster=10)


def test_collectives_in_a_compute(ranks, figure):
    def work(rank):
        precision = stats.Precision()
        precision.update(torch.rand(64, 1000), torch.arange(64))
        with meter.recording() as counted:
            precision.compute()
        return counted.operations.total()

    count = ranks(4, work)[0]
    figure(
        "collectives in Precision.compute, 4 ranks; kinds of reduction",
        str(count),
        "1",
        count,
        most=1,
    )


def test_kmeans(ranks, figure):
    def work(rank):
        features = torch.randn(50_000, 128, generator=torch.Generator().manual_seed(rank))
        stats.kmeans(features, 1000, 1)
        with torch.profiler.profile() as profile:
            start = time.perf_counter()
            stats.kmeans(features, 1000)
            elapsed = time.perf_counter() - start
        products = [event for event in profile.key_averages() if event.key == "aten::mm"]
        return products[0].cpu_time_total / 1e6, elapsed

    product, whole = ranks(2, work)[0]
    times = map(format_seconds, (product, whole))
    figure("matrix product in k-means; all of it", *times, product / whole, least=0.5)
