"""Random setups and random sequences of events, against `reference.py`.

`make soak` runs many more seeds. AGGBENCH_SEQUENCES=17:18 runs one again.
"""

import copy
import io
import math
import os
import random
import warnings
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import aggbench
from aggbench.training import AggregatingOptimizer, attach
from tests.sequences import reference

FIRST, STOP = map(int, os.environ.get("AGGBENCH_SEQUENCES", "0:60").split(":"))
SHAPES = [(), (1,), (7,), (5, 6), (40, 3), (2, 3, 2, 2), (300,)]
RATE = 0.125
DELAYED = f"{Path(__file__).parents[2]}/examples/delayed.py:DelayedAllReduce"


class Halves(aggbench.Aggregation):
    """The mean of two strategies, one of which is called on the bucket's level."""

    ops, target = ("avg",), "grads"

    def __init__(self, first, second):
        self.parts = [aggbench.create(first), {"second": aggbench.create(second)}]

    def _agg_bucket(self, bucket, op):
        other = bucket.flat().clone()
        yield from self.parts[1]["second"]._agg_async(other, op)
        return (self.parts[0]._agg(bucket.flat(), op) + other) / 2


def draw_for_gradients(choice, depth, delayed=True):
    """A spec, and a function that makes its reference."""
    kinds = ["exact", "topk", "topk", "threshold"] + ["delayed"] * delayed
    kind = choice.choice(kinds + ["partition", "halves"] * 2 * depth)
    decay, momentum = choice.choice([1, 1, 0.5]), choice.choice([0, 0, 0.5])
    if kind == "topk":
        ratio = choice.choice([0.1, 0.4])
        choose = partial(reference.largest, ratio=ratio)
        spec = f"topk:ratio={ratio},decay={decay},momentum={momentum}"
        return spec, partial(reference.Sparse, choose, decay, momentum)
    if kind == "threshold":
        spec = f"threshold:magnitude=0.9,decay={decay}"
        return spec, partial(reference.Sparse, lambda rows: rows.abs() > 0.9, decay)
    if kind in ("exact", "delayed"):
        return ("allreduce", reference.Exact) if kind == "exact" else (DELAYED, reference.Delayed)
    parts = [draw_for_gradients(choice, depth - 1, delayed) for _ in range(2)]
    if kind == "partition":
        return partition(choice, *parts)
    (one, first), (other, second) = parts
    spec = f"{__name__}:Halves:first=({one}),second=({other})"
    return spec, lambda: reference.Halves(first(), second())


def draw_for_weights(choice, depth):
    kind = choice.choice(
        ["gossip", "choco", "localsgd", "diloco", "diloco"] + ["partition"] * depth
    )
    period = choice.choice([2, 3])
    if kind == "partition":
        return partition(choice, *(draw_for_weights(choice, depth - 1) for _ in range(2)))
    if kind == "diloco":
        spec, inner = draw_for_gradients(choice, 0, delayed=False)
        return f"diloco:period={period},inner=({spec})", lambda: reference.DiLoCo(period, inner())
    return {
        "gossip": ("gossip:topology=star", reference.Gossip),
        "choco": (
            "choco:codec=(topk:ratio=0.4),step_size=0.5,topology=star",
            partial(reference.Choco, 0.4, 0.5),
        ),
        "localsgd": (f"localsgd:period={period}", partial(reference.LocalSGD, period)),
    }[kind]


def partition(choice, matched, rest):
    match = choice.choice(["p0", "p1|p3", "p0|p1"])
    spec = f"partition:match={match},matched=({matched[0]}),rest=({rest[0]})"
    return spec, lambda: reference.Partition(match, matched[1](), rest[1]())


class Model(nn.Module):
    """Its gradients are the tensors that it is given."""

    def __init__(self, weights):
        super().__init__()
        for name, weight in weights.items():
            self.register_parameter(name, nn.Parameter(weight.clone()))

    def forward(self, gradients):
        start = torch.zeros((), requires_grad=True)
        return sum(((getattr(self, name) * g).sum() for name, g in gradients.items()), start)


class SkippingSGD(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad.nan_to_num_(0, 0, 0)
        super().step()


class Setup:
    def __init__(self, choice):
        self.dtype = choice.choice([torch.float32, torch.float64])
        self.shapes = {f"p{i}": choice.choice(SHAPES) for i in range(choice.randint(2, 5))}
        self.transposed = {name for name in self.shapes if choice.random() < 0.3}
        self.target = choice.choice(["grads", "weights"])
        draw = draw_for_gradients if self.target == "grads" else draw_for_weights
        self.spec, self.make_reference = draw(choice, 2)
        ways = ["explicit", "wrapper", "two wrappers"] + ["hook"] * 2 * (self.target == "grads")
        self.way, names = choice.choice(ways), list(self.shapes)
        self.owned = [names[::2], names[1::2]] if self.way == "two wrappers" else [names]
        self.limit = choice.choice([256, 2**20] + [0, math.inf] * (self.way != "hook"))
        self.members = choice.choice([(0, 1, 2), (0, 1, 2), (0, 2), (1, 2)])
        self.as_views = choice.random() < 0.5

    def layout(self):
        special = {0: {"by_layer": True}, math.inf: {}}
        return special.get(self.limit, {"bucket_mb": self.limit / 2**20})


class Run:
    """One rank's training objects."""

    def __init__(self, setup, group, weights, frozen):
        self.setup, self.model = setup, Model(weights)
        self.freeze(frozen)
        self.strategies = [aggbench.create(setup.spec, group=group) for _ in setup.owned]
        parameters = [[getattr(self.model, name) for name in names] for names in setup.owned]
        self.optimizers = [SkippingSGD(each, RATE) for each in parameters]
        self.forward, self.stateful = self.model, self.strategies
        if setup.way == "hook":
            options = {"find_unused_parameters": True, "gradient_as_bucket_view": setup.as_views}
            self.forward = DistributedDataParallel(
                self.model, process_group=group, bucket_cap_mb=0.0004, **options
            )
            attach(self.forward, self.strategies[0], **setup.layout())
        elif setup.way != "explicit":
            self.stateful = self.optimizers = [
                AggregatingOptimizer(each, self.model, agg, target=setup.target, **setup.layout())
                for each, agg in zip(self.optimizers, self.strategies, strict=True)
            ]

    def freeze(self, frozen):
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name not in frozen)

    def step(self, batches):
        self.model.zero_grad()
        for index, gradients in enumerate(batches):
            if self.setup.way == "hook":
                self.forward.require_backward_grad_sync = index == len(batches) - 1
            self.forward(gradients).backward()
        explicit = self.setup.target if self.setup.way == "explicit" else None
        if explicit == "grads":
            self.strategies[0].agg_grad(**self.setup.layout())(self.model)
        for optimizer in self.optimizers:
            optimizer.step()
        if explicit == "weights":
            self.strategies[0].agg_model(**self.setup.layout())(self.model)

    def resumed(self, group, frozen):
        torch.save(
            [self.model.state_dict(), *(s.state_dict() for s in self.stateful)],
            file := io.BytesIO(),
        )
        weights, *states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        run = Run(self.setup, group, weights, frozen)
        for stateful, state in zip(run.stateful, states, strict=True):
            stateful.load_state_dict(state)
        return run


