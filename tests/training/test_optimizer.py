import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import aggbench
from aggbench.backend import meter
from aggbench.training import AggregatingOptimizer
from tests.training.loops import Loop, flat, loss_of, network, one_process, sgd


def test_all_ranks_start_from_rank_0(everywhere):
    def work(rank):
        model = network(seed=rank).append(nn.BatchNorm1d(2))
        model[-1].num_batches_tracked += rank + 5
        AggregatingOptimizer(sgd(model), model, "gossip")
        assert torch.equal(flat(model[:-1]), flat(network(seed=0)))
        assert model[-1].num_batches_tracked == 5

    everywhere(work)


def test_different_models_raise_on_every_rank(ranks):
    def work(rank):
        model = nn.Linear(2, 2 + rank)
        with pytest.raises(ValueError, match="rank 1 has 'weight'"):
            AggregatingOptimizer(sgd(model), model, "allreduce")

    ranks(2, work)


@pytest.mark.parametrize("spec", ["localsgd:period=1", "gossip"])
def test_weights_are_aggregated_after_the_step(ranks, spec):
    def work(rank):
        assert_close(Loop("optimizer", spec).run(range(3)), one_process(range(3), range(3)))

    ranks(3, work)


@pytest.mark.parametrize("scaled", [False, True])
def test_clipping_accumulation_a_scheduler_and_denom(ranks, scaled):
    def train(model, optimizer, scaler, joined):
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for step in range(3):
            optimizer.zero_grad()
            for part in range(2):
                scaler.scale(
                    loss_of(model, 2 * step + part, joined) / (2 if joined else 1)
                ).backward()
            if not joined:
                optimizer.aggregate(denom=4)
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
        return flat(model)

    def work(rank):
        model, reference = network(), network()
        scaler, none = (torch.amp.GradScaler("cpu", enabled=on) for on in (scaled, False))
        optimizer = AggregatingOptimizer(
            sgd(model), model, "allreduce", True, op="custom_avg", scaler=scaler
        )
        with warnings.catch_warnings(action="error"):
            assert_close(
                train(model, optimizer, scaler, None),
                train(reference, sgd(reference), none, [0, 1]),
            )
        assert optimizer.optimizer.param_groups[0]["lr"] == 0.05 / 8

    ranks(2, work)


def test_a_rank_that_skips_under_a_weight_strategy_still_communicates(ranks):
    def work(rank):
        loop = Loop("optimizer", "gossip", scaler=torch.amp.GradScaler("cpu", 8))
        loop.step(0, math.inf if rank else 1)
        assert_close(flat(loop.model), (one_process([0], [0]) + flat(network())) / 2)
        return loop.scaler.get_scale()

    assert ranks(2, work) == [8, 4]


@pytest.mark.parametrize("unscale_first", [False, True])
def test_all_ranks_skip_even_if_the_strategy_hides_an_overflow(ranks, unscale_first):
    class First(aggbench.Aggregation):
        def _agg(self, data, op, denom=None):
            return data

    def work(rank):
        model, scaler = network(), torch.amp.GradScaler("cpu", 8)
        optimizer = AggregatingOptimizer(sgd(model), model, First, scaler=scaler)
        scaler.scale(loss_of(model, 0) * (math.inf if rank else 1)).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        optimizer.step()
        scaler.update()
        return torch.equal(flat(model), flat(network())), scaler.get_scale()

    assert ranks(2, work) == [(True, 4)] * 2


def test_a_line_search_goes_alike_on_all_ranks(ranks):
    def minimize(wrap, joined):
        model = network().to(memory_format=torch.contiguous_format)
        optimizer = wrap(
            torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe"), model
        )

        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, 0, joined)
            loss.backward()
            return loss

        return optimizer.step(closure).item(), flat(model)

    def work(rank):
        loss, ours = minimize(lambda *both: AggregatingOptimizer(*both, "allreduce"), None)
        assert loss == pytest.approx(loss_of(network(), 0).item())
        assert_close(ours, minimize(lambda optimizer, _: optimizer, range(3))[1], atol=1e-3, rtol=0)

    ranks(3, work)


