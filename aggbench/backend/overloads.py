"""The short forms of a group's methods, such as `group.broadcast(tensor, 0)`.

torch defines them in its C++ bindings, which a method written in Python hides. Each function here
has the signature of a short form, and returns the arguments of the long one.
"""

from collections.abc import Callable
from datetime import timedelta
from functools import wraps
from typing import Any

import torch.distributed as dist
from torch import Tensor

from aggbench.backend.work import Work

_SUM = dist.ReduceOp.SUM

Arguments = tuple[Any, ...]
Timeout = timedelta | None
Method = Callable[..., Work]


def options(timeout: Timeout = None, root: int = 0, op: Any = _SUM) -> Any:
    """Those of a reduce, since they have every field that any call reads."""
    opts: Any = dist.ReduceOptions()
    opts.rootRank, opts.reduceOp = root, op
    if timeout is not None:
        opts.timeout = timeout
    return opts


#: The options of a call that was given none: asynchronous, a sum, and rank 0 as the root.
DEFAULTS = options()


def also(short_form: Callable[..., Arguments]) -> Callable[[Method], Method]:
    """Let a method take its short form, which has a timeout or a tensor outside any list."""

    def decorate(method: Method) -> Method:
        @wraps(method)
        def overloaded(self: Any, *args: Any, **kwargs: Any) -> Work:
            if "opts" in kwargs or (args and hasattr(args[-1], "asyncOp")):
                return method(self, *args, **kwargs)
            given = (*args, *kwargs.values())
            if any(isinstance(each, Tensor | timedelta | None) for each in given):
                return method(self, *short_form(*args, **kwargs))
            return method(self, *args, **kwargs)

        return overloaded

    return decorate


def allreduce(tensors: list[Tensor] | Tensor, op: Any = None, timeout: Timeout = None) -> Arguments:
    listed = [tensors] if isinstance(tensors, Tensor) else tensors
    return listed, options(timeout, op=_SUM if op is None else op)


def broadcast(tensor: Tensor, root: int, timeout: Timeout = None) -> Arguments:
    return [tensor], options(timeout, root)


def reduce(tensor: Tensor, root: int, op: Any = _SUM, timeout: Timeout = None) -> Arguments:
    return [tensor], options(timeout, root, op)


def allgather(
    output_tensors: list[Tensor], input_tensor: Tensor, timeout: Timeout = None
) -> Arguments:
    return [output_tensors], [input_tensor], options(timeout)


def gather(
    output_tensors: list[Tensor], input_tensor: Tensor, root: int, timeout: Timeout = None
) -> Arguments:
    return [output_tensors], [input_tensor], options(timeout, root)


def scatter(
    output_tensor: Tensor, input_tensors: list[Tensor], root: int, timeout: Timeout = None
) -> Arguments:
    return [output_tensor], [input_tensors], options(timeout, root)


def reduce_scatter(
    output: Tensor, input: list[Tensor], op: Any = _SUM, timeout: Timeout = None
) -> Arguments:
    return [output], [input], options(timeout, op=op)


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: list[int],
    input_split_sizes: list[int],
    timeout: Timeout = None,
) -> Arguments:
    return output, input, output_split_sizes, input_split_sizes, options(timeout)


def barrier(timeout: Timeout = None) -> Arguments:
    return (options(timeout),)
