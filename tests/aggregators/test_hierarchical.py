"""`hierarchical`, against the same strategies run flat on the hosts' means."""

import copy
import gc
import os
import random
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import aggbench
from aggbench import Aggregation, HierarchicalAggregation, create, torch_private
from aggbench.backend import emulation, meter
from aggbench.bench import choices
from aggbench.errors import InputError
from aggbench.network import Cluster, wire_bytes
from aggbench.packing.shards import owners
from aggbench.training import AggregatingOptimizer, attach
from tests.aggregators.models import LAYOUTS, get, make, near, noise, put, stacked, step
from tests.aggregators.test_state import through_a_file
from tests.training.loops import WAYS, Loop, flat, loss_of, network, sgd

DELAYED = f"{Path(__file__).parents[2]}/examples/delayed.py:DelayedAllReduce"


def two_by_two(between):
    return f"hierarchical:between=({between}),ranks_per_host=2"


def on_hosts(names):
    """Each rank is on the host of that name, as `torchrun` would tell it."""
    return mock.patch.dict(os.environ, GROUP_RANK=names[dist.get_rank()])


@contextmanager
def group_of(*members):
    """All ranks call this. Each gets the group that it is in, or None."""
    groups = [dist.new_group([*each]) for each in members]
    own = [g for g, each in zip(groups, members, strict=True) if dist.get_rank() in each]
    yield own[0] if own else None
    dist.barrier()
    for group in own:
        dist.destroy_process_group(group)


def host_mean(model, index, hosts="aabb"):
    here = torch.tensor([host == hosts[dist.get_rank()] for host in hosts])
    return stacked(model, index)[here].mean(0)


def alike(value):
    everyone = aggbench.comm.all_gather(value[None])
    return [everyone[rank].equal(value) for rank in range(len(everyone))]


def elements_kept(strategy, target="grads"):
    saved = strategy.state_dict()[target]["parameters"]
    return sum(leaf.numel() for _, leaf in aggbench.trees.leaves(saved))


class Whole(Aggregation):
    """An exact mean that says nothing of shapes, with state that is tied to them."""

    ops = ("avg",)

    def _agg(self, data, op, denom=None):
        bucket = self.bucket
        bucket.state_tensor("total").add_(data)
        self.seen = getattr(self, "seen", {}) | dict(zip(bucket.names, bucket.shapes, strict=True))
        assert data.shape in (bucket.shapes[0], (sum(s.numel() for s in bucket.shapes),))
        work = dist.all_reduce(data, group=self.group, async_op=True)
        work.wait()
        return data / dist.get_world_size(self.group)


