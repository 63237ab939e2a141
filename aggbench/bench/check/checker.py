"""What a property is given: a strategy on a group, and the checks that all trials share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from aggbench.aggregators import ops, schedule
from aggbench.aggregators.registry import Recipe
from aggbench.bench.check.ranks import Placement, Ranks
from aggbench.bench.check.trial import LAYOUTS, Trial, Values, run_trial

#: The divisor of `custom_avg`. No group has that size.
DENOM = 2.5

#: For each rank, what each exchange gave.
Results = list[list[Values]]
Sizes = Callable[[list[int]], list[int]]


class FailedError(Exception):
    """A property does not hold. The message says what was seen."""


class NotApplicableError(Exception):
    """The message says why."""


def smallest(sizes: list[int]) -> list[int]:
    return sizes[:1]


def largest(sizes: list[int]) -> list[int]:
    return sizes[-1:]


@dataclass(frozen=True)
class Property:
    """`check` raises unless the property holds. `sizes` picks the world sizes that it needs."""

    name: str
    hint: str
    check: Callable[["Checker"], object]
    sizes: Sizes = list


def checks(
    name: str, hint: str, sizes: Sizes = list
) -> Callable[[Callable[["Checker"], object]], Property]:
    """Make a `Property` of a function."""
    return lambda check: Property(name, hint, check, sizes)


def as_float64(tensor: Tensor) -> Tensor:
    """Flat, real and in float64."""
    tensor = tensor.to_dense()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().flatten()


def joined(values: Values) -> Tensor:
    return torch.cat([as_float64(value) for value in values.values()])


def all_joined(results: Results) -> Tensor:
    return torch.cat([joined(values) for exchanges in results for values in exchanges])


def show(tensor: Tensor) -> str:
    values = [f"{value:.4g}" for value in as_float64(tensor)[:4].tolist()]
    return f"[{', '.join(values)}{', …' if tensor.numel() > 4 else ''}]"


def exact(trial: Trial, inputs: list[Any]) -> Tensor:
    """The aggregate of the ranks' inputs for one tensor, of which some may be missing."""
    like = next(as_float64(value) for value in inputs if value is not None)
    stack = torch.stack([torch.zeros_like(like) if v is None else as_float64(v) for v in inputs])
    if trial.op in ("min", "max"):
        return stack.amin(0) if trial.op == "min" else stack.amax(0)
    return stack.sum(0) / ops.divisor(trial.op, trial.denom, len(inputs))


def _is_same(result: Tensor | None, other: Tensor | None) -> bool:
    if result is None or other is None or result.is_sparse or other.is_sparse:
        return False
    return (result.dtype, result.stride()) == (other.dtype, other.stride()) and result.equal(other)


def difference(trial: Trial, results: Results, reference: Results) -> tuple[str, str] | None:
    """The first that is more than rounding: where it is with the result, and the reference."""
    for rank, runs in enumerate(zip(results, reference, strict=True)):
        for exchange, (ours, theirs) in enumerate(zip(*runs, strict=True), start=1):
            for key, value in theirs.items():
                tolerance = 1e-4 * float(value.nan_to_num(0, 0, 0).abs().max())
                differs = ~torch.isclose(ours[key], value, 0, tolerance, equal_nan=True)
                if differs.any():
                    place = f"in exchange {exchange} on rank {rank}, {trial.names[key]!r}"
                    return f"{place} has {show(ours[key][differs])}", show(value[differs])
    return None


def factor(results: Results, reference: Results) -> float | None:
    """The number that the reference must be multiplied by to give the results, if there is one."""
    ours, theirs = all_joined(results), all_joined(reference)
    found = ours @ theirs / (theirs @ theirs)
    return float(found) if (ours - found * theirs).norm() <= 0.01 * ours.norm() else None


