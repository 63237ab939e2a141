"""FSDP2 on four ranks, as two replicas of two shards or as one of four."""

import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import aggbench
from aggbench import codecs, comm
from aggbench.aggregators.registry import BUILT_IN
from aggbench.backend import meter
from aggbench.exchanges import scatter
from aggbench.training import AggregatingOptimizer, attach
from tests.training.sharded import Loop, Network, loss_of, mesh_of, sgd, shard, whole

WAYS = ["explicit", "hook", "optimizer"]


class Recording(aggbench.AllReduceAggregation):
    def _agg_bucket(self, bucket, op):
        vars(self).setdefault("seen", {}).update(zip(bucket.names, bucket.shapes, strict=True))
        return super()._agg_bucket(bucket, op)


@pytest.mark.parametrize("backend", ["shm", "stock"])
def test_allreduce_matches_stock_hybrid_sharding(ranks, backend):
    def work(rank):
        expected = Loop("stock").run(range(3))
        assert (expected - whole(Network())).abs().max() > 0.01
        for way in WAYS:
            loop = Loop(way, Recording)
            assert_close(loop.run(range(3)), expected, atol=1e-6, rtol=1e-5)
            seen = loop.strategy.seen
            assert seen["embed.weight"] == (4 - rank % 2, 12)
            assert ("blocks.0.gate.bias" in seen) == (rank % 2 == 0)
            assert not seen.keys() & {"head.weight", "spare.weight", "blocks.0.down.weight"}

    ranks(4, work, backend=backend)


def test_mixed_precision_other_dimensions_and_weights_that_one_replica_uses(ranks):
    def placement(parameter):
        return Shard(1) if parameter.dim() == 2 and parameter.shape[1] == 12 else None

    def work(rank):
        policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
        options = {"mp_policy": policy, "shard_placement_fn": placement}
        expected = Loop("stock", **options).run(range(1))
        for way in WAYS:
            assert_close(Loop(way, "allreduce", **options).run(range(1)), expected)

        reference = Network()
        sum(loss_of(reference, 0, [r], spare=r < 2) for r in range(4)).div(4).backward()
        for way in WAYS:
            loop = Loop(way, "allreduce")
            loss_of(loop.model, 0, spare=rank < 2).backward()
            loop.aggregate()
            for ours, theirs in zip(loop.model.parameters(), reference.parameters(), strict=True):
                assert_close(None if ours.grad is None else ours.grad.full_tensor(), theirs.grad)

    ranks(4, work)


def test_accumulation_aggregates_when_stock_fsdp_would(ranks):
    def work(rank):
        reference = Network()
        sum(loss_of(reference, step, range(4)) for step in range(2)).backward()
        for switch in ("set_requires_gradient_sync", "set_requires_all_reduce", None):
            loop = Loop("hook", "allreduce")
            for step in range(2):
                if switch:
                    getattr(loop.model, switch)(step == 1)
                loss_of(loop.model, step).backward()
            assert loop.strategy.state_dict()["grads"]["calls"] == (1 if switch else 2)
            assert_close(loop.model.embed.weight.grad.full_tensor(), reference.embed.weight.grad)

    ranks(4, work)


def by_hand(spec, steps, rank):
    """No FSDP2: a whole replica on each rank, whose rows a strategy gets as plain parameters."""
    model, mesh = Network(), mesh_of(2)
    rows = nn.Module()
    for name, parameter in model.named_parameters():
        chunks = [*parameter.data.chunk(2), parameter.data[:0]]
        owner = rows
        for part in name.split(".")[:-1]:
            owner = getattr(owner, part, None) or owner.add_module(part, new := nn.Module()) or new
        own = nn.Parameter(chunks[rank % 2], parameter.requires_grad)
        owner.register_parameter(name.split(".")[-1], own)
    strategy = aggbench.create(spec, group=mesh["replicate"].get_group())
    optimizer = AggregatingOptimizer(sgd(rows), rows, strategy, bucket_mb=0.0005)
    for step in steps:
        model.zero_grad()
        loss_of(model, step).backward()
        for full, own in zip(model.parameters(), rows.parameters(), strict=True):
            if full.grad is not None:
                mean = comm.all_reduce(full.grad, "avg", group=mesh["shard"].get_group())
                own.grad = [*mean.chunk(2), mean[:0]][rank % 2].clone()
        optimizer.step()
        for full, own in zip(model.parameters(), rows.parameters(), strict=True):
            full.data.copy_(comm.all_gather(own.data, group=mesh["shard"].get_group()))
    return whole(model), strategy.state_dict()


