"""Which samples each rank trains on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, TensorDataset, default_collate

from aggbench import comm
from aggbench.training import DistributedSamplerWrapper
from aggbench.training.feeding import moved


def fetch(data: Any, indices: Sequence[int], device: torch.device) -> tuple[Any, Any]:
    """The inputs and the targets of a batch. One of dicts is both."""
    if type(data) is TensorDataset:
        batch = data[torch.tensor(indices)]
    else:
        batch = default_collate([data[index] for index in indices])
    batch = moved(batch, device)
    inputs, targets = (batch, batch) if isinstance(batch, Mapping) else batch
    return inputs, targets


def forward(model: nn.Module, inputs: Any, targets: Any) -> Any:
    """The output for what `fetch` gave."""
    is_dict = inputs is targets and isinstance(inputs, Mapping)
    return model(**inputs) if is_dict else model(inputs)


def _labels(data: Any, indices: Sequence[int]) -> Any:
    targets = fetch(data, indices, torch.device("cpu"))[1]
    return targets.get("labels") if isinstance(targets, Mapping) else targets


def in_batches(indices: Iterable[int], size: int) -> Iterable[list[int]]:
    return BatchSampler(indices, size, drop_last=False)


def _by_label(data: Any) -> Tensor:
    """The indices sorted by target if that is one number, or else as they are."""
    everything, first = range(len(data)), _labels(data, [0])
    if not isinstance(first, Tensor) or first.numel() > 1:
        return torch.tensor(everything)
    labels = [_labels(data, part).flatten() for part in in_batches(everything, 1024)]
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
