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
from aggbench.backend import meter, routes
from aggbench.backend.subgroups import Subgroup
from aggbench.exchanges import scatter
from aggbench.training import AggregatingOptimizer, attach
from tests.training.sharded import Loop, Network, loss_of, mesh_of, sgd, shard, whole

WAYS = ["explicit", "hook", "optimizer"]


class Recording(aggbench.AllReduceAggregation):
    def _agg_bucket(self, bucket, op):
        vars(self).setdefault("seen", {}).update(zip(bucket.names, bucket.shapes, strict=True))
        return super()._agg_bucket(bucket, op)


def test_allreduce_matches_stock_hybrid_sharding(ranks):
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

    ranks(4, work)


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
    specs = [*{*BUILT_IN} - {"diloco", "localsgd", "hierarchical", "sparseloco", "noloco"}]
    specs += [
        "sparseloco:period=2,delay=1,alpha=0.5",
        "noloco:period=1",
        "diloco:period=2,inner=(topk:ratio=0.3)",
        "hierarchical:between=topk,ranks_per_host=1",
    ]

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
    ranks(3, work, 3, "topk:ratio=0.2", backend="stock")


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
        strategy = attach(
            model, Recording(group=mesh_of(2)["replicate"].get_group()), bucket_mb=1e-4
        )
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


def test_the_hook_takes_a_model_that_is_cast_after_attach(ranks):
    def work(rank):
        for spec in ("allreduce", "topk:ratio=0.2", "qsgd"):
            hooked, explicit = Loop("hook", spec), Loop("explicit", spec)
            for loop in (hooked, explicit):
                loop.model.bfloat16()
            assert torch.equal(hooked.run(range(2)), explicit.run(range(2))), spec

    ranks(4, work)


def test_the_hook_does_not_hang_on_an_empty_shard_that_one_replica_uses(ranks):
    class Gated(nn.Sequential):
        def forward(self, x, gated):
            *layers, gate = self
            for layer in layers:
                x = layer(x)
            return x * gate(x) if gated else x

    def work(rank):
        torch.manual_seed(0)
        model, x = Gated(*(nn.Linear(12, n) for n in (12, 12, 12, 1))), torch.randn(3, 12)
        expected = torch.autograd.grad(
            (model(x, True) + model(x, False)).sum() / 2, [*model.parameters()]
        )
        for module in (*model, model):
            fully_shard(module, mesh=mesh_of(2)["shard"])
        group = mesh_of(2)["replicate"].get_group()
        attach(model, aggbench.create("allreduce", group=group), bucket_mb=1e-5)
        model(x, rank < 2).sum().backward()
        assert_close([p.grad.full_tensor() for p in model.parameters()], [*expected])

    ranks(4, work)


