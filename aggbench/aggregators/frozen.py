"""Frozen weights that all ranks share stay out of an exchange, which would only disturb them."""

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.aggregators import schedule
from aggbench.aggregators.agreement import checksum
from aggbench.aggregators.state import State
from aggbench.backend import routes
from aggbench.packing.model import DENSE, FROZEN, MISSING, Weights

if TYPE_CHECKING:
    from aggbench.aggregators.base import Aggregation

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _signature(weight: Tensor) -> int:
    """The sum of its bits, which takes one pass on any device. A version would miss `.data`."""
    data = torch.view_as_real(weight.data) if weight.is_complex() else weight.data
    integers = _INTEGERS[data.itemsize]
    return int(data.view(integers).sum(dtype=integers))


class Frozen:
    """The ranks compare their frozen weights whenever the set of them changes, or one of them.

    One that differs between ranks is exchanged like any other.
    """

    def __init__(self, strategy: "Aggregation") -> None:
        # An exchange among all ranks makes weights equal, so there they get a second comparison.
        self._tries = 1 if strategy.neighbors_only else 2
        self._cycle = schedule.cycle(strategy)
        self._compared: list[int] = []
        self._shared: dict[int, int] = {}
        self._unsettled = False

    def mark(self, weights: Weights, presence: list[int], state: State) -> bool:
        """Put `FROZEN` in `presence`, and say whether the ranks have to compare again."""
        frozen = []
        for index in weights.frozen():
            name, known = weights.entries[index].name, self._shared.get(index)
            if known is not None and known != _signature(weights.members[index]):
                self._unsettled = True
            if presence[index] and state.differed.get(name, 0) < self._tries:
                presence[index] = FROZEN
                frozen.append(index)
        is_new, self._compared = frozen != self._compared, frozen
        return is_new or self._unsettled

    def compare(
        self, weights: Weights, agreed: list[int], state: State, group: dist.ProcessGroup | None
    ) -> None:
        """`agreed` has `FROZEN` where all ranks do."""
        frozen = [index for index, code in enumerate(agreed) if code == FROZEN]
        mine = [checksum([weights.members[index]]) for index in frozen]
        everyone = routes.gather_objects(mine, group) if frozen else []
        self._shared, self._unsettled = {}, False
        for index, *sums in zip(frozen, *everyone, strict=True):
            if len({*sums}) == 1:
                self._shared[index] = _signature(weights.members[index])
            else:
                name = weights.entries[index].name
                count = state.differed.get(name, 0) + (state.calls % self._cycle == 0)
                state.differed[name] = count
                self._unsettled |= count < self._tries
        state.forget([weights.entries[index].name for index in self._shared])
        self._compared = [
            index
            for index in self._compared
            if state.differed.get(weights.entries[index].name, 0) < self._tries
        ]

    def leave_out(self, presence: list[int]) -> list[int]:
        if not self._shared and FROZEN not in presence:
            return presence
        return [MISSING if i in self._shared else code and DENSE for i, code in enumerate(presence)]
