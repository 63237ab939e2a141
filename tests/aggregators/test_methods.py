"""SparseLoCo, DeMo, NoLoCo, EDEN and fp8 against their rules, written out for all ranks at once."""

import copy
import io
import math
import warnings

import numpy as np
import pytest
import scipy.fft
import torch
import torch.distributed as dist
from torch import nn

import aggbench
from aggbench import codecs, exchanges, topology, trees
from aggbench.backend import meter
from aggbench.training import AggregatingOptimizer
from tests.aggregators.models import LAYOUTS, get, make, near, noise, stacked, step


def resumed(strategy, spec, group=None):
    torch.save(strategy.state_dict(), file := io.BytesIO())
    fresh = aggbench.create(spec, group=group)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return fresh


def largest(rows, k):
    """Each row, with zeros in place of all but its k largest magnitudes."""
    return rows * (rows.abs() >= rows.abs().topk(min(k, rows.shape[-1])).values[..., -1:])


def mean_over_senders(sent):
    return sent.sum(0) / (sent != 0).sum(0).clamp(min=1)


def in_two_bits(sparse):
    values = sparse[sparse != 0]
    bins = ((values - values.mean()) / (1.5 * values.std())).round().clamp(-2, 1)
    means = torch.stack([values[bins == each].mean() for each in bins])
    return sparse.masked_scatter(sparse != 0, means)


@pytest.mark.parametrize("average", ["all", "senders"])
def test_sparseloco_follows_its_rule_across_a_checkpoint(everywhere, average):
    def work(rank):
        spec = f"sparseloco:period=1,k=8,block=64,outer_lr=0.8,average={average}"
        strategy, model = aggbench.create(spec), make({"a": (24, 16), "b": (128,)})
        anchor = step(strategy, model, noise(model, rank), target="weights")
        near(anchor, stacked(model).mean(0))
        residuals = 0
        for index in range(1, 6):
            residuals = 0.95 * residuals + stacked(model, index)
            sent = torch.stack(
                [in_two_bits(largest(r.view(-1, 64), 8).flatten()) for r in residuals]
            )
            residuals -= sent
            result = step(strategy, model, anchor - noise(model, rank, index), target="weights")
            near(
                result,
                anchor - 0.8 * (sent.mean(0) if average == "all" else mean_over_senders(sent)),
            )
            anchor, strategy = result, resumed(strategy, spec) if index == 3 else strategy

    everywhere(work)


@pytest.mark.parametrize(
    ("spec", "saving", "copies"),
    [
        ("sparseloco:period=1", 146.3, 2),
        ("demo", 4 * 4096 / (32 * 5.5), 1),
        ("eden:bits=1", 32, 0),
        ("eden:bits=3", 32 / 3, 0),
        ("fp8", 4, 0),
        ("noloco:period=1", 1, 2),
        ("diloco:period=1,outer_momentum=0", 1, 1),
    ],
)
def test_counted_bytes_and_the_size_of_the_state(ranks, spec, saving, copies):
    def work(rank):
        strategy, model = aggbench.create(spec), make({"a": (1024, 512), "b": (512, 512)})
        for index in range(2):
            with meter.recording() as counted:
                step(strategy, model, noise(model, rank, index), target=strategy.target)
        size = len(noise(model, 0))
        assert 4 * size / counted.wire_bytes == pytest.approx(saving, rel=0.01)
        held = [t for _, t in trees.leaves(strategy.state_dict()) if isinstance(t, torch.Tensor)]
        assert sum(t.numel() for t in held) == copies * size

    ranks(2, work)


