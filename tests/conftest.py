"""Real process groups, started once and shared by the tests."""

import functools
from datetime import timedelta

import pytest
import torch.distributed as dist
from hypothesis import settings

from aggbench.comm.pool import Pool

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

TIMEOUT_S = 40


def switch_to_stock_gloo(rank):
    store = dist.PrefixStore("stock", dist.distributed_c10d._get_default_store())
    size = dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    timeout = timedelta(seconds=TIMEOUT_S)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n, fn, *args, backend=…)` runs `fn(rank, *args)`. `stock` is torch's own gloo."""
    pools = {}

    def run(size, function, *args, backend="shm"):
        if (size, backend) not in pools or not pools[size, backend].alive:
            pool = Pool(size, "gloo" if backend == "stock" else backend, TIMEOUT_S, threads=1)
            if backend == "stock":
                pool.run(switch_to_stock_gloo)
            pools[size, backend] = pool
        return pools[size, backend].run(function, *args)

    yield run
    for pool in pools.values():
        pool.kill()


@pytest.fixture(params=["shm-2", "shm-3", "gloo-3", "stock-2", "stock-3"])
def everywhere(request, ranks):
    """Runs a function on each backend, with two ranks and with three."""
    backend, size = request.param.split("-")
    run = functools.partial(ranks, int(size), backend=backend)
    run.backend, run.size = backend, int(size)
    return run
