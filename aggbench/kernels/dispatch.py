"""Chooses among an operation's plain torch reference and its fused versions for CPU and GPU."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from aggbench.errors import summarize

P = ParamSpec("P")
R = TypeVar("R")

KINDS = ("fused", "torch")

#: A further kind, which treats host tensors as a GPU's. Triton's interpreter can then run them.
AS_IF_GPU = "as if on a GPU"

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


def is_accelerator(device: torch.device) -> bool:
    """Whether to read a value that is there would make the host wait."""
    return device.type != "cpu" or _kind == AS_IF_GPU


def is_fused(device: torch.device) -> bool:
    """Whether tensors that are there get the fused kernels for the CPU."""
    return _kind == "fused" and device.type == "cpu"


def _current(device: torch.device) -> Any:
    """Triton launches on the current device, whatever the tensors'."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


@cache
def has_triton(device: torch.device) -> bool:
    """Whether the GPU kernels work there. If Triton is installed and they do not, it warns."""
    if find_spec("triton") is None:
        return False
    try:
        fill = import_module("aggbench.kernels.gpu.fill")
        trial = torch.zeros(1, device=device)
        with _current(device):
            fill.fill_unless_set(trial, trial.bool(), 1)
    except Exception as error:
        cause = summarize(error).splitlines()[0]
        warnings.warn(
            f"aggbench is using plain torch ops, since Triton fails: {cause}", stacklevel=2
        )
        return False
    return True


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
        self._on_gpu: str | None = None
        self._suits_gpu: Callable[..., bool] = _float32
        self.__doc__ = reference.__doc__

    def fused(
        self, suits: Callable[..., bool] = _float32
    ) -> Callable[[Callable[P, R]], Callable[P, R]]:
        """Decorates the version for CPU arguments that it `suits`: by default, float32 ones."""

        def register(function: Callable[P, R]) -> Callable[P, R]:
            self._fused, self._suits = function, suits
            return function

        return register

    def on_gpu(self, module: str, suits: Callable[..., bool] = _float32) -> None:
        """That module of `gpu` has a function of this name, for CUDA arguments that it `suits`.

        It is imported when it is first called, and never gets an empty tensor.
        """
        self._on_gpu, self._suits_gpu = f"aggbench.kernels.gpu.{module}", suits

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0][0] if isinstance(args[0], list) else args[0]
        if _kind == "fused" and first.is_cpu:
            return (self._fused if self._suits(*args) else self.reference)(*args, **kwargs)
        is_gpus = _kind == AS_IF_GPU or (_kind == "fused" and first.is_cuda)
        if (
            is_gpus
            and has_triton(first.device)
            and self._on_gpu
            and self._suits_gpu(*args)
            and all(a.numel() for a in args if isinstance(a, torch.Tensor))
        ):
            version: Callable[P, R] = getattr(import_module(self._on_gpu), self.reference.__name__)
            with _current(first.device):
                return version(*args, **kwargs)
        return self.reference(*args, **kwargs)
