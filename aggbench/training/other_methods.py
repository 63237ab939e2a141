"""Calling a method that only the wrapped optimizer has, and learning whether it was a step."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from aggbench.aggregators.agreement import signature


class _GradientReads(TorchFunctionMode):
    """Notes the weights' signatures when a gradient first goes into an operation."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        self._gradients = {id(p.grad) for p in parameters if p.grad is not None}
        self.weights: list[int] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (*args, *(kwargs or {}).values())
        lists = [each if isinstance(each, list | tuple) else [each] for each in given]
        is_read = any(id(item) in self._gradients for each in lists for item in each)
        if is_read and self.weights is None:
            self.weights = [*map(signature, self._parameters)]
        return func(*args, **kwargs or {})


def call(method: Callable[[], Any], parameters: list[Tensor]) -> tuple[Any, bool]:
    """Its result, and whether it used a gradient and then changed a weight."""
    with _GradientReads(parameters) as reads:
        result = method()
    return result, reads.weights is not None and reads.weights != [*map(signature, parameters)]
