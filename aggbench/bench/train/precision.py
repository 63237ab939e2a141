"""A task's model in another dtype."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from aggbench import trees


def _cast(dtype: torch.dtype, tree: Any) -> Any:
    def cast(_: object, leaf: Any) -> Any:
        return leaf.to(dtype) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf

    return trees.rebuilt(tree, cast)


def _cast_inputs(dtype: torch.dtype, _: nn.Module, args: Any, kwargs: Any) -> Any:
    return _cast(dtype, (args, kwargs))


def _widen_output(_: nn.Module, __: Any, output: Any) -> Any:
    return _cast(torch.float32, output) if isinstance(output, Tensor | tuple) else output


def convert(model: nn.Module, dtype: torch.dtype) -> None:
    """Its weights, gradients and floating inputs get that dtype. The loss is given float32."""
    model.to(dtype)
    model.register_forward_pre_hook(partial(_cast_inputs, dtype), with_kwargs=True)
    model.register_forward_hook(_widen_output)
