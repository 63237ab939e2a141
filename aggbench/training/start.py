"""Starting all ranks from rank 0's weights, without harm to a run that is being resumed."""

from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import Tensor, nn

from aggbench import comm
from aggbench.aggregators import agreement
from aggbench.aggregators.agreement import bytes_of, checksum
from aggbench.packing import dtensors
from aggbench.packing.model import Weights
from aggbench.torch_private import local_tensor


class CommonStart:
    """Gives every rank rank 0's parameters and buffers, and remembers those that it replaced.

    `others` are the ids of parameters that another optimizer is training, which stay.
    """

    def __init__(
        self, model: nn.Module, group: dist.ProcessGroup | None, others: Collection[int]
    ) -> None:
        self._model = model
        self._replaced: dict[int, Tensor] = {}
        if comm.world_size(group=group) == 1:
            return
        weights = Weights(model, buffers=True)
        dtensors.require_replicas(weights.members, group)
        dtensors.reshard(model)
        lines = agreement.describe(weights.entries, "AggregatingOptimizer")
        agreement.Agreement().reach(lines, agreement.digest(lines), [], group)
        for index, member in enumerate(weights.members):
            first = comm.broadcast(own := local_tensor(member), group=group)
            if id(member) not in others and not torch.equal(bytes_of(own), bytes_of(first)):
                self._replaced[index] = own.detach().cpu().clone()
                own.data.copy_(first)

    def _members(self) -> list[Tensor]:
        return [*map(local_tensor, Weights(self._model, buffers=True).members)]

    def checksum(self) -> int:
        """Of this rank's weights as they are now."""
        return checksum(self._members())

    def undo_if(self, saved: int) -> None:
        """Put back what was replaced, if that was this rank's part of a checkpoint."""
        members = self._members()
        if self._replaced and saved == checksum(
            [self._replaced.get(i, m) for i, m in enumerate(members)]
        ):
            dtensors.reshard(self._model)
            for index, own in self._replaced.items():
                members[index].data.copy_(own)
        self.forget()

    def forget(self) -> None:
        self._replaced.clear()
