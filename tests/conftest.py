"""Real process groups, started once and shared by the tests."""

import functools
import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from hypothesis import settings

from aggbench.launcher.pool import Pool
from aggbench.launcher.server import PRELOAD

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

TIMEOUT_S = 40

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def keep_to_own_cores():
    """A rank that waits yields its core. Another worker's ranks would keep it for milliseconds."""
    if "PYTEST_XDIST_WORKER" in os.environ and hasattr(os, "sched_setaffinity"):
        worker, workers = os.environ["PYTEST_XDIST_WORKER"], os.environ["PYTEST_XDIST_WORKER_COUNT"]
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: int(workers)] or cores)


def pytest_configure():
    keep_to_own_cores()
    # Each new rank would spend seconds on these. Ranks under a launcher still import their own.
    PRELOAD.extend(["torch._dynamo", "aggbench.bench.check.suite", "aggbench.bench.train.loop"])
    PRELOAD.extend(["aggbench.bench.measure", "pytest", "hypothesis", "scipy.fft"])


def switch_to_stock_gloo(rank):
    store = dist.PrefixStore("stock", dist.distributed_c10d._get_default_store())
    size = dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    timeout = timedelta(seconds=TIMEOUT_S)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)


@pytest.fixture(scope="session")
def pools():
    """`pools(n, backend)` is a live group. The backend `stock` is torch's own gloo."""
    started = {}

    def pool_of(size, backend="shm"):
        if (size, backend) not in started or not started[size, backend].alive:
            pool = Pool(size, "gloo" if backend == "stock" else backend, TIMEOUT_S, threads=1)
            if backend == "stock":
                pool.run(switch_to_stock_gloo)
            started[size, backend] = pool
        return started[size, backend]

    yield pool_of
    for pool in started.values():
        pool.kill()


@pytest.fixture(scope="session")
def ranks(pools):
    """`ranks(n, fn, *args, backend=…)` runs `fn(rank, *args)` on each rank."""
    return lambda size, function, *args, backend="shm": pools(size, backend).run(function, *args)


@pytest.fixture(params=["shm-2", "shm-3", "gloo-2", "stock-3"])
def everywhere(request, ranks):
    """Runs a function on each backend, with two ranks and with three."""
    backend, size = request.param.split("-")
    run = functools.partial(ranks, int(size), backend=backend)
    run.backend, run.size = backend, int(size)
    return run


@pytest.fixture
def torchrun():
    """Runs a script on two ranks or more, on loopback, and gives what it printed."""

    def run(script, *arguments, ranks=2):
        options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        command = [sys.executable, "-m", "torch.distributed.run", *options, script, *arguments]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
