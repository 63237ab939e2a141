"""Averaging with neighbours."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch.distributed as dist

from aggbench import Aggregation, Bucket, exchanges
from aggbench.errors import whole_number


class DecentralizedAggregation(Aggregation):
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
    neighbors_only = True
    claims = frozenset({"consensus"})
    _agg_elementwise = True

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
        self.rounds = whole_number("rounds", rounds, 1)
        self._neighbors = exchanges.Neighbors(topology, seed=seed, neighbors=neighbors)
        self._agg_expect(rank=rank)

    def _agg_check(self, world_size: int, names: Sequence[str] | None) -> None:
        self._neighbors.check(world_size)

    def _agg_bucket(self, bucket: Bucket, op: str) -> Any:
        return self._neighbors.mix(bucket, op, rounds=self.rounds)
