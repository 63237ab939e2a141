"""Routing the one functional collective that torch's C++ would hand straight to gloo.

C++ reaches a Python group's methods only where torch has written a trampoline, and
`all_gather_single` has none. Compiled FSDP2 calls it, through `all_gather_into_tensor_out`.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from aggbench import torch_private
from aggbench.backend.derived import DerivedCalls


@torch_private.never_compiled
def _all_gather_out(
    stock_kernel: Any, keys: Any, input: Tensor, size: int, name: Any, *, out: Tensor
) -> Tensor:
    group = torch_private.named_group(name)
    if isinstance(group, DerivedCalls):
        torch_private.register_work(out, group.all_gather_single(out, input))
    else:
        stock_kernel.call_boxed(keys, input, size, name, out=out)
    return out


@cache
def install() -> torch.library.Library:
    """The kernels stay registered while the library lives, which is in this function's cache."""
    namespace, _, name = torch_private.ALL_GATHER_OUT.partition("::")
    library = torch.library.Library(namespace, "IMPL")
    for device in ("CPU", "CUDA"):
        stock_kernel = torch.library.get_kernel(torch_private.ALL_GATHER_OUT, device)
        library.impl(name, partial(_all_gather_out, stock_kernel), device, with_keyset=True)
    return library