@dataclass
class Checker:
    """`strategy` has the declarations, and `claims` are those declared or found to hold.

    `sizes` are all those of the suite, and `size` is this group's.
    """

    recipe: Recipe
    strategy: Any
    claims: set[str]
    ranks: Ranks
    sizes: list[int]
    size: int
    hosts: int
    names: dict[str, str]
    device: str
    _failures: dict[str, tuple[str, str] | None] = field(default_factory=dict, init=False)

    @property
    def target(self) -> str:
        return str(self.strategy.target or "grads")

    @property
    def op(self) -> str:
        supported = ops.listed(self.strategy.ops)
        return "avg" if "avg" in supported else supported[0]

    @property
    def runs_longest_trials(self) -> bool:
        """One size does, to save time: the second, since two ranks hide the most faults."""
        return self.size == self.sizes[:2][-1]

    def trial(self, parameters: dict[str, Tensor], **options: Any) -> Trial:
        usual: dict[str, Any] = {
            "target": self.target,
            "op": self.op,
            "device": self.device,
            "names": self.names,
            "denom": DENOM if ops.canonical(options.get("op", self.op)) == "custom_avg" else None,
            "after_warm_up": schedule.warm_up_cycles(self.strategy) > 0,
        }
        return Trial(parameters, **usual | options)

    def require_gradients(self) -> None:
        if self.target != "grads":
            raise NotApplicableError("it aggregates weights")

    def run(
        self,
        task: Callable[..., Any],
        trial: Trial,
        *arguments: Any,
        placement: Placement | None = None,
        timeout_s: float | None = None,
    ) -> list[Any]:
        """`task(rank, recipe, trial, *arguments)` on each rank of the group."""
        placement = placement or Placement(self.size, self.hosts)
        self.ranks.example = f"{placement}, {trial}"
        return self.ranks.run(placement, task, self.recipe, trial, *arguments, timeout_s=timeout_s)

    def holds(self, subject: Property) -> bool:
        """It is found out at most once on this group."""
        if subject.name not in self._failures:
            try:
                subject.check(self)
                self._failures[subject.name] = None
            except FailedError as error:
                self._failures[subject.name] = str(error), self.ranks.example
        return self._failures[subject.name] is None

    def require(self, subject: Property) -> None:
        if not self.holds(subject):
            seen, self.ranks.example = self._failures[subject.name] or ("", "")
            raise FailedError(seen)

    def require_repeatable(self, trial: Trial) -> None:
        """Before a difference between two runs is blamed on anything else."""
        example = self.ranks.example
        if difference(trial, self.run(run_trial, trial), self.run(run_trial, trial)):
            raise NotApplicableError("two runs on the same inputs differ, so none can be compared")
        self.ranks.example = example

    def verify(self, trial: Trial, values: bool | None = None) -> Results:
        """Run a trial and check its structure, and its `values` if the strategy is exact.

        One that comes after a warm-up is first run without it.
        """
        if trial.after_warm_up:
            self.verify(replace(trial, after_warm_up=False), values)
        results = self.run(run_trial, trial)
        self.judge(trial, results, "exact" in self.claims if values is None else values)
        return results

    def judge(self, trial: Trial, results: Results, compare: bool) -> None:
        for exchange in range(trial.exchanges):
            inputs = [trial.inputs(rank, exchange) for rank in range(self.size)]
            for key in trial.tensors():
                given, accepted = [each[key] for each in inputs], None
                for rank, exchanges in enumerate(results):
                    result = exchanges[exchange][key]
                    if not _is_same(result, accepted):
                        if problem := self._problem(trial, key, given, result, compare):
                            place = f"in exchange {exchange + 1} on rank {rank}"
                            raise FailedError(f"{place}, {trial.names[key]!r} {problem}")
                        accepted = result

    def verify_layouts(self, trial: Trial, layouts: Iterable[str] = LAYOUTS) -> None:
        for layout in layouts:
            self.verify(replace(trial, layout=layout))

    def _problem(
        self, trial: Trial, key: str, given: list[Any], result: Any, compare: bool
    ) -> str | None:
        like = trial.tensors()[key]
        fills_in = schedule.lets_ranks_drift(self.strategy) and not trial.freeze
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
        if not as_float64(result).isfinite().all():
            return f"is not finite: {show(result)}"
        if compare and trial.op in ops.OPS and like.numel():
            expected = exact(trial, given)
            inexact = like.is_floating_point() or like.is_complex()
            size = max(float(as_float64(v).abs().max()) for v in given if v is not None) * self.size
            if (as_float64(result) - expected).abs().max() > (
                4 * torch.finfo(like.dtype).eps * size if inexact else 0.5
            ):
                seen = ", ".join("none" if value is None else show(value) for value in given)
                return f"is {show(result)}, and the {trial.op} of {seen} is {show(expected)}"
        return None
