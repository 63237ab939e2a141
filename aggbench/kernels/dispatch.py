"""Chooses between an operation's plain torch reference and its fused CPU version."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")

KINDS = ("fused", "torch")
_kind = "fused"


@contextmanager
def using(kind: str) -> Iterator[None]:
    """Run a block on the `fused` kernels, or on plain `torch` alone."""
    global _kind
    outer, _kind = _kind, kind
    try:
        yield
    finally:
        _kind = outer


def _float32(*arguments: Any) -> bool:
    tensors = [a[0] if isinstance(a, list) else a for a in arguments]
    return all(
        t.dtype == torch.float32 or not t.is_floating_point()
        for t in tensors
        if isinstance(t, torch.Tensor)
    )


class Operation(Generic[P, R]):
    """Decorates a reference. Tensors are contiguous, and those in a list share dtype and device."""

    def __init__(self, reference: Callable[P, R]) -> None:
        self.reference = self._fused = reference
        self._suits: Callable[..., bool] = _float32
        self.__doc__ = reference.__doc__

    def fused(
        self, suits: Callable[..., bool] = _float32
    ) -> Callable[[Callable[P, R]], Callable[P, R]]:
        """Decorates the version for CPU arguments that it `suits`: by default, float32 ones."""

        def register(function: Callable[P, R]) -> Callable[P, R]:
            self._fused, self._suits = function, suits
            return function

        return register

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0][0] if isinstance(args[0], list) else args[0]
        if _kind == "fused" and first.is_cpu and self._suits(*args):
            return self._fused(*args, **kwargs)
        return self.reference(*args, **kwargs)