def test_step_does_not_aggregate_again(ranks):
    def work(rank):
        loop = Loop("optimizer", "allreduce")
        loss_of(loop.model, 0).backward()
        loop.optimizer.aggregate()
        calls = []
        for _ in range(2):
            with meter.recording() as counted:
                loop.optimizer.step()
            calls.append(counted.operations.total())
        return calls

    assert ranks(2, work) == [[0, 2]] * 2


def test_it_stands_in_for_the_optimizer_with_no_process_group():
    model = network()
    plain = sgd(model)
    optimizer = AggregatingOptimizer(plain, model, "allreduce")
    optimizer.load_state_dict(sgd(model).state_dict())
    steps = []
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    loss_of(model, 0, [0]).backward()
    optimizer.step()
    assert_close(flat(model), one_process([0], [0]))
    assert optimizer.param_groups is plain.param_groups
    assert (steps, dist.is_initialized()) == ([1], False)


def test_bad_uses():
    model, scaler = network(), torch.amp.GradScaler("cpu")
    with pytest.raises(ValueError, match="aggregates only grads"):
        AggregatingOptimizer(sgd(model), model, "topk", target="weights")
    with pytest.raises(ValueError, match="cannot do the op 'max'"):
        AggregatingOptimizer(sgd(model), model, "topk", op="max")
    with pytest.raises(TypeError, match="an optimizer and then a model"):
        AggregatingOptimizer(model, sgd(model), "topk")
    scaler.scale(loss_of(model, 0, [0])).backward()
    with pytest.raises(ValueError, match="pass it as scaler="):
        scaler.step(AggregatingOptimizer(sgd(model), model, "topk"))
    with pytest.raises(ValueError, match="not in the model"):
        AggregatingOptimizer(sgd(model), model[:1], "topk")
    with pytest.raises(ValueError, match="not in the model"):
        AggregatingOptimizer(sgd(model), model, "topk").add_param_group(
            {"params": nn.Parameter(torch.ones(1))}
        )


def test_a_step_that_the_user_skips_does_not_cost_the_next_its_aggregation(ranks):
    def work(rank):
        loop = Loop("optimizer", "allreduce")
        loss_of(loop.model, 5).backward()
        loop.optimizer.aggregate()
        loop.model.zero_grad()
        loss_of(loop.model, 0).backward()
        loop.optimizer.step()
        assert_close(flat(loop.model), one_process([0], range(2)))

    ranks(2, work)


def test_unscaling_before_aggregating_does_not_distort_residuals():
    results = []
    for order in (["aggregate", "unscale"], ["unscale", "aggregate"]):
        model, scaler = network(), torch.amp.GradScaler("cpu", 64, growth_interval=1)
        model.register_buffer("graph", torch.eye(2).to_sparse())
        optimizer = AggregatingOptimizer(sgd(model), model, "topk", scaler=scaler)
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step, [0])).backward()
            for call in order:
                optimizer.aggregate() if call == "aggregate" else scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        results.append(flat(model))
    assert_close(*results)


@pytest.mark.parametrize("spec", ["allreduce", "localsgd"])
def test_an_overflow_that_clipping_hides_still_skips_the_step(spec):
    model, scaler = torch.nn.Linear(1, 1), torch.amp.GradScaler("cpu", 1024)
    sgd, before = torch.optim.SGD(model.parameters(), 1), model.weight.item()
    optimizer = AggregatingOptimizer(sgd, model, spec, scaler=scaler)
    scaler.scale(model(torch.tensor([1e38])).sum()).backward()
    optimizer.aggregate()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_value_(model.parameters(), 1)
    scaler.step(optimizer)
    scaler.update()
    assert (model.weight.item(), scaler.get_scale()) == (before, 512)


def test_buckets_are_those_of_the_explicit_call():
    model = torch.nn.Sequential(torch.nn.Linear(300, 1, False), torch.nn.Linear(1, 300, False))
    model(torch.ones(300)).sum().backward()
    sgd = torch.optim.SGD(model.parameters(), 1)
    AggregatingOptimizer(sgd, model, "topk:ratio=0.01", bucket_mb=0.002).step()
    assert [int(parameter.grad.count_nonzero()) for parameter in model.parameters()] == [3, 3]