@cache
def group_of(members, world):
    return None if len(members) == 3 else dist.new_group(list(members))


def play(seed, rank):
    choice, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    setup = Setup(choice)
    group, size = group_of(setup.members, dist.group.WORLD), len(setup.members)
    if rank not in setup.members:
        return
    rank, names, frozen, events = setup.members.index(rank), list(setup.shapes), set(), []

    def draw(name, rows=size):
        count = math.prod(setup.shapes[name])
        return torch.randn(rows, count, generator=generator, dtype=setup.dtype).expand(size, count)

    def mine(name, rows):
        own = rows[rank].view(setup.shapes[name])
        is_transposed = name in setup.transposed and own.dim() > 1
        return own.mT.contiguous().mT if is_transposed else own

    def draw_batch(overflows):
        """For each name, the ranks' gradients and which ranks have one."""
        batch = {}
        for name in [name for name in names if name not in frozen]:
            share = 1 if name == min({*names} - frozen) else choice.choice([1, 1, 1, 0.5, 0])
            rows, used = draw(name), [choice.random() < share for _ in range(size)]
            if overflows and not batch:
                rows[choice.randrange(size), 0] = math.inf
            batch[name] = rows * torch.tensor(used)[:, None], used
        return batch

    weights = {name: draw(name, 1).clone() for name in names}
    frozen |= {*choice.sample(names, choice.choice([0, 1]))}
    run = Run(setup, group, {name: mine(name, weights[name]) for name in names}, frozen)
    references = [
        reference.Aggregator(setup.make_reference(), each, setup.limit) for each in setup.owned
    ]
    for _ in range(24):
        event = choice.choice(["step"] * 6 + ["overflow", "freeze", "resume", "copy", "replace"])
        events.append(event)
        if event == "freeze":
            frozen = {*choice.sample(names, choice.randrange(len(names)))}
            run.freeze(frozen)
        if event == "resume" or (setup.way == "hook" and event == "freeze"):
            run = run.resumed(group, frozen)
            fresh = True
        elif event == "copy" and setup.way != "hook" and group is None:
            run, fresh = copy.deepcopy(run), True
        elif event == "replace" and "step" in events and not fresh:
            new = {name: draw(name, 1).clone() for name in choice.sample(names, 2)}
            run.model.load_state_dict({n: mine(n, rows) for n, rows in new.items()}, strict=False)
            weights |= new
            for expected in references:
                expected.strategy.replace(new)
        elif event in ("step", "overflow"):
            batches = [draw_batch(event == "overflow") for _ in range(choice.choice([1, 1, 2]))]
            run.step([{n: mine(n, g) for n, (g, used) in b.items() if used[rank]} for b in batches])
            present = [n for n in batches[0] if any(any(batch[n][1]) for batch in batches)]
            gradients = {name: sum(batch[name][0] for batch in batches) for name in present}
            planned = {n: weights[n] for n in batches[0]} if setup.way == "hook" else None
            for expected in references if setup.target == "grads" else ():
                expected(gradients, planned=planned)
            for name, rows in gradients.items():
                weights[name] = weights[name] - RATE * rows.nan_to_num(0, 0, 0)
            for expected in references if setup.target == "weights" else ():
                expected(weights, frozen)
            fresh = False
        # All ranks go on after a difference, so that none is left waiting.
        for name, ours in run.model.named_parameters():
            if not torch.allclose(ours, mine(name, weights[name]), 1e-4, 1e-4):
                yield f"seed {seed}: {name} after {events}, with {vars(setup)}"


def play_all(rank, seeds):
    first_failures = {}
    for seed in seeds:
        with warnings.catch_warnings(action="ignore"), suppress(reference.TieError):
            for failure in play(seed, rank):
                first_failures.setdefault(seed, failure)
    return [*first_failures.values()]


@pytest.mark.parametrize("start", range(FIRST, STOP, 20))
def test_any_sequence_gives_the_reference_s_weights(ranks, start):
    seeds = range(start, min(STOP, start + 20))
    backend = ["shm", "stock", "gloo", "shm"][start // 20 % 4]
    assert ranks(3, play_all, seeds, backend=backend) == [[]] * 3
