"""Ranks that import the three frameworks once."""

import os
from datetime import timedelta

import pytest
import torch.distributed as dist

from aggbench import comm
from aggbench.launcher.pool import Pool


def in_a_new_group(rank, size, work, store_path):
    """The frameworks train on all ranks, so the default group is made anew for each test."""
    from tests.slow.integrations import reference, runs

    if dist.is_initialized():
        dist.destroy_process_group()
    if rank < size:
        os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        store, timeout = dist.FileStore(store_path), timedelta(seconds=60)
        dist.init_process_group("aggbench", None, timeout, size, rank, store)
        work(runs, reference)
        comm.barrier()


@pytest.fixture(scope="package")
def on(tmp_path_factory):
    """`on(n, work)` runs `work(runs, reference)` on up to four ranks, which import those once."""
    pools = []

    def run(size, work):
        if not pools or not pools[-1].alive:
            pools.append(Pool(4, "shm", 120, threads=1))
        pools[-1].run(in_a_new_group, size, work, str(tmp_path_factory.mktemp("store") / "file"))

    yield run
    for pool in pools:
        pool.kill()
