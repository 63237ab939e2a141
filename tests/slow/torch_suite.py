"""Runs PyTorch's `distributed_test` on the backend, and writes each test's outcome as JSON.

    python torch_suite.py TRANSPORT OUTPUT [PATTERN]

It has a process of its own, since importing that suite changes torch's global settings.
"""

import importlib.util
import inspect
import json
import multiprocessing
import os
import re
import sys
import unittest
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal import common_distributed

from aggbench.backend import group
from aggbench.backend.shm import lockstep, reducers, rings

SUITE = "torch.testing._internal.distributed.distributed_test"
NEEDS_GPUS = re.compile(r"@(skip_if_no_gpu|skip_if_lt_x_gpu|nccl_skip_if_lt_x_gpu)")


def load(selected_as):
    """The suite's class, with the tests that it enables for a stock backend, on ours.

    Its decorators read the backend's name on import, and its tests read it when they run.
    """
    os.environ["BACKEND"] = selected_as
    spec = importlib.util.find_spec(SUITE)
    module = sys.modules[SUITE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.BACKEND = os.environ["BACKEND"] = group.NAME

    class Suite(module.TestDistBackend, module.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            module.INIT_METHOD = os.environ["INIT_METHOD"]
            # Spawned ranks would spend seconds of each test on importing torch.
            self._start_processes(multiprocessing.get_context("fork").Process)

    return Suite


def outcome(suite, name):
    """`passed`, `skipped`, or a traceback."""
    test = getattr(suite, name)
    if getattr(test, "__unittest_skip__", False) or NEEDS_GPUS.search(inspect.getsource(test)):
        return "skipped"
    suite(name).run(result := unittest.TestResult())
    problems = [traceback for _, traceback in result.errors + result.failures]
    return "\n".join(problems) or ("skipped" if result.skipped else "passed")


def monitored_barrier(group=None, timeout=None, wait_all_ranks=False):
    """torch's function, without its test of the backend's name."""
    if group != dist.GroupMember.NON_GROUP_MEMBER:
        (group or dist.group.WORLD).monitored_barrier(timeout, wait_all_ranks)


def outcome_by_any_way(suite, name):
    found = outcome(suite, name)
    if "monitored_barrier is only implemented for GLOO" not in found:
        return found
    with mock.patch.object(dist, "monitored_barrier", monitored_barrier):
        return f"refused by name; by the group's method, {outcome(suite, name)}"


def main(transport, output, pattern=""):
    group.preference = transport
    os.environ.update(WORLD_SIZE="3", GLOO_SOCKET_IFNAME="lo", INIT_METHOD="file://")
    torch.set_num_threads(1)
    # Loaded once here, the kernels and the compiler are not loaded again by each test's ranks.
    importlib.import_module("torch._dynamo")
    for kernel in (lockstep.all_reduce, lockstep.exchange, lockstep.reduce_scatter, rings.move):
        assert kernel.compiled
    reducers.reducer(torch.float32, "sum")
    # Its subgroups are ranks 1 and 2, though it asks for a larger world.
    common_distributed.skip_if_small_worldsize = lambda test: test
    outcomes = {}
    # Only under MPI's name does it enable all-to-all on CPUs.
    for selected_as in ("gloo", "mpi"):
        suite = load(selected_as)
        for name in unittest.defaultTestLoader.getTestCaseNames(suite):
            if re.search(pattern, name) and outcomes.get(name, "skipped") == "skipped":
                outcomes[name] = outcome_by_any_way(suite, name)
    Path(output).write_text(json.dumps(outcomes, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
