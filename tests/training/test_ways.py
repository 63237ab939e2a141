"""What holds for the explicit call, the DDP hook and the optimizer alike."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import aggbench
from aggbench.training import AggregatingOptimizer
from tests.aggregators.test_base import Mean
from tests.aggregators.test_driver import DELAYED
from tests.training.loops import WAYS, Loop, flat, network, one_process

each_way = pytest.mark.parametrize("way", WAYS)


@each_way
def test_exact_strategies_match_one_process_on_the_joined_batch(everywhere, way):
    def work(rank):
        expected = one_process(range(4), range(dist.get_world_size()))
        for spec in ("allreduce", Mean):
            assert_close(Loop(way, spec).run(range(4)), expected)

    everywhere(work)


@each_way
@pytest.mark.parametrize("spec", ["allreduce", "topk:ratio=0.1", "fp16", "partition"])
def test_all_ranks_skip_the_same_steps_and_the_scale_leaves_no_trace(ranks, way, spec):
    def work(rank):
        scaler = torch.amp.GradScaler("cpu", init_scale=64, growth_interval=1)
        scaled, plain = Loop(way, spec, scaler=scaler), Loop(way, spec)
        assert_close(scaled.run(range(3)), plain.run(range(3)), atol=1e-5, rtol=0)
        before = flat(scaled.model)
        scaled.step(3, math.inf if rank == 1 else 1)
        assert torch.equal(flat(scaled.model), before)
        assert scaler.get_scale() == 64 * 8 / 2
        after = scaled.run([4])
        assert after.isfinite().all()
        assert not torch.equal(after, before)

    ranks(3, work)


CASES = [
    (way, spec)
    for way in WAYS
    for spec in ("topk:ratio=0.1", "powersgd", "qsgd:bits=2", "allreduce", "fp16", DELAYED)
]
CASES += [
    ("optimizer", spec) for spec in ("gossip:topology=star", "diloco:period=3,inner=sign", "choco")
]


def train_all(rank, folder, resume):
    results = []
    for index, (way, spec) in enumerate(CASES):
        path, model = folder / f"{index}-{rank}.pt", network(seed=9 * resume)
        saved = torch.load(path, weights_only=True) if resume else None
        if saved:
            model.load_state_dict(saved["model"])
        loop = Loop(way, spec, model)
        parts = {"optimizer": loop.optimizer}
        if not isinstance(loop.optimizer, AggregatingOptimizer):
            parts["strategy"] = loop.strategy
        if saved:
            for name, part in parts.items():
                part.load_state_dict(saved[name])
        else:
            loop.run(range(5))
            torch.save(
                {name: p.state_dict() for name, p in (parts | {"model": model}).items()}, path
            )
        results.append(loop.run(range(5, 9)).tolist())
    return results


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_resuming_in_new_processes_is_bit_identical(ranks, tmp_path, backend):
    unbroken = ranks(3, train_all, tmp_path, False, backend=backend)
    for ours, theirs in zip(
        aggbench.launch(train_all, 3, tmp_path, True, backend=backend), unbroken, strict=True
    ):
        assert [case for case, a, b in zip(CASES, ours, theirs, strict=True) if a != b] == []
