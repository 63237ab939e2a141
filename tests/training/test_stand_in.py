"""The wrapper acts as the optimizer does, and on that optimizer's parameters alone."""

import copy
import inspect
import warnings

import pytest
import torch
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import aggbench
from aggbench.training import AggregatingOptimizer
from tests.aggregators.models import get, make


class TwoSteps(optim.Optimizer):
    """Sharpness-aware minimization, with a subclass's liberties."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1.0})
        self.radius = 0.5

    def _move(self, factor):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(parameter.grad, alpha=factor)

    def first_step(self):
        self._before = [p.detach().clone() for p in self.param_groups[0]["params"]]
        self._move(self.radius)

    def second_step(self, rate=1):
        for parameter, before in zip(self.param_groups[0]["params"], self._before, strict=True):
            parameter.data.copy_(before)
        self._move(-rate)

    def step(self, closure, rate=0.1):
        closure()
        self.first_step()
        loss = closure()
        self.second_step(rate)
        return loss

    def zero_grad(self):
        super().zero_grad()

    def descend(self):
        self._move(-1)

    def shrink(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data *= 0.5


TORCH = [cls for _, cls in inspect.getmembers(optim, inspect.isclass) if cls is not optim.Optimizer]
UNUSUAL = {
    "fused": lambda parameters: optim.AdamW(parameters, fused=True),
    "foreach": lambda parameters: optim.SGD(parameters, torch.tensor(0.1), 0.9, foreach=True),
    "named": lambda parameters: optim.Adam(zip("abc", parameters, strict=False), maximize=True),
    "two steps": TwoSteps,
}
OPTIMIZERS = {cls.__name__: cls for cls in TORCH} | UNUSUAL


@pytest.mark.parametrize("spec", ["allreduce", "topk:ratio=1", "localsgd:period=2"])
def test_on_one_rank_every_optimizer_gives_its_unwrapped_result(spec):
    def train(name, wraps):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5, 4, sparse=name == "SparseAdam"))
        model.extend([] if name == "SparseAdam" else [nn.Linear(4, 3, False)])
        optimizer, results = OPTIMIZERS[name](list(model.parameters())), []
        optimizer = AggregatingOptimizer(optimizer, model, spec) if wraps else optimizer
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        def closure():
            optimizer.zero_grad()
            (loss := model(torch.tensor([1, 3, 3])).square().mean()).backward()
            return loss.item() if name == "LBFGS" else loss

        for index in range(4):
            if index % 2 or name in ("LBFGS", "two steps"):
                results.append(
                    optimizer.step(closure, **{"rate": 0.2} if name == "two steps" else {})
                )
            else:
                closure()
                assert optimizer.step() is None
            schedule.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return [*results, *model.parameters()], optimizer.state_dict()["state"]

    for name in OPTIMIZERS:
        torch.testing.assert_close(train(name, True), train(name, False), rtol=0, atol=0, msg=name)


def test_attributes_are_read_assigned_and_deleted_on_the_optimizer():
    model = make()
    wrapper = AggregatingOptimizer(plain := TwoSteps(model.parameters()), model, "topk")
    groups = [{**plain.param_groups[0], "lr": 3}]
    wrapper.param_groups, wrapper.radius, wrapper.note = groups, 2, "new"
    assert (plain.param_groups, plain.radius, plain.note) == (groups, 2, "new")
    del wrapper.note
    wrapper.__setstate__({"radius": 4})
    assert (hasattr(plain, "note"), plain.radius, "descend" in dir(wrapper)) == (False, 4, True)
    assert copy.copy(wrapper).optimizer is plain


def fill(model, value):
    model.zero_grad()
    sum(parameter.sum() * value for parameter in model.parameters()).backward()


@pytest.mark.parametrize(("spec", "op"), [("allreduce", "sum"), ("diloco:period=1", "avg")])
def test_two_wrappers_on_one_model_give_what_one_does(ranks, spec, op):
    def train(rank, halves):
        parameters = list((model := make()).parameters())
        parts = [parameters[::2], parameters[1::2]] if halves else [parameters]
        wrappers = [
            AggregatingOptimizer(optim.SGD(each, 1), model, spec, op=op, target=None)
            for each in parts
        ]
        for _ in range(3):
            fill(model, rank + 1)
            for wrapper in wrappers:
                wrapper.step()
        return get(model, "weights")

    def work(rank):
        with warnings.catch_warnings(action="error"):
            assert train(rank, True).equal(train(rank, False))
            return train(rank, True)[0]

    assert op != "sum" or ranks(2, work) == [-9, -9]
    ranks(3, work)


def test_what_would_go_wrong_beside_a_wrapper_is_told(ranks):
    def work(rank):
        model, shared = make(), aggbench.create("diloco")
        first = AggregatingOptimizer(optim.SGD([model.bias], 1), model, shared)
        with pytest.raises(ValueError, match="count each step twice"):
            AggregatingOptimizer(optim.SGD([model.gain], 1), model, shared)
        fill(model, 1)
        with pytest.warns(UserWarning, match="'matrix' has a gradient and is in no wrapped"):
            first.step()

        model, shared = make(), aggbench.create("topk:warmup=5")
        first = AggregatingOptimizer(optim.SGD([model.bias], 1), model, shared)
        with pytest.raises(ValueError, match="count each step twice"):
            AggregatingOptimizer(optim.SGD([model.gain], 1), model, shared)
        first.step()
        fill(model, 1)
        with pytest.warns(UserWarning, match="'matrix' has a gradient and is in no wrapped"):
            [first.step() for _ in range(16)]

        model = nn.Linear(2, 1)
        wrapper = AggregatingOptimizer(optim.SGD(model.parameters(), 1), model, "topk")
        ddp = DistributedDataParallel(model)
        ddp(torch.ones(2)).backward()
        with pytest.warns(UserWarning, match=r"DDP all-reduces .* aggbench\.integrations"):
            wrapper.step()

    ranks(2, work)


def test_an_optimizer_s_own_methods_aggregate_or_are_refused(ranks):
    def work(rank):
        model = make()
        wrapper = AggregatingOptimizer(TwoSteps(model.parameters()), model, "allreduce")
        for half in (wrapper.first_step, wrapper.second_step):
            fill(model, rank + 1)
            half()
        assert get(model, "weights").unique() == -1.5
        fill(model, rank + 1)
        wrapper.shrink()  # It reads no gradient.
        wrapper.aggregate()
        wrapper.descend()
        assert get(model, "weights").unique() == -2.25
        fill(model, rank + 1)
        with pytest.raises(ValueError, match=r"descend has changed .* call aggregate\(\) before"):
            wrapper.descend()

    ranks(2, work)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        *[(new, -30) for new in ("autograd", "in place", "overwritten", "by hand", "refilled")],
        *[("clipped", -2), ("logged on one", -2), ("edited on one", -3)],
    ],
)
def test_new_gradients_after_aggregate_are_told_from_edited_ones(ranks, change, expected):
    def work(rank):
        p = (model := make({"p": (2,)})).p
        wrapper = AggregatingOptimizer(sgd := optim.SGD([p], 1), model, "allreduce", op="sum")
        fill(model, rank + 1)
        wrapper.aggregate()
        copy.deepcopy(model).zero_grad()
        new = torch.full_like(p, 10 * (rank + 1))
        if change in ("autograd", "in place", "overwritten") or (change, rank) == (
            "logged on one",
            0,
        ):
            (new,) = torch.autograd.grad(10 * (rank + 1) * p.sum(), p)
        if change in ("autograd", "by hand"):
            model.zero_grad()
        elif change == "refilled":
            sgd.zero_grad(False)
        if change in ("in place", "refilled"):
            p.grad.copy_(new)
        elif change == "clipped":
            p.grad = p.grad.clamp(max=2)
        elif change == "logged on one":
            p.grad.clamp_(max=2)
        elif change != "edited on one" or rank == 0:
            p.grad = 1 * (p.grad if change == "edited on one" else new)
        wrapper.step()
        assert "zero_grad" not in vars(model) | vars(sgd)
        return p.tolist()

    assert ranks(2, work) == [[expected] * 2] * 2


def test_a_closure_may_aggregate_for_itself(ranks):
    def work(rank):
        model = make({"p": (2,)})
        wrapper = AggregatingOptimizer(optim.SGD([model.p], 1), model, "allreduce", op="sum")
        wrapper.step(lambda: (fill(model, rank + 1), wrapper.aggregate())[1])
        return model.p.tolist()

    assert ranks(2, work) == [[-3, -3]] * 2


def test_a_subclass_keeps_its_own_attributes_in_a_copy():
    class Counting(AggregatingOptimizer):
        def __init__(self, *args):
            super().__init__(*args)
            self.count = 7

    model = make()
    assert copy.deepcopy(Counting(optim.SGD(model.parameters()), model, "topk")).count == 7