def test_the_hook_names_what_would_leave_the_replicas_apart(ranks):
    @torch.no_grad()
    def step(parameter):
        parameter.sub_(parameter.grad)

    def work(rank):
        for hook in (step, lambda parameter: setattr(parameter, "grad", None)):
            model = Loop("hook", "allreduce").model
            for parameter in model.blocks[1].parameters():
                parameter.register_post_accumulate_grad_hook(hook)
            with pytest.raises(ValueError, match="not in a hook"):
                loss_of(model, 0).backward()

        model = Loop("hook", "allreduce", model=Network(seed=rank // 2)).model
        with pytest.warns(UserWarning, match="replicas have different weights"):
            loss_of(model, 0).backward()

    ranks(4, work)


def reduce_scattered(spec, scale=1.0, divisor=None, **options):
    """The gradient of a layer that is sharded across all ranks, and the bytes that it took."""
    torch.manual_seed(0)
    model = fully_shard(nn.Linear(256, 101), mesh=mesh_of(1)["shard"], **options)
    model.set_reshard_after_forward(False)
    if divisor:
        model.set_gradient_divide_factor(divisor)
    if spec:
        attach(model, spec)
    torch.manual_seed(dist.get_rank())
    loss = model(torch.randn(8, 256)).float().square().mean() * scale
    with meter.recording() as counted:
        loss.backward()
    return model.weight.grad.full_tensor(), counted.wire_bytes


def test_attach_compresses_the_reduce_scatter_of_a_model_on_all_ranks(ranks):
    def error(found, exact):
        return float((found - exact).norm() / exact.norm())

    def work(rank):
        exact, stock_bytes = reduce_scattered(None)
        assert reduce_scattered("allreduce")[0].equal(exact)
        for spec, most, share in [
            ("fp16", 4e-4, 1 / 2),
            ("bf16", 3e-3, 1 / 2),
            ("qsgd", 0.02, 1 / 4),
        ]:
            found, sent = reduce_scattered(spec)
            assert most / 20 < error(found, exact) < most
            assert sent == pytest.approx(share * stock_bytes, rel=0.03)
            assert reduce_scattered(spec, torch.inf if rank == 1 else 1)[0].isnan().all()
        assert error(reduce_scattered("fp16", 1e9)[0] / 1e9, exact) < 4e-4
        assert error(reduce_scattered("fp16", divisor=1.5)[0] * 1.5 / 3, exact) < 4e-4
        policy = MixedPrecisionPolicy(torch.bfloat16)
        assert error(reduce_scattered("qsgd", mp_policy=policy)[0], exact) < 0.03

    ranks(3, work)


def test_a_compressed_reduce_scatter_sums_in_float32_and_is_unbiased(ranks):
    def summed(data, codec, step=0):
        state = codecs.CodecState(step=step)
        state._rank, output = dist.get_rank(), torch.empty(len(data) // 3)
        return scatter.reduce_scatter(output, data.clone(), codec, state, dist.group.WORLD)

    def work(rank):
        # In bfloat16, 256 + 1 is 256.
        assert summed(torch.full([3], 1.0 if rank else 256.0), codecs.Half(torch.bfloat16)) == 258
        for size in (1, 7, 513):
            data = torch.randn(3 * size, generator=torch.Generator().manual_seed(rank))
            exact = comm.all_reduce(data).chunk(3)[rank]
            draws = torch.stack([summed(data, codecs.QSGD(4), step) for step in range(30)])
            assert (draws.mean(0) - exact).norm() <= 0.4 * (
                draws[0] - exact
            ).norm() + 0.02 * size**0.5

    ranks(3, work)


def test_both_places_combine(ranks):
    def work(rank):
        loop = Loop("hook", "allreduce")
        attach(loop.model, aggbench.create("bf16", group=mesh_of(2)["shard"].get_group()))
        assert 0 < (loop.run(range(2)) - Loop("stock").run(range(2))).abs().max() < 1e-3

    ranks(4, work)


def test_what_cannot_work_is_refused_with_the_lines_that_do(ranks):
    lines = re.escape('fully_shard(model, mesh=mesh["shard"])')

    def work(rank):
        mesh = mesh_of(2)
        between = aggbench.create("qsgd", group=mesh["replicate"].get_group())
        for on, strategy, cause in [
            (mesh, between, "all-reduce on such a mesh cannot be replaced"),
            (mesh, aggbench.create("qsgd"), "2-D mesh"),
            (mesh["shard"], aggbench.create("qsgd"), "hold different shards"),
            (mesh_of(1)["shard"], aggbench.create("topk"), "different shards|a shard at a time"),
            (mesh_of(1)["shard"], aggbench.create("sign"), "different shards|error feedback"),
            (mesh_of(1)["shard"], Recording(), "different shards|a shard at a time"),
        ]:
            model, refusal = shard(Network(), on), f"(?s)({cause}).*{lines}"
            with pytest.raises(ValueError, match=refusal):
                attach(model, strategy)
            with pytest.raises(ValueError, match=refusal):
                AggregatingOptimizer(sgd(model), model, strategy)
            with pytest.raises(ValueError, match=refusal):
                strategy.agg_grad()(model)

        loop = Loop("hook", "topk")
        with pytest.raises(ValueError, match="call attach once"):
            attach(loop.model, between)
        with pytest.raises(ValueError, match="AggregatingOptimizer in its place"):
            attach(loop.model, "diloco")
        with pytest.raises(ValueError, match="fully_shard on the whole model"):
            attach(nn.Sequential(loop.model), between)

        loop.run(range(1))
        states = routes.gather_objects(loop.strategy.state_dict(), None)
        loop.strategy.load_state_dict(states[rank ^ 1])
        with pytest.raises(ValueError, match="state is for the shard"):
            loop.run(range(1))

        crossed = Subgroup.of(dist.group.WORLD, [1, 2] if rank in (1, 2) else [0, 3])
        with pytest.raises(
            ValueError, match=r"rank 0 has .*shard \[[04]:[47], 0:12\] of \[7, 12\]"
        ):
            attach(shard(Network(), mesh["shard"]), aggbench.create("topk", group=crossed.group))

    ranks(4, work)