def test_every_strategy_gets_the_shards_as_it_would_get_plain_parameters(ranks):
    specs = [*{*BUILT_IN} - {"sparsified", "decentralized", "diloco", "localsgd", "hierarchical"}]
    specs += ["diloco:period=2,inner=(topk:ratio=0.3)", "hierarchical:between=topk,ranks_per_host=1"]

    def work(rank, specs):
        for spec in specs:
            expected, state = by_hand(spec, range(3), rank)
            loop = Loop("optimizer", spec)
            for step in range(3):
                loop.optimizer.zero_grad()
                loss_of(loop.model, step).backward()
                loop.optimizer.step()
            assert_close(whole(loop.model), expected, msg=lambda text, spec=spec: spec + text)
            for target in ("grads", "weights"):
                ours = loop.strategy.state_dict()[target]["parameters"]
                assert_close(ours, state[target]["parameters"])

    ranks(4, work, sorted(specs))


def test_the_three_ways_agree_bit_for_bit_on_three_replicas_and_on_two(ranks):
    def work(rank, replicas, spec):
        explicit, *others = (Loop(way, spec, replicas).run(range(2)) for way in WAYS)
        assert all(map(explicit.equal, others))

    ranks(4, work, 2, "powersgd")
    ranks(3, work, 3, "topk:ratio=0.2")


def test_the_wrapper_starts_from_the_first_replica_and_survives_an_evaluation(ranks):
    def work(rank):
        expected = Loop("optimizer", "diloco:period=2").run(range(3))
        loop = Loop("optimizer", "diloco:period=2", model=Network(seed=rank // 2))
        loop.run(range(3))
        assert whole(loop.model).equal(expected)
        assert whole(loop.model)[: 7 * 12].ne(whole(Network())[: 7 * 12]).any()
        frozen = loop.model.blocks[0].down.weight.full_tensor()
        assert frozen.equal(Network().blocks[0].down.weight)

        # After a forward pass alone, the outermost module holds gathered weights.
        model = shard(Network(seed=rank // 2), mesh_of(2)["shard"])
        with torch.no_grad():
            before = model(tokens := torch.arange(7))
            strategy = aggbench.create("gossip", group=mesh_of(2)["replicate"].get_group())
            strategy.agg_model()(model)
            after = comm.all_gather(model(tokens)[None])
        assert not after[rank].equal(before)
        assert_close(after[0], after[3])
        assert_close(whole(model), (whole(Network(0)) + whole(Network(1))) / 2)

    ranks(4, work)


def test_an_overflow_on_one_rank_skips_the_step_on_all(ranks):
    def work(rank):
        for way in ("hook", "optimizer"):
            scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
            loop = Loop(way, "topk:ratio=0.3", scaler=scaler)
            for factor, moves in ((torch.inf if rank == 3 else 1, False), (1, True)):
                loop.optimizer.zero_grad()
                scaler.scale(factor * loss_of(loop.model, 0)).backward()
                scaler.step(loop.optimizer)
                scaler.update()
                assert whole(loop.model).equal(whole(Network())) != moves
            assert scaler.get_scale() == 2
            assert whole(loop.model).isfinite().all()

    ranks(4, work)


def test_the_hook_starts_buckets_during_the_backward_pass_and_follows_the_model(ranks):
    def work(rank):
        with torch.device("meta"):
            model = shard(Network(), mesh_of(2)["shard"])
        model.to_empty(device="cpu")
        stock = Loop("stock")
        for ours, theirs in zip(model.parameters(), stock.model.parameters(), strict=True):
            ours.data.to_local().copy_(theirs.data.to_local())
        strategy = attach(model, Recording(group=mesh_of(2)["replicate"].get_group()), bucket_mb=1e-4)
        early = []
        model.blocks[0].up.register_full_backward_hook(lambda *_: early.extend(strategy.seen))
        for each in (model, stock.model):
            each.blocks[0].down.weight.requires_grad_(True)
            each.blocks[1].up.bias.requires_grad_(False)
            block = each.blocks[0]
            block.forward = lambda x, own=block.forward: checkpoint(own, x, use_reentrant=True)
            loss_of(each, 0).backward()
        assert "blocks.1.down.weight" in early
        for ours, theirs in zip(model.parameters(), stock.model.parameters(), strict=True):
            assert_close(*(p.grad is None or p.grad.to_local() for p in (ours, theirs)))

    ranks(4, work)


def gradients_and_bytes(spec, scale=1.0, factor=None):
    model = shard(nn.Sequential(), None) if False else nn.Linear(256, 101)
    torch.manual_seed(0)
    model.reset_parameters()
    fully_shard(model, mesh=mesh_of(1)["shard"])
    if factor:
        model.set_gradient_divide_factor(factor)
    if spec:
        attach(model, spec)
    torch.manual_seed(dist.get_rank())
    loss = model(torch.randn(8, 256)).square().mean() * scale
    with meter.Meter() as counted:
        loss.backward()
    return model.weight.grad.full_tensor(), counted
