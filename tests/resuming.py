"""Runs that stop half-way, written with the names of commit 9300084 alone.

With that commit on the path, `python tests/resuming.py FILE` wrote `files/resumed-1.pt.gz`: each
rank's checkpoint, and the results of the steps that followed it. The file is never made again.
"""

import copy
import gzip
import sys

import torch
import torch.distributed as dist
from torch import nn

import aggbench
from aggbench import Aggregation, Codec, training

RANKS, STOP, END = 3, 5, 11
LAYOUTS = {"packed": {}, "layer": {"by_layer": True}, "bucketed": {"bucket_mb": 0.0003}}


class Owing(Aggregation):
    """State of both kinds: shaped like the data, and the bucket's own."""

    def _agg(self, data, op, denom=None):
        state = self.bucket.state
        owed = state.setdefault("owed", torch.zeros_like(data)).add_(data)
        state["history"] = {"calls": [*state.get("history", {"calls": []})["calls"], 1]}
        sent = owed * (len(state["history"]["calls"]) + self.bucket.step) / 30
        owed -= sent
        dist.all_reduce(sent, group=self.group)
        return sent


class Halved(aggbench.SparsifiedAggregation):
    def _agg(self, data, op, denom=None):
        return super()._agg(data / 2, op, denom)


class Rounded(Codec):
    def encode(self, data, state):
        state["calls"] = state.get("calls", 0) + 1
        noise = torch.rand(data.shape, generator=torch.Generator().manual_seed(state.seed))
        return (data * state["calls"] + noise).floor().short(), torch.tensor(state["calls"])

    def decode(self, message, like):
        return message[0] / message[1]


class Pair(Aggregation):
    def __init__(self, first="topk:ratio=0.2", second="powersgd"):
        self.first, self.second = aggbench.create(first), aggbench.create(second)

    def _agg(self, data, op, denom=None):
        return self.first._agg(data.clone(), op) + self.second._agg(2 * data, op)


class Listed(Aggregation):
    """Format 1 kept the state of these children under the names of their classes."""

    def __init__(self):
        self.children = [aggbench.create("powersgd"), {"own": Owing()}]

    def _agg(self, data, op, denom=None):
        return self.children[0]._agg(data.clone(), op) + self.children[1]["own"]._agg(data, op)


class Around(Aggregation):
    def __init__(self, inner, target="grads"):
        self.held, self.target = [aggbench.create(inner)], target

    def _agg(self, data, op, denom=None):
        return self.held[0]._agg(data, op)


SPECS = [
    *("allreduce", "fp16", "bf16:error_feedback=true", "threshold:magnitude=1"),
    *("topk:ratio=0.1", "topk:ratio=0.05,momentum=0.5,warmup=7", "topk:error_feedback=false"),
    *("randomk:ratio=0.2", "randomk:ratio=0.2,error_feedback=false"),
    *("qsgd", "qsgd:bits=2,error_feedback=true", "sign", "sign:vote=true"),
    *("powersgd", "powersgd:rank=2,reuse_query=false,error_feedback=false"),
    *(
        "gossip:topology=star",
        "gossip:topology=random,rounds=2",
        "pushsum:topology=[[1,2],[2],[0]]",
    ),
    *("choco", "choco:codec=qsgd", "choco:codec=powersgd", "choco:codec=(randomk:ratio=0.3)"),
    *("localsgd:period=2", "localsgd:period=3,inner=(topk:ratio=0.2)", "diloco:period=2"),
    *("diloco:period=3,inner=powersgd", "diloco:period=2,inner=(qsgd:bits=4)"),
]
CASES = {spec: lambda spec=spec: aggbench.create(spec) for spec in SPECS} | {
    "a subclass": Owing,
    "a subclass of a built-in": lambda: Halved(ratio=0.1),
    "a codec": lambda: aggbench.create(Rounded),
    "children in attributes": Pair,
    "children in containers": Listed,
    "grandchildren": lambda: Pair(Pair(), "sign"),
    "a parent in a built-in": lambda: type(aggbench.create("diloco"))(2, Pair()),
    "a built-in parent in a list": lambda: Around("diloco:period=1,inner=powersgd", "weights"),
}


def linear():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 9), nn.Linear(9, 2, bias=False))


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def explicit(rank, case, layout, saved):
    strategy, model, results = CASES[case](), linear(), []
    grads = strategy.target != "weights"
    aggregate = (strategy.agg_grad if grads else strategy.agg_model)(**LAYOUTS[layout])
    if saved:
        strategy.load_state_dict(saved)
    for step in range(STOP if saved else 0, END):
        if step == STOP:
            saved, results = strategy.state_dict(), []
        generator = torch.Generator().manual_seed(100 * step + rank)
        for parameter in model.parameters():
            value = torch.randn(parameter.shape, generator=generator)
            setattr(parameter, "grad" if grads else "data", value)
        aggregate(model)
        results.append(flat(p.grad if grads else p for p in model.parameters()))
    return saved, torch.stack(results)


def trained(rank, case, way, saved):
    model = forward = linear()
    strategy, optimizer = CASES[case](), torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    if way == "hook":
        forward = nn.parallel.DistributedDataParallel(model)
        training.attach(forward, strategy, bucket_mb=LAYOUTS["bucketed"]["bucket_mb"])
        parts = [model, optimizer, strategy]
    else:
        optimizer = training.AggregatingOptimizer(optimizer, model, strategy)
        parts = [model, optimizer]
    for part, state in zip(parts, saved or (), strict=False):
        part.load_state_dict(state)
    for step in range(STOP if saved else 0, END):
        if step == STOP:
            saved = copy.deepcopy([part.state_dict() for part in parts])
        inputs = torch.randn(4, 7, generator=torch.Generator().manual_seed(100 * step + rank))
        optimizer.zero_grad()
        (forward(inputs) - inputs[:, :2]).square().mean().backward()
        optimizer.step()
    return saved, flat(model.parameters())


RUNS = [
    *((case, "packed") for case in CASES),
    *((case, ("layer", "bucketed")[index % 2]) for index, case in enumerate(CASES)),
    *((case, "hook") for case in ("topk:ratio=0.1", "powersgd", "children in attributes")),
    *((case, "wrapper") for case in ("sign", "choco", "diloco:period=3,inner=powersgd")),
]


def run(rank, case, way, saved=None):
    """The checkpoint at `STOP`, and what follows it. With `saved`, it starts from there."""
    return (explicit if way in LAYOUTS else trained)(rank, case, way, saved)


def run_all(rank):
    return {key: run(rank, *key) for key in RUNS}


if __name__ == "__main__":
    with gzip.open(sys.argv[1], "wb") as file:
        torch.save(aggbench.launch(run_all, RANKS), file)
