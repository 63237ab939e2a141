"""Gossip, push-sum and CHOCO against their mixing matrices."""

import itertools
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import aggbench
from aggbench import DecentralizedAggregation, topology
from aggbench.aggregators.decentralized.pushsum import PushSumAggregation
from aggbench.backend import meter
from aggbench.bench import memory
from aggbench.topology.creation import NAMES
from tests.aggregators.models import LAYOUTS, get, make, near, noise, stacked, step

# Rank 0 sends to all, and the others only onwards: rows do not sum to 1.
UNBALANCED = [[1, 2, 3, 4], [2], [3], [4], [0]]


def mixing(name, index=0):
    return torch.from_numpy(topology.create(name, dist.get_world_size()).matrix(index))


def repeat(strategy, model, start, calls, layout="packed"):
    for _ in range(calls):
        start = step(strategy, model, start, layout, "weights")
    return start


def test_every_layout_and_backend(everywhere):
    def work(rank):
        model = make()
        for name, layout, target in itertools.product(
            ["star", "one-peer"], LAYOUTS, ["grads", "weights"]
        ):
            result = step(
                DecentralizedAggregation(topology=name), model, noise(model, rank), layout, target
            )
            near(result, (mixing(name) @ stacked(model))[rank])

    everywhere(work)


@pytest.mark.parametrize("n", [1, 2, 5, 8])
def test_a_step_is_the_mixing_matrix_times_the_inputs(ranks, n):
    def work(rank):
        for name in NAMES:
            strategy, model = aggbench.create(f"gossip:topology={name},rounds=2"), make()
            for index in range(2):
                matrix = mixing(name, 2 * index + 1) @ mixing(name, 2 * index)
                result = step(strategy, model, noise(model, rank, index), target="weights")
                near(result, (matrix @ stacked(model, index))[rank])

    ranks(n, work)


@pytest.mark.parametrize("backend", ["shm", "stock"])
@pytest.mark.parametrize("op", ["avg", "min", "max"])
def test_large_models_go_in_pieces(ranks, backend, op):
    def work(rank):
        model = make({"a": (300_001,), "b": (5,), "c": (65_531,), "d": (131_072,)})
        result = step(aggbench.create("gossip:topology=star"), model, noise(model, rank), op=op)
        neighbourhood = stacked(model)[mixing("star")[rank] > 0]
        extreme = neighbourhood.amin(0) if op == "min" else neighbourhood.amax(0)
        near(result, (mixing("star") @ stacked(model))[rank] if op == "avg" else extreme)

    ranks(3, work, backend=backend)


def test_a_ring_of_two_gives_the_plain_mean(ranks):
    def work(rank):
        strategy, model = DecentralizedAggregation(rank, [1 - rank, 1 - rank]), make()
        for each in (
            strategy,
            *map(aggbench.create, ["pushsum:topology=ring", "choco:step_size=1"]),
        ):
            near(step(each, model, noise(model, rank), target="weights"), stacked(model).mean(0))

    ranks(2, work)


@pytest.mark.parametrize("graph", ["star", "path"])
def test_the_mean_is_kept_on_irregular_graphs(ranks, graph):
    def work(rank):
        path = [peer for peer in (rank - 1, rank + 1) if 0 <= peer < 5]
        neighbors = path if graph == "path" else [0] if rank else [1, 2, 3, 4]
        model = make()
        return noise(model, rank), repeat(
            DecentralizedAggregation(rank, neighbors), model, noise(model, rank), 3
        )

    before, after = map(torch.stack, zip(*ranks(5, work), strict=True))
    near(after.mean(0), before.mean(0))
    assert after.std(0).mean() < 0.7 * before.std(0).mean()


@pytest.mark.parametrize("name", ["ring", "star", "exponential"])
def test_disagreement_decays_at_the_spectral_gap(ranks, name):
    def work(rank):
        strategy, model = DecentralizedAggregation(topology=name), make(dtype=torch.float64)
        early = repeat(strategy, model, noise(model, rank), 15)
        return early, repeat(strategy, model, early, 10)

    early, late = (torch.stack(side).std(0).norm() for side in zip(*ranks(8, work), strict=True))
    gap = topology.create(name, 8).spectral_gap()
    assert (late / early) ** 0.1 == pytest.approx(1 - gap, rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda rank: {"neighbors": [[1], [0, 2], [0]][rank]}, "not symmetric"),
        (lambda rank: {"neighbors": [[1], [0], []][rank]}, "disconnected"),
        (lambda rank: {"neighbors": [[1, 2], [0], [0, 7]][rank]}, "rank 2 lists the neighbour 7"),
        (lambda rank: {"topology": "star" if rank == 2 else "ring"}, "0 and 2 have different"),
        (lambda rank: {"topology": "lost.txt" if rank else "ring"}, "cannot read lost.txt"),
    ],
)
def test_a_bad_graph_is_an_error_on_every_rank(ranks, options, message):
    def work(rank):
        with pytest.raises(ValueError, match=message):
            DecentralizedAggregation(**options(rank)).agg_model()(make())

    ranks(3, work)