def in_blocks(matrices, sides, change):
    """`change` gets the DCT of every rank's block, as a row each."""
    result, (height, width) = np.zeros(matrices.shape), sides
    for i in range(0, matrices.shape[1], height):
        for j in range(0, matrices.shape[2], width):
            block = np.s_[:, i : i + height, j : j + width]
            rows = scipy.fft.dctn(matrices[block].numpy(), axes=(1, 2), norm="ortho")
            changed = change(torch.tensor(rows).flatten(1)).reshape(-1, height, width)
            result[block] = scipy.fft.idctn(changed.numpy(), axes=(1, 2), norm="ortho")
    return torch.tensor(result)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_demo_follows_its_rule_for_any_shape_across_a_checkpoint(everywhere, layout):
    shapes = {"matrix": (24, 20), "bias": (30,), "filters": (8, 3, 3, 3), "gain": (), "p": (11, 4)}
    views = [(24, 20, 8, 5), (1, 30, 1, 6), (8, 27, 8, 3), (1, 1, 1, 1), (11, 4, 1, 4)]

    def work(rank):
        spec = "demo:k=3,chunk=8,decay=0.9"
        strategy, model, momenta = aggbench.create(spec), make(shapes), 0
        for index in range(4):
            momenta, means = 0.9 * momenta + stacked(model, index), []
            parts = momenta.split([rows * columns for rows, columns, *_ in views], 1)
            for part, (rows, columns, *sides) in zip(parts, views, strict=True):
                matrices = part.view(-1, rows, columns)
                mean = in_blocks(matrices, sides, lambda c: mean_over_senders(largest(c, 3)))
                means.append(mean[0].flatten())
                matrices -= in_blocks(matrices, sides, lambda c: largest(c, 3))
            mean, result = (
                torch.cat(means),
                step(strategy, model, noise(model, rank, index), layout),
            )
            assert (is_clear := mean.abs() > 1e-5).double().mean() > 0.9
            assert torch.equal(result[is_clear], mean.sign()[is_clear])
            strategy = resumed(strategy, spec) if index == 1 else strategy

    everywhere(work)


def test_a_mean_over_senders_is_the_same_for_a_user_s_codec(ranks):
    class Largest(aggbench.Codec):
        def encode(self, data, state):
            return (largest(data, 100),)

        def decode(self, message, like):
            return message[0]

    def work(rank):
        model = make({"a": (400,)})
        for codec in (Largest(), codecs.TopK(0.25), codecs.BlockTopK(100, 400)):
            strategy = aggbench.CompressedAggregation(
                codec, exchange=exchanges.AllGather("senders")
            )
            expected = mean_over_senders(largest(stacked(model), 100))
            near(step(strategy, model, noise(model, rank)), expected)

    ranks(3, work)


def test_eden_s_squared_error_falls_with_the_ranks(everywhere):
    def work(rank):
        model = make({"a": (400, 500)})
        same = noise(model, 0)
        result = step(aggbench.create("eden:bits=1"), model, same)
        squared = float((result - same).square().sum() / same.square().sum())
        assert squared * dist.get_world_size() == pytest.approx(math.pi / 2 - 1, rel=0.02)

    everywhere(work)


def test_any_quantizer_goes_by_shards_of_unequal_length(ranks):
    """The last shard is shorter, and has more of EDEN's blocks."""

    def work(rank):
        model = make({"a": (8065,)})
        mean = stacked(model).mean(0)
        for codec in (codecs.EDEN(2), codecs.Codebook(), codecs.FP8()):
            lengths = [*map(codec._message_bytes, range(1, 9000))]
            assert lengths == sorted(lengths)
            strategy = aggbench.CompressedAggregation(codec, False, exchange=exchanges.Sharded())
            assert (step(strategy, model, noise(model, rank)) - mean).norm() < 0.55 * mean.norm()

    ranks(2, work)


def test_fp8_sums_each_shard_in_float32_and_casts_that_again(ranks):
    def cast(rows):
        largest = rows.abs().amax(-1, keepdim=True)
        scaled = rows * (torch.tensor(448.0) / largest)
        return scaled.to(torch.float8_e4m3fn).float() * (largest / 448)

    def work(rank):
        model = make({"a": (3, 512)})
        inputs = stacked(model).float().view(3, 3, 512)
        sums = [
            inputs[i, i] + sum(cast(inputs[j, i]) for j in range(3) if j != i) for i in range(3)
        ]
        result = step(aggbench.create("fp8"), model, noise(model, rank))
        near(result, cast(torch.stack(sums)).flatten() / 3)

    ranks(3, work)


