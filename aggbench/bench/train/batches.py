"""Which samples each rank trains on."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, TensorDataset, default_collate

from aggbench import comm
from aggbench.training import DistributedSamplerWrapper
from aggbench.training.feeding import moved


def fetch(data: Any, indices: Sequence[int], device: torch.device) -> tuple[Any, Any]:
    """The inputs and the targets of a batch."""
    if type(data) is TensorDataset:
        batch = data[torch.tensor(indices)]
    else:
        batch = default_collate([data[index] for index in indices])
    inputs, targets = moved(batch, device)
    return inputs, targets


def in_batches(indices: Iterable[int], size: int) -> Iterable[list[int]]:
    return BatchSampler(indices, size, drop_last=False)


def _by_label(data: Any) -> Tensor:
    """The indices sorted by target if that is one number, or else as they are."""
    everything, cpu = range(len(data)), torch.device("cpu")
    first = fetch(data, [0], cpu)[1]
    if not isinstance(first, Tensor) or first.numel() > 1:
        return torch.tensor(everything)
    labels = [fetch(data, part, cpu)[1].flatten() for part in in_batches(everything, 1024)]
    return torch.cat(labels).argsort(stable=True)


def stream(data: Any, batch_size: int, seed: int, skew: bool) -> Iterator[list[int]]:
    """This rank's batches, without end. With `skew` it keeps to one stretch of the data."""
    if skew:
        stretch = _by_label(data).tensor_split(comm.world_size())[comm.rank()].tolist()
        sampler = DistributedSamplerWrapper(stretch, 1, 0, seed=seed)
    else:
        sampler = DistributedSamplerWrapper(range(len(data)), seed=seed)

    def passes() -> Iterator[int]:
        for epoch in count():
            sampler.set_epoch(epoch)
            yield from sampler

    return iter(in_batches(passes(), batch_size))
