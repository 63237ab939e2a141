"""Timing contenders in turn, in the same processes and on the same values."""

import functools
import time

import torch
import torch.distributed as dist

from aggbench.aggregators.registry import Recipe
from aggbench.bench.cases import Case, Settings
from aggbench.bench.choices import reference_group as stock_gloo
from aggbench.bench.subject import Subject
from aggbench.bench.workloads import Workload

WARM_UP_ROUNDS = 3


@functools.cache
def subject(model):
    """The model with real gradients, as `aggbench run` builds it."""
    place = (dist.get_world_size(), "float32", "cpu", "shm")
    workload = Workload.of_model(model)
    return Subject(
        Case(Recipe.of("allreduce"), workload, "packed", "grads", *place, Settings()), stock_gloo()
    )


def race(steps, refill, rounds, repeats=1, group=None):
    """Each step's seconds in each round. `refill(round)` comes before a step, and is not timed."""
    samples = [[] for _ in steps]
    for index in range(WARM_UP_ROUNDS + rounds):
        for step, times in zip(steps, samples, strict=True):
            fresh = refill(index)
            dist.barrier(group)
            dist.barrier(group)
            start = time.perf_counter()
            for _ in range(repeats):
                step()
            times.append((time.perf_counter() - start) / repeats)
            dist.barrier(group)
            del fresh
    slowest = torch.tensor(samples, dtype=torch.float64)[:, WARM_UP_ROUNDS:]
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.tolist()


def first_results(steps, refill, read):
    """What each step makes of the same input, so that a fast wrong one cannot win."""
    results = []
    for step in steps:
        refill(0)
        step()
        results.append(torch.cat([value.flatten() for value in read()]))
    return results