@pytest.mark.parametrize("size", [3, 4])
def test_noloco_follows_the_paper_s_rule_and_calls_no_collective(ranks, size):
    def work(rank):
        spec = "noloco:period=2,seed=5"
        strategy, model, pairs = (
            aggbench.create(spec),
            make(),
            topology.create("random", size, seed=5),
        )
        weights = step(strategy, model, noise(model, rank), target="weights")
        anchors, velocities, partners = stacked(model).mean(0).repeat(size, 1), 0, set()
        for call in range(1, 13):
            with meter.recording() as counted:
                weights = step(
                    strategy, model, weights - noise(model, rank, call), target="weights"
                )
            if call % 2 == 0:
                mean = torch.tensor(pairs.matrix(call // 2))
                partners |= {*mean[rank].nonzero().flatten().tolist()}
                changes = stacked(model, call - 1) + stacked(model, call)
                velocities = (
                    0.5 * velocities - 0.7 * mean @ changes + 0.7 * (mean @ anchors - anchors)
                )
                anchors = anchors + velocities
                near(weights, anchors[rank], 1e-4)
                assert call == 2 or {kind for kind, _, _ in counted.operations} <= {"send"}
            strategy = resumed(strategy, spec) if call == 1 else strategy
        assert len(partners) > 2

    ranks(size, work)


def test_noloco_survives_a_step_that_is_not_finite_and_takes_loaded_weights_as_its_anchor(ranks):
    def work(rank):
        strategy, unharmed, model, other = (
            *map(aggbench.create, ["noloco:period=1"] * 2),
            make(),
            make(),
        )
        for index in range(2):
            step(strategy, model, noise(model, rank, index), target="weights")
            step(unharmed, other, noise(model, rank, index), target="weights")
        bad = noise(model, rank) + (math.inf if rank else 0)
        assert step(strategy, model, bad, target="weights").isnan().all()
        expected = step(unharmed, other, noise(model, rank, 2), target="weights")
        near(step(strategy, model, noise(model, rank, 2), target="weights"), expected)
        model.load_state_dict({name: p + 100 - p for name, p in model.state_dict().items()})
        with pytest.warns(UserWarning, match="NoLoCoAggregation starts anew"):
            strategy.agg_model()(model)
        near(get(model, "weights"), torch.full_like(expected, 100), 1e-4)

    ranks(2, work)


CHAINS = [
    "blocktopk:k=16,block=64,then=codebook",
    "dct:chunk=8,then=(blocktopk:k=8,block=64,then=fp8)",
    "dcttopk:k=8,chunk=8,then=bf16",
    "hadamard:then=codebook",
    "hadamard:then=(topk:ratio=0.3,then=(eden:bits=3))",
    "topk:ratio=0.5,then=(dct:then=(threshold:magnitude=0.01))",
]


@pytest.mark.parametrize("chain", CHAINS)
def test_the_codecs_work_in_chains_in_choco_and_between_hosts(ranks, chain):
    def work(rank):
        model = make()
        mean = stacked(model).mean(0)
        for spec in (chain, f"hierarchical:between=({chain}),ranks_per_host=2"):
            strategy = aggbench.create(spec)
            total = sum(step(strategy, model, noise(model, rank)) for _ in range(30))
            assert (total / 30 - mean).norm() < 0.25 * mean.norm()
        choco = aggbench.create(f"choco:codec=({chain})")
        weights = step(choco, model, noise(model, rank), target="weights")
        at_first = (weights - mean).norm()
        for _ in range(40):
            choco.agg_model()(model)
        weights = get(model, "weights")
        assert (weights - mean).norm() < 0.1 * at_first
        near(aggbench.comm.all_reduce(weights, "avg"), mean, 1e-4)

    ranks(4, work)


@pytest.mark.parametrize(
    "spec", ["demo:k=3,chunk=8", "eden", "fp8", "sparseloco:period=1", "noloco:period=1"]
)
def test_a_subgroup_gives_what_a_group_of_its_size_gives(ranks, spec):
    def work(rank, members):
        group = members and dist.new_group(members)
        if members and rank not in members:
            return None
        strategy, model, own = aggbench.create(spec, group=group), make(), dist.get_rank(group)
        found = [
            step(strategy, model, noise(model, own, i), target=strategy.target) for i in range(3)
        ]
        if group:
            dist.destroy_process_group(group)
        return torch.stack(found)

    whole, parts = ranks(2, work, None), ranks(3, work, [0, 2])
    assert torch.equal(torch.stack(whole), torch.stack(parts[::2]))


def test_demo_warns_of_an_optimizer_that_is_not_plain_sgd():
    def warned(make_optimizer, spec="demo"):
        model = nn.Linear(4, 4)
        optimizer = AggregatingOptimizer(make_optimizer(model.parameters()), model, spec)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                model(torch.ones(4)).sum().backward()
                optimizer.step()
        return [str(each.message) for each in caught]

    assert not warned(lambda p: torch.optim.SGD(p, 0.01, weight_decay=0.1))
    assert ["no momentum" in text for text in warned(torch.optim.AdamW)] == [True]
    assert warned(lambda p: torch.optim.SGD(p, 0.01, 0.9))
    assert warned(torch.optim.AdamW, "partition:match=bias,rest=demo")
    assert "on one host" in warned(torch.optim.SGD, "hierarchical:between=demo")[0]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("eden:bits=8", "1, 2, 3 or 4"),
        ("eden:bits=true", "1, 2, 3 or 4"),
        ("demo:chunk=300", "at most 256"),
        ("demo:k=0", "at least 1"),
        ("sparseloco:average=sender", "Did you mean 'senders'"),
        ("blocktopk:block=100000", "at most 65,536"),
        ("choco:codec=demo", "more than a codec"),
        ("codebook:then=sign", "then cannot follow codebook"),
        ("diloco:fragments=3", "use a period such as 9"),
        ("diloco:fragments=4,delay=2", "use a period such as 12"),
        ("diloco:inner=(partition:rest=demo)", "gives signs"),
        ("diloco:alpha=1.5", "at most 1"),
    ],
)
def test_bad_options_name_the_remedy(spec, message):
    with pytest.raises(ValueError, match=message):
        aggbench.create(spec)


