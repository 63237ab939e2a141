"""Properties about the models that a strategy must cope with."""

from dataclasses import replace

import torch

from aggbench.aggregators import ops
from aggbench.aggregators.base import Aggregation
from aggbench.aggregators.registry import Recipe
from aggbench.bench.check.examiner import Examiner, FailedError, NotApplicableError, Property, holds
from aggbench.bench.check.trial import LAYOUTS, Player, Trial, Values, zeros

#: From the smallest up, so that a failure is shown on the smallest model that has it.
MODELS = [zeros((1,)), zeros((5,)), zeros((3, 2)), zeros((24, 20), (24,), (6, 3, 3, 3), (129,))]

_ANY_SHAPE = "data can have any shape, down to one element; flatten it if need be"


def _in_layout(layout: str) -> Property:
    def examine(examiner: Examiner) -> None:
        targets = [examiner.strategy.target] if examiner.strategy.target else ["grads", "weights"]
        for parameters in MODELS:
            for target in targets:
                examiner.verify(
                    examiner.trial(parameters, layout=layout, target=target), values=False
                )

    name = "by layer" if layout == "layer" else layout
    return Property(
        f"shapes, dtypes and finite values, {name}",
        f"Return a tensor shaped like data: {_ANY_SHAPE}.",
        examine,
    )


BASICS = [_in_layout(layout) for layout in LAYOUTS]


@holds("each of its ops", "Handle op in _agg, or take it out of ops.")
def each_op(examiner: Examiner) -> None:
    if examiner.strategy.ops is Aggregation.ops and not examiner.recipe.is_built_in:
        raise NotApplicableError(
            "it declares no ops, so only avg is tested; list them in ops, and the rest are refused"
        )
    for op in ops.listed(examiner.strategy.ops):
        examiner.verify(
            examiner.trial(MODELS[-1], op=op, denom=4.0 if op == "custom_avg" else None)
        )


@holds(
    "a branch used on one rank, and one on none",
    "Make the same calls on every rank, even for zeros.",
)
def branches(examiner: Examiner) -> None:
    def edit(values: Values, rank: int, exchange: int) -> None:
        values.update(b=None if rank else torch.full((4, 3), 6.0), c=None)

    examiner.require_gradients()
    examiner.verify_layouts(examiner.trial(zeros((9,), (4, 3), (5,)), edit=edit))


@holds(
    "a layer unfrozen later",
    "Keep state in self.bucket.state, and fetch each item with setdefault.",
)
def unfrozen(examiner: Examiner) -> None:
    def edit(values: Values, rank: int, exchange: int) -> None:
        values["b"] = values["b"] if exchange >= 2 else None

    examiner.require_gradients()
    parameters = zeros((9, 8), (4, 3), (5,))
    examiner.verify_layouts(examiner.trial(parameters, edit=edit, exchanges=4, freeze=True))


@holds("a shared weight", "Use self.bucket.names, which lists a shared weight once.")
def shared(examiner: Examiner) -> None:
    parameters = zeros((6, 5), (3,))
    examiner.verify_layouts(examiner.trial(parameters | {"again": parameters["a"]}))


@holds(
    "channels-last and transposed parameters",
    "Use data as it is given, not the model's own tensors.",
)
def strided(examiner: Examiner) -> None:
    shapes = zeros((4, 3, 2, 2), (4, 3, 1, 1), (4, 1, 2, 2))
    filters = {name: t.to(memory_format=torch.channels_last) for name, t in shapes.items()}
    examiner.verify_layouts(
        examiner.trial(filters | {"d": torch.zeros(7, 5).T, "e": torch.zeros(7, 1).T})
    )


@holds(
    "float32, bfloat16 and float64 in one model",
    "Give new tensors the dtype of data, or a wider one.",
)
def mixed(examiner: Examiner) -> None:
    dtypes = {"a": torch.float32, "b": torch.bfloat16, "c": torch.float64}
    examiner.verify_layouts(
        examiner.trial({n: torch.zeros(9, 8, dtype=d) for n, d in dtypes.items()})
    )


@holds("scalar, empty and complex parameters, and none", f"Mind that {_ANY_SHAPE}.")
def odd(examiner: Examiner) -> None:
    if not examiner.recipe.needs("model"):
        examiner.verify_layouts(examiner.trial({}))
    examiner.verify_layouts(examiner.trial(zeros((), (0, 3))))
    if examiner.op not in ("min", "max"):
        examiner.verify_layouts(examiner.trial(zeros((4, 3), dtype=torch.complex64)))


@holds("sparse gradients", "They arrive dense, and most of their elements are zero.")
def sparse(examiner: Examiner) -> None:
    def edit(values: Values, rank: int, exchange: int) -> None:
        values["a"] = (values["a"] * (torch.arange(8) == rank)[:, None]).to_sparse(1)

    examiner.require_gradients()
    examiner.verify_layouts(examiner.trial(zeros((8, 4), (3,)), edit=edit))


@holds(
    "module buffers",
    "Integer buffers arrive as float64. Set target = 'grads' if weights make no sense.",
)
def buffers(examiner: Examiner) -> None:
    def edit(values: Values, rank: int, exchange: int) -> None:
        values["count"] = torch.tensor(100 + exchange)

    if examiner.strategy.target == "grads":
        raise NotApplicableError("it aggregates gradients")
    statistics = {"mean": torch.zeros(4), "count": torch.tensor(0)}
    examiner.verify_layouts(
        examiner.trial(zeros((4,)), target="weights", buffers=statistics, edit=edit)
    )


@holds(
    "accumulated gradients, zeroed in place",
    "Copy what you keep: the next call reuses the memory of data.",
)
def accumulation(examiner: Examiner) -> None:
    examiner.require_gradients()
    examiner.verify_layouts(examiner.trial(zeros((9, 8), (5,)), backward=True, exchanges=3))


def _with_another_layer(rank: int, recipe: Recipe, trial: Trial) -> str:
    trial = trial if rank == 1 else replace(trial, parameters=zeros((3,), (4,)))
    try:
        Player(recipe, trial).exchange(trial.inputs(rank, 0))
    except ValueError as error:
        return str(error)
    return "no error"


@holds(
    "ranks with different models all raise", "Override _agg rather than the methods that call it."
)
def mismatch(examiner: Examiner) -> None:
    others = {"longer": zeros((3,), (5,)), "float64": zeros((3,), (4,))}
    others["float64"]["b"] = others["float64"]["b"].double()
    for kind, parameters in others.items():
        outcomes = examiner.run(_with_another_layer, examiner.trial(parameters))
        for rank, outcome in enumerate(outcomes):
            if "'b'" not in outcome:
                raise FailedError(f"with a {kind} 'b' on rank 1, rank {rank} gave {outcome}")


PROPERTIES = [
    each_op,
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