@pytest.mark.parametrize("spec", ["gossip", "pushsum:topology=ring", "choco"])
def test_no_step_after_the_first_waits_for_all_ranks(ranks, spec, tmp_path):
    def work(rank):
        strategy, model = aggbench.create(spec), make()
        strategy.agg_model()(model)
        while rank == 0 and not (tmp_path / "2").exists():
            time.sleep(0.01)
        with meter.recording() as counted:
            strategy.agg_model()(model)
        (tmp_path / str(rank)).touch()
        return {kind for kind, _, _ in counted.operations}

    assert ranks(5, work) == [{"send"}] * 5


def test_extra_memory_does_not_grow_with_the_degree(ranks):
    def work(rank):
        model, strategy = (
            make({"a": (700_000,), "b": (700_000,)}),
            aggbench.create("gossip:topology=complete"),
        )
        aggbench.create("gossip").agg_model()(model)  # Loads the kernels.
        return memory.peak_bytes(lambda: strategy.agg_model()(model))

    assert max(ranks(8, work)) < 1.1 * 4 * 1_400_000


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pushsum_reaches_the_true_mean_on_an_unbalanced_graph(ranks, layout):
    def work(rank):
        strategy, model = PushSumAggregation(UNBALANCED), make()
        near(repeat(strategy, model, noise(model, rank), 50, layout), stacked(model).mean(0), 1e-4)

    assert np.ptp(topology.create(UNBALANCED, 5, directed=True).matrix().sum(1)) > 0.3
    ranks(5, work)


def test_sgd_through_pushsum_reaches_the_true_optimum(ranks):
    def work(rank):
        strategy, model, weights = PushSumAggregation(UNBALANCED), make({"a": (1,)}), torch.zeros(1)
        for index in range(500):
            weights = repeat(strategy, model, weights - 2 / (index + 10) * (weights - 10 * rank), 1)
        return weights.item()

    # Weighting the ranks by the graph's stationary distribution would give 24.
    assert ranks(5, work) == pytest.approx([20] * 5, abs=0.4)


@pytest.mark.parametrize(
    "codec",
    [
        "topk:ratio=0.05",
        "randomk:ratio=0.2",
        "qsgd:bits=2",
        "fp16",
        "powersgd:rank=7",
        "threshold:magnitude=1e-3",
    ],
)
def test_choco_reaches_the_mean(ranks, codec):
    def work(rank):
        strategy, model = (
            aggbench.create(f"choco:codec=({codec}),topology=exponential"),
            make({"a": (20, 12), "b": (9,)}),
        )
        near(repeat(strategy, model, noise(model, rank), 250), stacked(model).mean(0), 1e-2)

    ranks(5, work)


def test_choco_follows_its_algorithm_and_compresses(everywhere):
    def work(rank):
        strategy, model = (
            aggbench.create("choco:codec=(topk:ratio=0.1),topology=star,step_size=0.3"),
            make(),
        )
        estimates = x = stacked(model)
        laplacian = mixing("star") - torch.eye(len(x))
        for index in range(4):
            x = x + stacked(model, index) * bool(index)
            gap = x - estimates
            estimates = estimates + gap * (gap.abs() >= gap.abs().topk(85).values[:, -1:])
            with meter.recording() as counted:
                step(strategy, model, x[rank], target="weights")
            x = x + 0.3 * laplacian @ estimates
            near(get(model, "weights"), x[rank])
        assert counted.wire_bytes < len(x) * 0.25 * 4 * 847

    everywhere(work)


def test_choco_refuses_a_topology_that_changes():
    with pytest.raises(ValueError, match="needs neighbours that stay"):
        aggbench.create("choco:topology=one-peer")._agg_check(4, None)


def test_gossip_leaves_the_program_s_own_messages_alone(everywhere):
    def work(rank):
        model, note = make({"a": (4,)}), torch.full((4,), 100.0 * (rank == 0))
        pending = dist.isend(note, 1) if rank == 0 else None
        near(step(aggbench.create("gossip"), model, noise(model, rank)), stacked(model).mean(0))
        if rank < 2:
            pending.wait() if pending else dist.recv(note, 0)
            assert note.unique().item() == 100

    everywhere(work)


@pytest.mark.parametrize("spec", ["pushsum", "choco"])
def test_weights_that_are_put_right_stay_finite(ranks, spec):
    def work(rank):
        strategy, model = aggbench.create(spec), make()
        for factor in (1, float("inf") if rank else 1, 1):
            result = repeat(strategy, model, factor * noise(model, rank), 1)
        assert result.isfinite().all()

    ranks(3, work)


def test_a_sparse_table_used_on_one_rank_stays_sparse(ranks):
    def work(rank):
        strategy, model = aggbench.create("gossip"), torch.nn.Embedding(3, 1, sparse=True)
        for _ in range(2):
            model.zero_grad()
            if rank == 0:
                model(torch.tensor([1])).sum().backward()
            strategy.agg_grad()(model)
            assert model.weight.grad.coalesce().values().tolist() == [[0.5]]

    ranks(2, work)
