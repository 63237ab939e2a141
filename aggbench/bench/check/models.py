"""Properties about the models that a strategy must cope with."""

from dataclasses import replace

import torch

from aggbench.aggregators.registry import Recipe
from aggbench.bench.check.checker import (
    Checker,
    FailedError,
    NotApplicableError,
    Property,
    checks,
    smallest,
)
from aggbench.bench.check.trial import LAYOUTS, Replica, Trial, Values, zeros

#: From the smallest up, so that a failure is shown on the smallest model that has it.
MODELS = [zeros((1,)), zeros((5,)), zeros((3, 2)), zeros((24, 20), (24,), (6, 3, 3, 3), (129,))]

_ANY_SHAPE = "data can have any shape, down to one element; flatten it if need be"


def _in_layout(layout: str) -> Property:
    def check(checker: Checker) -> None:
        checker = replace(checker, hosts=1)  # Two hosts have a property of their own.
        targets = [checker.strategy.target] if checker.strategy.target else ["grads", "weights"]
        for parameters in MODELS:
            for target in targets:
                checker.verify(
                    checker.trial(parameters, layout=layout, target=target), values=False
                )

    name = "by layer" if layout == "layer" else layout
    return Property(
        f"shapes, dtypes and finite values, {name}",
        f"Return a tensor shaped like data: {_ANY_SHAPE}. A tensor kept on self fits one bucket "
        "only: use self.bucket.state.",
        check,
    )


BASICS = [_in_layout(layout) for layout in LAYOUTS]


@checks(
    "a branch used on one rank, and one on none",
    "Make the same calls on every rank, even for zeros.",
)
def branches(checker: Checker) -> None:
    def edit(values: Values, rank: int, exchange: int) -> None:
        values.update(b=None if rank else torch.full((4, 3), 6.0), c=None)

    checker.require_gradients()
    checker.verify_layouts(checker.trial(zeros((9,), (4, 3), (5,)), edit=edit))


@checks(
    "a layer unfrozen later",
    "Keep state in self.bucket.state, and fetch each item with setdefault.",
)
def unfrozen(checker: Checker) -> None:
    def edit(values: Values, rank: int, exchange: int) -> None:
        values["b"] = values["b"] if exchange >= 2 else None

    checker.require_gradients()
    parameters = zeros((9, 8), (4, 3), (5,))
    checker.verify_layouts(checker.trial(parameters, edit=edit, exchanges=4, freeze=True))


@checks("a shared weight", "Use self.bucket.names, which lists a shared weight once.")
def shared(checker: Checker) -> None:
    parameters = zeros((6, 5), (3,))
    checker.verify_layouts(checker.trial(parameters | {"tied": parameters["a"]}))


@checks(
    "channels-last and transposed parameters",
    "Use data as it is given, not the model's own tensors.",
)
def strided(checker: Checker) -> None:
    shapes = zeros((4, 3, 2, 2), (4, 3, 1, 1), (4, 1, 2, 2))
    filters = {name: t.to(memory_format=torch.channels_last) for name, t in shapes.items()}
    checker.verify_layouts(
        checker.trial(filters | {"d": torch.zeros(7, 5).T, "e": torch.zeros(7, 1).T})
    )


@checks(
    "float32, bfloat16 and float64 in one model",
    "Give new tensors the dtype of data, or a wider one.",
)
def mixed(checker: Checker) -> None:
    dtypes = {"a": torch.float32, "b": torch.bfloat16, "c": torch.float64}
    checker.verify_layouts(
        checker.trial({n: torch.zeros(9, 8, dtype=d) for n, d in dtypes.items()})
    )


@checks("scalar, empty and complex parameters, and none", f"Mind that {_ANY_SHAPE}.")
def odd(checker: Checker) -> None:
    if not checker.recipe.needs("model"):
        checker.verify_layouts(checker.trial({}))
    checker.verify_layouts(checker.trial(zeros((), (0, 3))))
    if checker.op not in ("min", "max"):
        checker.verify_layouts(checker.trial(zeros((4, 3), dtype=torch.complex64)))


@checks("sparse gradients", "They arrive dense, and most of their elements are zero.")
def sparse(checker: Checker) -> None:
    def edit(values: Values, rank: int, exchange: int) -> None:
        values["a"] = (values["a"] * (torch.arange(8) == rank)[:, None]).to_sparse(1)

    checker.require_gradients()
    checker.verify_layouts(checker.trial(zeros((8, 4), (3,)), edit=edit))


@checks(
    "module buffers",
    "Integer buffers arrive as float64. Set target = 'grads' if weights make no sense.",
)
def buffers(checker: Checker) -> None:
    def edit(values: Values, rank: int, exchange: int) -> None:
        values["count"] = torch.tensor(100 + exchange)

    if checker.strategy.target == "grads":
        raise NotApplicableError("it aggregates gradients")
    statistics = {"mean": torch.zeros(4), "count": torch.tensor(0)}
    checker.verify_layouts(
        checker.trial(zeros((4,)), target="weights", buffers=statistics, edit=edit)
    )


@checks(
    "accumulated gradients, zeroed in place",
    "Copy what you keep: the next call reuses the memory of data.",
)
def accumulation(checker: Checker) -> None:
    checker.require_gradients()
    checker.verify_layouts(checker.trial(zeros((9, 8), (5,)), backward=True, exchanges=3))


def _with_another_layer(rank: int, recipe: Recipe, trial: Trial) -> str:
    trial = trial if rank == 1 else replace(trial, parameters=zeros((3,), (4,)))
    try:
        Replica(recipe, trial).exchange(trial.inputs(rank, 0))
    except ValueError as error:
        return str(error)
    return "no error"


@checks(
    "ranks with different models all raise",
    "Override _agg rather than the methods that call it.",
    smallest,
)
def mismatch(checker: Checker) -> None:
    others = {"longer": zeros((3,), (5,)), "float64": zeros((3,), (4,))}
    others["float64"]["b"] = others["float64"]["b"].double()
    name = repr(checker.names["b"])
    for kind, parameters in others.items():
        outcomes = checker.run(_with_another_layer, checker.trial(parameters, after_warm_up=False))
        for rank, outcome in enumerate(outcomes):
            if name not in outcome:
                raise FailedError(f"with a {kind} {name} on rank 1, rank {rank} gave {outcome}")


PROPERTIES = [
    branches,
    unfrozen,
    shared,
    strided,
    mixed,
    odd,
    sparse,
    buffers,
    accumulation,
    mismatch,
]
