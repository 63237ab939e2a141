"""Averaging with neighbours."""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from aggbench.aggregators.neighbors import NeighborAggregation, mix
from aggbench.errors import InputError, whole_number
from aggbench.packing.layers import Layers


class DecentralizedAggregation(NeighborAggregation):
    """Each rank takes a weighted mean of its neighbourhood, which keeps the mean of all ranks.

        x[i] = Σ W[i, j] · x[j]

    With `min` and `max` it takes the extreme instead.

    Args:
        rank: if given, it must be this process's rank in the group.
        neighbors: this rank's own neighbours, in place of a topology. They get Metropolis weights.
        topology: anything that `aggbench.topology.create` accepts.
        rounds: rounds of mixing in each call.
        seed: for the topology `random`.

    Lian et al., "Can Decentralized Algorithms Outperform Centralized Algorithms?", 2017.
    """

    ops = ("avg", "min", "max")
    _elementwise = True

    def __init__(
        self,
        rank: int | None = None,
        neighbors: Iterable[int] | None = None,
        use_cuda: bool = False,
        *,
        topology: Any = "ring",
        rounds: int = 1,
        seed: int = 0,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(use_cuda, group=group)
        if neighbors is not None:
            if not (isinstance(topology, str) and topology == "ring"):
                raise InputError("neighbors and topology both describe the graph: pass only one")
            if not isinstance(neighbors, Iterable):
                raise InputError(f"neighbors must be a list of ranks, not {neighbors!r}")
            # Whether they are in range is checked later, so that all ranks raise together.
            neighbors = [whole_number("a neighbour", peer, -(2**31)) for peer in neighbors]
        self.rounds = whole_number("rounds", rounds, 1)
        self._use_topology(topology, seed, neighbors)
        self._expect(rank=rank)

    def _reduce(self, layers: Layers, op: str, denom: Any) -> None:
        for index in range(self.rounds):
            mix(layers.tensors(), self._round(index, self.rounds), op, self.group, layers.pack)
