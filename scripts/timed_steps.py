"""A rank's program: probe the network that it is on, and time strategies' steps there.

    torchrun ... scripts/timed_steps.py BACKEND SPEC ...

`aggbench run` would also measure their errors, which takes minutes over a slow link.
"""

import json
import sys
import time
from statistics import median

import torch

import aggbench
from aggbench import comm
from aggbench.bench import probe
from aggbench.bench.workloads import Workload
from aggbench.network import Cluster

WARMUP, STEPS = 2, 5


def step_s(spec: str) -> float:
    """The median step of the slowest rank, on random gradients of the shapes of `mlp`."""
    model = torch.nn.ParameterList(map(torch.zeros, Workload.of_model("mlp", 1).stand_ins))
    aggregate, samples = aggbench.create(spec).agg_grad(), []
    for _ in range(WARMUP + STEPS):
        for parameter in model:
            parameter.grad = torch.randn_like(parameter)
        comm.barrier()
        start = time.perf_counter()
        aggregate(model)
        samples.append(time.perf_counter() - start)
    return median(comm.all_reduce(samples[WARMUP:], "max"))


if __name__ == "__main__":
    aggbench.init(backend=sys.argv[1])
    torch.manual_seed(rank := comm.rank())
    found = probe.measure(rank, Cluster(), False).summary(Cluster())
    found["steps_s"] = {spec: step_s(spec) for spec in sys.argv[2:]}
    if rank == 0:
        print(json.dumps(found, indent=2))
