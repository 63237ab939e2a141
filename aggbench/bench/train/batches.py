"""Which samples each rank trains on."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate


def fetch(data: Any, indices: Tensor, device: torch.device) -> tuple[Any, Any]:
    """The inputs and the targets of a batch."""
    if type(data) is TensorDataset:
        inputs, targets = data[indices]
    else:
        inputs, targets = default_collate([data[index] for index in indices.tolist()])
    return _moved(inputs, device), _moved(targets, device)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {key: _moved(item, device) for key, item in value.items()}
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    return value.to(device) if isinstance(value, Tensor) else value


def _by_label(data: Any) -> Tensor:
    """The indices sorted by target if that is one number, or else as they are."""
    everything, cpu = torch.arange(len(data)), torch.device("cpu")
    first = fetch(data, everything[:1], cpu)[1]
    if not isinstance(first, Tensor) or first.numel() > 1:
        return everything
    labels = torch.cat([fetch(data, part, cpu)[1].flatten() for part in everything.split(1024)])
    return labels.argsort(stable=True)


def stream(
    data: Any, batch_size: int, rank: int, world_size: int, seed: int, skew: bool
) -> Iterator[Tensor]:
    """Batches of indices without end, from this rank's shard, which is shuffled for each pass."""
    generator = torch.Generator().manual_seed(seed)
    order = _by_label(data) if skew else torch.randperm(len(data), generator=generator)
    return _passes(order.tensor_split(world_size)[rank], batch_size, generator)


def _passes(shard: Tensor, batch_size: int, generator: torch.Generator) -> Iterator[Tensor]:
    waiting = shard[:0]
    while True:
        while len(waiting) < batch_size:
            waiting = torch.cat([waiting, shard[torch.randperm(len(shard), generator=generator)]])
        yield waiting[:batch_size]
        waiting = waiting[batch_size:]
