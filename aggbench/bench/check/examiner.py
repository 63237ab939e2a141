"""What a property is given: a strategy on a group, and the checks that all trials share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from aggbench.aggregators import ops
from aggbench.aggregators.registry import Recipe
from aggbench.aggregators.schedule import lets_ranks_drift
from aggbench.bench.check.trial import LAYOUTS, Trial, Values, play
from aggbench.launcher.pool import Pool


class FailedError(Exception):
    """A property does not hold. The message says what was seen."""


class NotApplicableError(Exception):
    """The message says why."""


@dataclass(frozen=True)
class Property:
    """`examine` raises unless the property holds."""

    name: str
    hint: str
    examine: Callable[["Examiner"], object]


def holds(name: str, hint: str) -> Callable[[Callable[["Examiner"], object]], Property]:
    """Make a `Property` of a function."""
    return lambda examine: Property(name, hint, examine)


def wide(tensor: Tensor) -> Tensor:
    """Flat, real and in float64."""
    tensor = tensor.to_dense()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().flatten()


def show(tensor: Tensor) -> str:
    values = [f"{value:.4g}" for value in wide(tensor)[:4].tolist()]
    return f"[{', '.join(values)}{', …' if tensor.numel() > 4 else ''}]"


def exact(trial: Trial, inputs: list[Any]) -> Tensor:
    """The aggregate of the ranks' inputs for one tensor, of which some may be missing."""
    like = next(wide(value) for value in inputs if value is not None)
    stack = torch.stack([torch.zeros_like(like) if v is None else wide(v) for v in inputs])
    if trial.op in ("min", "max"):
        return stack.amin(0) if trial.op == "min" else stack.amax(0)
    return stack.sum(0) / ops.divisor(trial.op, trial.denom, len(inputs))


@dataclass
class Examiner:
    """`strategy` has the declarations, and `claims` are those declared or found to hold."""

    recipe: Recipe
    strategy: Any
    pool: Pool
    patience_s: float
    claims: set[str]
    device: str = "cpu"
    example: str = ""
    _known: dict[str, bool] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return self.pool.world_size

    @property
    def target(self) -> str:
        return str(self.strategy.target or "grads")

    @property
    def op(self) -> str:
        supported = ops.listed(self.strategy.ops)
        return "avg" if "avg" in supported else supported[0]

    def trial(self, parameters: dict[str, Tensor], **options: Any) -> Trial:
        usual: dict[str, Any] = {
            "target": self.target,
            "op": self.op,
            "device": self.device,
            "denom": 4.0 if self.op == "custom_avg" else None,
        }
        return Trial(parameters, **usual | options)

    def require_gradients(self) -> None:
        if self.target != "grads":
            raise NotApplicableError("it aggregates weights")

    def run(self, task: Callable[..., Any], trial: Trial, *arguments: Any) -> list[Any]:
        self.example = f"{self.size} ranks, {trial}"
        return self.pool.run(task, self.recipe, trial, *arguments, patience_s=self.patience_s)

    def once(self, key: str, examine: Callable[["Examiner"], object]) -> bool:
        """Whether something holds on this group, found out at most once."""
        if key not in self._known:
            try:
                examine(self)
                self._known[key] = True
            except FailedError:
                self._known[key] = False
        return self._known[key]

    def verify(self, trial: Trial, values: bool | None = None) -> list[list[Values]]:
        """Play a trial and check its structure, and its `values` if the strategy is exact."""
        ranks = self.run(play, trial)
        for exchange in range(trial.exchanges):
            inputs = [trial.inputs(rank, exchange) for rank in range(self.size)]
            for name in trial.tensors():
                for rank, results in enumerate(ranks):
                    given, result = [each[name] for each in inputs], results[exchange][name]
                    compare = "exact" in self.claims if values is None else values
                    if problem := self._problem(trial, name, given, result, compare):
                        raise FailedError(
                            f"in exchange {exchange + 1} on rank {rank}, {name!r} {problem}"
                        )
        return ranks

    def verify_layouts(self, trial: Trial, layouts: Iterable[str] = LAYOUTS) -> None:
        for layout in layouts:
            self.verify(replace(trial, layout=layout))

    def _problem(
        self, trial: Trial, name: str, given: list[Any], result: Any, compare: bool
    ) -> str | None:
        like = trial.tensors()[name]
        fills_in = lets_ranks_drift(self.strategy) and not trial.freeze
        if all(value is None for value in given):
            untouched = result is None or (fills_in and not result.any())
            return None if untouched else "has a gradient, though no rank had one"
        if result is None:
            return "has no gradient, though a rank had one"
        if (result.shape, result.dtype) != (like.shape, like.dtype):
            return f"became {result.dtype}{list(result.shape)}"
        if result.is_sparse != any(value is not None and value.is_sparse for value in given):
            return "is sparse" if result.is_sparse else "is no longer sparse"
        if not result.is_sparse and result.stride() != like.stride():
            return f"has the strides {result.stride()} in place of {like.stride()}"
        if not wide(result).isfinite().all():
            return f"is not finite: {show(result)}"
        if compare and trial.op in ops.OPS and like.numel():
            expected = exact(trial, given)
            inexact = like.is_floating_point() or like.is_complex()
            size = max(float(wide(v).abs().max()) for v in given if v is not None) * self.size
            if (wide(result) - expected).abs().max() > (
                4 * torch.finfo(like.dtype).eps * size if inexact else 0.5
            ):
                seen = ", ".join("none" if value is None else show(value) for value in given)
                return f"is {show(result)}, and the {trial.op} of {seen} is {show(expected)}"
        return None
