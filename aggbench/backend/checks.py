"""The arguments that the backend refuses. A group of one refuses what a larger one would."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

_BITWISE = (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR)
_ORDERING = (dist.ReduceOp.MIN, dist.ReduceOp.MAX)


def one_tensor(method: str, tensors: list[Any]) -> None:
    """gloo takes several as replicas on this rank's devices, which torch no longer uses."""
    if len(tensors) != 1:
        coalesced = ", or use allreduce_coalesced" * (method == "allreduce")
        raise ValueError(
            f"{method} takes a list of one tensor, not of {len(tensors)}: call it for each"
            + coalesced
        )


def one_for_each_rank(method: str, tensors: list[Tensor], size: int) -> None:
    if len(tensors) != size:
        raise ValueError(f"{method} needs a tensor for each of {size} ranks, not {len(tensors)}")


def one_dtype(method: str, tensors: list[Tensor]) -> None:
    """The transports move bytes, which another dtype would silently reinterpret."""
    dtype = tensors[0].dtype
    for tensor in tensors:
        if tensor.dtype is not dtype:
            raise ValueError(f"{method} needs tensors of one dtype, not {dtype} and {tensor.dtype}")


def same_size(method: str, output: Tensor, input: Tensor) -> None:
    """For the part that a rank passes to itself."""
    if output.numel() != input.numel():
        raise ValueError(
            f"in {method} this rank's own part has {input.numel()} elements, but its output has "
            f"{output.numel()}: give them one size"
        )


def rank_exists(rank: int, size: int) -> None:
    if not 0 <= rank < size:
        raise ValueError(f"there is no rank {rank} in a group of {size}")


def reducible(tensor: Tensor, op: Any) -> None:
    if op == dist.ReduceOp.PREMUL_SUM:
        raise ValueError("PREMUL_SUM is NCCL's alone: multiply first, and use SUM")
    if op in _BITWISE and (tensor.is_floating_point() or tensor.is_complex()):
        raise ValueError(f"{op.name} is for integers, not {tensor.dtype}: use another op")
    if op in _ORDERING and tensor.is_complex():
        raise ValueError(f"complex numbers have no {op.name}: reduce torch.view_as_real of them")


def split_bytes(tensor: Tensor, rows: list[int], size: int) -> list[int]:
    """The bytes of each rank's rows of an all-to-all. With no `rows`, the parts are equal."""
    total = len(tensor) if tensor.dim() else 1
    rows = rows or [total // size] * size
    if len(rows) != size or sum(rows) != total or min(rows) < 0:
        raise ValueError(f"cannot split {total} rows among {size} ranks as {rows}")
    return [count * tensor.nbytes // max(total, 1) for count in rows]