@pytest.mark.parametrize("fused", [False, True])
def test_demo_warns_of_a_scaler_that_it_was_not_given(fused):
    def first_step(is_given):
        model, scaler = nn.Linear(4, 4), torch.amp.GradScaler("cpu", 256)
        scaler.scale(model(torch.ones(4)).sum()).backward()
        strategy = aggbench.create("demo")
        strategy.agg_grad(scaler=scaler if is_given else None)(model)
        scaler.step(torch.optim.SGD(model.parameters(), fused=fused))

    with warnings.catch_warnings(action="error"):
        first_step(True)
    with pytest.warns(UserWarning, match="got 0.004 of them"):
        first_step(False)


def test_a_program_may_have_registered_one_of_the_newer_names(monkeypatch):
    monkeypatch.setattr("aggbench.aggregators.registry._registered", {})

    @aggbench.register("FP8")
    class Mine(aggbench.Aggregation):
        pass

    assert type(aggbench.create("FP8")) is type(aggbench.create("fp8")) is Mine


def test_a_copy_goes_on_as_the_original_does():
    strategy, model = aggbench.create("demo"), make()
    step(strategy, model, noise(model, 0))
    twin, values = copy.deepcopy(strategy), noise(model, 1)
    assert torch.equal(step(twin, make(), values), step(strategy, model, values))