class AlwaysYields(Aggregation):
    """It lets the next bucket start, on the ranks that get a layer."""

    def _agg_bucket(self, bucket, op):
        reduce = {"min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}.get(op, dist.ReduceOp.SUM)
        yield dist.all_reduce(bucket.flat(), reduce, self.group, async_op=True)
        return bucket.flat() / bucket.divisor(op)


@pytest.mark.parametrize("backend", ["shm", "stock"])
def test_every_op_is_exact_on_random_models_and_hosts(ranks, backend):
    def work(rank):
        draw = random.Random(0)
        for hosts in ("abba", "abcd", "aaaa") if backend == "shm" else ("abab",):
            with on_hosts(hosts):
                strategies = [HierarchicalAggregation(s) for s in ("allreduce", AlwaysYields)]
                for index in range(10):
                    count = draw.randint(1, 5)
                    shapes = [
                        draw.choices([1, 2, 7, 30], k=draw.randint(0, 2)) for _ in range(count)
                    ]
                    dtype = draw.choice([torch.float32, torch.float64, torch.bfloat16])
                    model = make({f"p{i}": shape for i, shape in enumerate(shapes)}, dtype)
                    everyone = stacked(model)
                    op, expected = [
                        ("avg", everyone.mean(0)),
                        ("sum", everyone.sum(0)),
                        ("min", everyone.amin(0)),
                        ("max", everyone.amax(0)),
                        ("avg_custom", everyone.sum(0) / 2.5),
                    ][index % 5]
                    how = draw.choice([*LAYOUTS]), draw.choice(["grads", "weights"]), op, 2.5
                    result = step(strategies[index % 2], model, everyone[rank], *how)
                    near(result, expected, 4 * torch.finfo(dtype).eps)
                    assert all(alike(result))
        model = make(dtype=torch.float16)
        result = step(create(two_by_two("allreduce")), model, torch.full([847], 60_000.0))
        assert result.unique().tolist() == [60_000]

    ranks(4, work, backend=backend)


FLAT = [
    ("powersgd:rank=2", "grads", "aabb"),
    ("threshold:magnitude=0.5", "grads", "abba"),
    (DELAYED, "grads", "aabb"),
    ("partition:match=bias|filt,matched=threshold,rest=powersgd", "grads", "abab"),
    ("diloco:period=2,inner=(powersgd)", "weights", "aabb"),
    ("localsgd:period=3", "weights", "abab"),
    ("pushsum:topology=[[0.5,0.25],[0.5,0.75]]", "weights", "abab"),
    ("choco:codec=(threshold:magnitude=0.5),step_size=0.5", "weights", "aabb"),
]


@pytest.mark.parametrize(("between", "target", "hosts"), FLAT, ids=lambda s: s[-30:])
def test_it_equals_the_flat_strategy_on_the_means_of_the_hosts(ranks, between, target, hosts):
    """Also across a checkpoint, a copy and a change of layout."""

    def work(rank):
        spec = f"hierarchical:between=({between})"
        rails = [(0, 2), (1, 3)] if hosts == "aabb" else [(0, 1), (2, 3)]
        with on_hosts(hosts), group_of(*rails) as rail:
            ours, theirs, model, other = create(spec), create(between, group=rail), make(), make()
            for index in range(7):
                layout = "layer" if index < 5 or between == DELAYED else "packed"
                mean = host_mean(model, index, hosts)
                mine = noise(model, rank, index) if index % ours.period == 0 else mean
                expected = step(theirs, other, mean, layout, target)
                near(step(ours, model, mine, layout, target), expected, 2e-4)
                if index == 2:
                    saved, ours = through_a_file(ours.state_dict()), create(spec)
                    ours.load_state_dict(saved)
                elif index == 3:
                    ours = copy.deepcopy(ours)
            whole, shares = elements_kept(theirs, target), elements_kept(ours, target)
            assert aggbench.comm.all_reduce(shares) == 2 * whole
            assert shares < whole or not whole

    ranks(4, work)


def test_the_residual_is_spread_evenly_and_nothing_is_lost(ranks):
    def work(rank):
        strategy, model = create(two_by_two("topk:ratio=0.1")), make({"only": (101, 10)})
        sent = sum(step(strategy, model, noise(model, rank, index)) for index in range(5))
        ((_, residual),) = aggbench.trees.leaves(strategy.state_dict()["grads"]["parameters"])
        assert residual.shape == (505,)
        owed = aggbench.comm.all_gather(residual).view(2, -1).mean(0)
        near(sent + owed, sum(stacked(model, index).mean(0) for index in range(5)))

    ranks(4, work)


def test_a_user_s_strategy_gets_whole_layers_and_each_rank_some(ranks):
    def work(rank):
        strategy, model = HierarchicalAggregation(Whole, 2), make()
        for layout in LAYOUTS:
            near(step(strategy, model, noise(model, rank), layout), stacked(model).mean(0))
        return strategy.between.seen

    rest = {"bias": (30,), "filters": (8, 3, 3, 3), "gain": ()}
    assert ranks(4, work) == [{"matrix": (30, 20)}, rest] * 2


def test_whole_layers_are_spread_in_the_trained_part_and_in_each_stretch():
    block = {"frozen": (512, 512), "a": (8, 512), "b": (512, 8), "bias": (512,)}
    shapes = {f"{i}.{name}": torch.Size(shape) for i in range(24) for name, shape in block.items()}
    found = owners(shapes, 4)
    for names in ([*shapes], [n for n in shapes if "frozen" not in n], [*shapes][20:36]):
        loads = [sum(shapes[n].numel() for n in names if found[n] == rank) for rank in range(4)]
        assert min(loads) == max(loads)


def test_four_bits_put_an_eighth_of_the_model_on_a_host_s_link(ranks):
    shapes = {"embedding": (3001, 256), "weight": (256, 256), "bias": (255,)}

    def work(rank):
        strategy, model = create("hierarchical:between=(qsgd:bits=4)"), make(shapes)
        with emulation.over(Cluster.parse("100gbit", ranks_per_host=2)):
            step(strategy, model, noise(model, rank))
            with meter.recording(meter.Meter(calls=[])) as counted:
                step(strategy, model, noise(model, rank))
        crossing = [call for call in counted.calls if len({r // 2 for r in call.ranks}) > 1]
        true = stacked(model).mean(0)
        assert (get(model) - true).norm() < 0.3 * true.norm()
        return sum(wire_bytes(call.kind, call.bytes, len(call.ranks) - 1) for call in crossing)

    elements = sum(torch.Size(shape).numel() for shape in shapes.values())
    sent, scales, control = ranks(4, work), 4 * elements / 512, 200
    for host in (sent[:2], sent[2:]):
        assert 4 * elements / 8 < sum(host) < 4 * elements / 8 + scales + control
        assert max(host) < 1.01 * min(host)


@pytest.mark.parametrize("between", ["powersgd:rank=2", "topk:ratio=0.2"])
def test_the_hook_gives_what_the_explicit_call_gives(ranks, between):
    def work(rank):
        explicit, hook = (Loop(way, two_by_two(between)).run(range(4)) for way in WAYS[:2])
        assert explicit.equal(hook)
        assert all(alike(hook))
        with group_of(range(4)) as group:  # Its child must not stay behind on this one.
            given = Loop("hook", create(two_by_two(between), group=group), process_group=group)
            assert given.run(range(4)).equal(hook)

    ranks(4, work)


@pytest.mark.parametrize("way", WAYS)
def test_one_rank_s_overflow_in_one_shard_skips_the_step_on_all(ranks, way):
    def work(rank):
        scaler = torch.amp.GradScaler("cpu", init_scale=4)
        loop = Loop(way, two_by_two("powersgd"), scaler=scaler)
        before = loop.run([0])
        hook = loop.model[5].weight.register_hook(lambda grad: grad / (rank != 3))
        assert (loop.run([1]).equal(before), scaler.get_scale()) == (True, 2)
        hook.remove()
        after = loop.run([2])
        assert (after.isfinite().all(), after.equal(before), all(alike(after))) == (1, 0, 1)

    ranks(4, work)


def explicit_loop(spec, group=None, batches=None):
    model, strategy = network(), create(spec, group=group)
    optimizer = sgd(model)
    for index in range(7):
        optimizer.zero_grad()
        loss_of(model, index, batches).backward()
        if batches is None:
            strategy.agg_grad()(model)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        strategy.agg_model()(model)
    return flat(model)


@pytest.mark.parametrize(
    ("flat_spec", "spec"),
    [
        ("diloco:period=3", two_by_two("diloco:period=3")),
        ("gossip:topology=[[0.75,0.25],[0.25,0.75]]", None),
        (
            "partition:match=bias,matched=localsgd,rest=(diloco:period=2)",
            f"partition:match=bias,matched=({two_by_two('localsgd')}),"
            f"rest=({two_by_two('diloco:period=2')})",
        ),
    ],
)
def test_a_host_is_one_worker_with_its_ranks_batches_joined(ranks, flat_spec, spec):
    spec = spec or two_by_two(flat_spec)

    def work(rank):
        with group_of((0, 2), (1, 3)) as rail:
            expected = explicit_loop(flat_spec, rail, [rank & 2, rank | 1])
        near(explicit_loop(spec), expected)
        model = network()
        optimizer = AggregatingOptimizer(sgd(model), model, spec)
        for index in range(7):
            optimizer.zero_grad()
            loss_of(model, index).backward()
            optimizer.aggregate()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            assert alike(flat(model))[rank ^ 1]
            if index == 3:
                model, optimizer = copy.deepcopy((model, optimizer))
        near(flat(model), expected)

    ranks(4, work)


def test_a_host_s_ranks_skip_a_step_and_search_a_line_together(ranks):
    def work(rank):
        scaler = torch.amp.GradScaler("cpu", init_scale=4)
        loop = Loop("optimizer", two_by_two("localsgd:period=9"), scaler=scaler)
        before = loop.run([0])
        loop.step(1, float("inf") if rank == 1 else 1)
        assert (flat(loop.model).equal(before), scaler.get_scale()) == (rank < 2, 2 + (rank & 2))

        model = network().to(memory_format=torch.contiguous_format)
        lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
        optimizer = AggregatingOptimizer(lbfgs, model, two_by_two("localsgd:period=9"))
        for index in range(2):

            def closure(index=index):
                optimizer.zero_grad()
                (loss := loss_of(model, index)).backward()
                return loss

            optimizer.step(closure)
        assert alike(flat(model)) == [other // 2 == rank // 2 for other in range(4)]

    ranks(4, work)


def test_inside_diloco_and_inside_itself(ranks):
    def work(rank):
        inner = f"diloco:period=2,inner=({two_by_two('powersgd')})"
        outer = two_by_two("diloco:period=2,inner=powersgd")
        pair = [(create(spec), make()) for spec in (inner, outer)]
        for index in range(5):
            mine = noise(pair[0][1], rank // 2, index)
            near(*(step(*each, mine, target="weights") for each in pair), 1e-4)
        racks, model = create(two_by_two(two_by_two("topk"))), make()
        near(step(racks, model, noise(model, rank)), stacked(model).mean(0))

    ranks(4, work)


def test_weights_that_one_rank_loads_become_the_anchor(ranks):
    def work(rank):
        strategy, model, other = create(two_by_two("diloco:period=1")), make(), make()
        for index in range(2):
            step(strategy, model, noise(model, rank, index), target="weights")
        put(other, noise(model, 9), "weights")
        if rank == 1:
            model.load_state_dict(other.state_dict())
        with pytest.warns(UserWarning, match="replaced from outside"):
            strategy.agg_model()(model)
        near(get(model, "weights"), noise(model, 9))

    ranks(4, work)


def test_members_alone_make_the_groups_which_are_shared_and_then_destroyed(ranks):
    def work(rank):
        gc.collect()
        before, model = torch_private.all_groups(), make()
        strategies = [create(two_by_two("fp16")) for _ in range(3)]
        for strategy in strategies:
            step(strategy, model, noise(model, rank))
        assert len(torch_private.all_groups() - before) == 2
        with group_of((1, 3)) as group:
            if group:
                strategies.append(create(two_by_two("localsgd"), group=group))
                result = step(strategies[-1], model, noise(model, rank), target="weights")
                near(result, stacked(model)[[1, 3]].mean(0))
        del strategies, strategy
        gc.collect()
        assert torch_private.all_groups() == before

    ranks(4, work)


def test_a_state_from_another_place_on_the_host_is_not_taken_for_this_one_s(ranks):
    def work(rank):
        for between, target in (("topk", "grads"), ("diloco:period=1", "weights")):
            saver, model = create(two_by_two(between)), make()
            step(saver, model, noise(model, rank), target=target)
            loader = HierarchicalAggregation(between, 1)
            loader.load_state_dict(saver.state_dict())
            if target == "weights":
                with pytest.raises(InputError, match=f"a host's rank {rank % 2} of 2, and this"):
                    step(loader, model, noise(model, rank), target=target)
                states = [None] * 4
                dist.all_gather_object(states, saver.state_dict())
                with warnings.catch_warnings(action="ignore"):
                    (loader := create(two_by_two(between))).load_state_dict(states[0])
                with pytest.raises(InputError, match="with the state of rank 0"):
                    step(loader, model, noise(model, rank), target=target)
            else:
                with pytest.warns(UserWarning, match="residuals are dropped"):
                    step(loader, model, noise(model, rank))
                assert elements_kept(loader) == 847
                (back := create(two_by_two(between))).load_state_dict(loader.state_dict())
                with pytest.warns(UserWarning, match="residuals are dropped"):
                    step(back, model, noise(model, rank))
                assert elements_kept(back) == elements_kept(saver)
                (loader := create(two_by_two(between))).load_state_dict(saver.state_dict())
                with pytest.raises(InputError, match="'matrix' that this model lacks or has in"):
                    step(loader, other := make({"matrix": (20, 30)}), noise(other, rank))

    ranks(4, work)


class Needy(Whole):
    def __init__(self, world_size):
        self.size = world_size


def test_what_cannot_be_right_is_refused_on_all_ranks(ranks):
    def work(rank):
        def refused(message, strategy, hosts="aabb", target="grads"):
            with on_hosts(hosts), pytest.raises(InputError, match=message):
                step(create(strategy), model := make(), noise(model, rank), target=target)

        refused(r"the hosts have \[3, 1\] ranks", "hierarchical", "aaab")
        refused("4 ranks do not make hosts of 3", "hierarchical:ranks_per_host=3")
        refused("ranks_per_host differs by rank", HierarchicalAggregation("topk", 1 + rank % 2))
        refused("differ about its neighbours", "hierarchical:between=gossip", "abba", "weights")
        refused("add world_size=2 to its spec", HierarchicalAggregation(Needy))

        strategy, model = create(two_by_two("diloco")), make()
        near(step(strategy, model, noise(model, rank)), host_mean(model, 0))
        with pytest.raises(InputError, match=r"also call agg_model\(\)\(model\)"):
            strategy.agg_grad()(model)
        with pytest.raises(InputError, match="leave out target"):
            AggregatingOptimizer(sgd(model), model, strategy, target="grads")
        with pytest.raises(InputError, match=r"use aggbench\.training\.AggregatingOptimizer"):
            attach(torch.nn.parallel.DistributedDataParallel(model), strategy)
        with pytest.raises(InputError, match="has one of its own"):
            HierarchicalAggregation(create("topk", group=dist.group.WORLD))

    ranks(4, work)


class OnTheDefaultGroup(Aggregation):
    """With two layers of one size, nothing else would notice that it mixes them."""

    ops = ("avg",)

    def _agg(self, data, op, denom=None):
        dist.all_reduce(data)
        return data / dist.get_world_size()


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_a_call_on_the_default_group_is_refused_between_hosts(ranks, backend):
    def work(rank):
        model = make({"first": (3, 3), "second": (3, 3)})
        with pytest.raises(InputError, match=r"pass group=self\.group"):
            step(HierarchicalAggregation(OnTheDefaultGroup, 2), model, noise(model, rank))
        result = step(HierarchicalAggregation(OnTheDefaultGroup, 1), model, noise(model, rank))
        near(result, stacked(model).mean(0))

    ranks(4, work, backend=backend)


def test_commands_check_a_child_against_the_number_of_hosts():
    path = "gossip:topology=[[1],[0,2],[1]]"
    choices.require_fit(create(two_by_two(path)), 6)
    choices.require_fit(create(f"hierarchical:between=({path})"), 12)
    for spec, size in ((two_by_two(path), 4), (f"hierarchical:between=({path})", 8)):
        with pytest.raises(InputError, match="3"):
            choices.require_fit(create(spec), size)
    with pytest.raises(InputError, match="3 ranks do not make hosts of 2"):
        choices.require_fit(create(two_by_two("topk")), 3)
