"""Joining tensors into one vector, and splitting it again."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from aggbench.errors import InputError


def cuda_device() -> torch.device:
    """The device that `use_cuda=True` stands for."""
    if not torch.cuda.is_available():
        raise InputError("use_cuda=True needs a GPU, and torch finds none: leave use_cuda out")
    return torch.device("cuda", torch.cuda.current_device())


def densified(tensor: Tensor) -> Tensor:
    """`to_dense` loses the gradient of a sparse table of width 1, whose values have no stride."""
    if not tensor.is_sparse or not tensor.sparse_dim():
        return tensor.to_dense()
    dense = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    tensor = tensor.coalesce()
    return dense.index_put_(tuple(tensor.indices()), tensor.values())


def pack_tensors(
    tensors: Iterable[Tensor], use_cuda: bool = False
) -> tuple[Tensor, list[int], list[torch.Size]]:
    """Copy tensors into one flat vector, of a dtype that holds them all.

    Args:
        tensors: of any shapes. Sparse ones are made dense.
        use_cuda: put the vector on the GPU, rather than on the first tensor's device.

    Returns:
        The vector, the n + 1 offsets that bound the tensors in it, and their n sizes.

    Examples:
        >>> import aggbench, torch
        >>> aggbench.pack_tensors([torch.ones(1, 2), torch.zeros(1)])
        (tensor([1., 1., 0.]), [0, 2, 3], [torch.Size([1, 2]), torch.Size([1])])
    """
    tensors = list(tensors)
    device = cuda_device() if use_cuda else tensors[0].device if tensors else None
    flat = [densified(tensor.detach()).reshape(-1).to(device) for tensor in tensors]
    vector = torch.cat(flat) if flat else torch.empty(0, device=device)
    return vector, list(accumulate(map(len, flat), initial=0)), [t.shape for t in tensors]


def unpack_tensors(
    vector: Tensor, offsets: Sequence[int], sizes: Sequence[Sequence[int]]
) -> list[Tensor]:
    """Split a vector from `pack_tensors` into its tensors again.

    Args:
        vector: the flat vector, or another of its length.
        offsets: as `pack_tensors` returned them.
        sizes: as `pack_tensors` returned them.

    Returns:
        The tensors, as views of the vector.

    Examples:
        >>> import aggbench, torch
        >>> vector, offsets, sizes = aggbench.pack_tensors([torch.ones(1, 2), torch.zeros(1)])
        >>> aggbench.unpack_tensors(vector + 1, offsets, sizes)
        [tensor([[2., 2.]]), tensor([1.])]
    """
    if len(offsets) != len(sizes) + 1 or offsets[-1] != vector.numel():
        raise InputError(
            f"these offsets and sizes do not describe a vector of {vector.numel()} elements: "
            "pass those that pack_tensors returned with it"
        )
    return [
        vector[a:b].view(*[size]) for (a, b), size in zip(pairwise(offsets), sizes, strict=True)
    ]
