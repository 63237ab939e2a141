"""Checkpoints of format 1 keep loading. The files are never made again; a new format adds one."""

import gzip
import io
from pathlib import Path

import pytest
import torch

import aggbench
from aggbench import stats, training, trees
from tests import resuming
from tests.aggregators.models import make, noise, step

SAVED = torch.load(Path(__file__).parent / "files/states-1.pt", weights_only=True)
SHAPES = {"matrix": (6, 5), "bias": (3,)}


def wrapper():
    model = make(SHAPES)
    return training.AggregatingOptimizer(torch.optim.Adam(model.parameters()), model, "topk")


OTHERS = {
    "Average": stats.Average,
    "GeometricAverage": stats.GeometricAverage,
    "VariableAccumulation": lambda: stats.VariableAccumulation(torch.add),
    "TopKAccuracy": stats.TopKAccuracy,
    "PrecisionAtK": stats.PrecisionAtK,
    "RecallAtK": stats.RecallAtK,
    "Precision": stats.Precision,
    "Recall": stats.Recall,
    "AveragePrecision": stats.AveragePrecision,
    "EarlyStopping": lambda: training.EarlyStopping(2),
    "DistributedSamplerWrapper": lambda: training.DistributedSamplerWrapper(range(9)),
    "AggregatingOptimizer": wrapper,
}


def assert_all_is_there(saved, owner):
    now = dict(trees.leaves(owner.state_dict()))
    for path, leaf in trees.leaves(saved):
        assert leaf.equal(now[path]) if torch.is_tensor(leaf) else leaf == now[path], path


@pytest.mark.parametrize("spec", SAVED["strategies"])
def test_a_strategy_opens_whole_and_goes_on(spec):
    saved, strategy, model = SAVED["strategies"][spec], aggbench.create(spec), make(SHAPES)
    strategy.load_state_dict(saved)
    assert_all_is_there(saved, strategy)
    assert step(strategy, model, noise(model, 0), target=strategy.target or "grads").any()


@pytest.mark.parametrize("name", OTHERS)
def test_the_rest_open_whole(name):
    owner = OTHERS[name]()
    owner.load_state_dict(SAVED[name])
    assert_all_is_there(SAVED[name], owner)


@pytest.mark.parametrize("backend", ["shm", "stock"])
def test_released_checkpoints_resume_to_the_steps_that_followed_them(ranks, backend):
    def work(rank):
        packed = (Path(__file__).parent / "files/resumed-1.pt.gz").read_bytes()
        runs = torch.load(io.BytesIO(gzip.decompress(packed)), weights_only=True)[rank]
        assert list(runs) == resuming.RUNS
        errors = {}
        for key, (saved, expected) in runs.items():
            # A 16-bit sum is rounded at each rank on gloo, and once on shared memory.
            if backend == "shm" or key[0][2:4] != "16":
                errors[key] = (resuming.run(rank, *key, saved)[1] - expected).abs().max().item()
        return {key: error for key, error in errors.items() if not error < 1e-4}

    assert ranks(resuming.RANKS, work, backend=backend) == [{}] * resuming.RANKS
