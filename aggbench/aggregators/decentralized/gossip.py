"""Averaging with neighbours."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch.distributed as dist

from aggbench import Aggregation, Bucket, exchanges
from aggbench.errors import whole_number


class DecentralizedAggregation(Aggregation):
    """Gossip: each rank takes a weighted mean of its neighbourhood, which keeps the global mean.

        x[i] = Σ W[i, j] · x[j]

    It takes weights or gradients. With the ops `min` and `max` it takes the neighbourhood's extreme
    instead. After its first call, a rank waits for its neighbours only. The ranks' results differ,
    so average the weights before you evaluate or export. `decentralized` is an alias.

    From [Lian et al., 2017](https://arxiv.org/abs/1705.09056).

    Args:
        rank: if given, it must be this process's rank in the group. It is no option of a spec.
        neighbors: this rank's own neighbours, in place of a topology. They get Metropolis weights.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        topology: anything that `aggbench.topology.create` accepts.
        rounds: rounds of mixing in each call.
        seed: for the topology `random`.
        group: the process group; by default all ranks.

    Examples:
        >>> import aggbench, torch
        >>> aggbench.create("gossip:topology=ring,rounds=2").ops
        ('avg', 'min', 'max')
        >>> ring = aggbench.topology.create("ring", 4).matrix()
        >>> (ring @ ring @ [9, 0, 0, 0]).round(6)  # What those two rounds do on four ranks.
        array([3., 2., 2., 2.])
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
