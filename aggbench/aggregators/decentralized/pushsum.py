"""Averaging on directed graphs."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist

from aggbench import Aggregation, Bucket, exchanges
from aggbench.errors import whole_number

# The key of w, as released checkpoints have it.
_WEIGHTS = "begun"


class PushSumAggregation(Aggregation):
    """Push-sum: gossip of weights on a directed graph, whose links may go one way only.

    Ranks push shares of a value x and of a weight w, whose ratio z tends to the mean:

        x = x + (z − last z)       the local update, added as it is
        x = W x,  w = W w
        z = x / w                  the model's weights

    Rebuilding x as w · z would scale each rank's update by its w, and bias training. The state is x
    − z. Every rank knows W, so w is worked out rather than sent. A 16-bit model's x travels in
    float32. After its first call, a rank waits for its neighbours only. The only op is `avg`.

    From [Assran et al., 2019](https://arxiv.org/abs/1811.10792).

    Args:
        topology: anything that `aggbench.topology.create` accepts with `directed=True`.
        rounds: rounds of mixing in each call.
        seed: for the topology `random`.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        group: the process group; by default all ranks.

    Examples:
        >>> import aggbench
        >>> aggbench.create("pushsum:topology=one-peer,rounds=2").target
        'weights'
        >>> graph = aggbench.topology.create("one-peer", 4, directed=True)
        >>> graph.matrix(1) @ graph.matrix(0) @ [8, 0, 0, 0]  # Those two rounds on four ranks.
        array([2., 2., 2., 2.])
    """

    ops = ("avg",)
    target = "weights"
    neighbors_only = True
    claims = frozenset({"consensus"})
    _agg_buffers_apart = _agg_ignores_shapes = True

    def __init__(
        self,
        topology: Any = "exponential",
        rounds: int = 1,
        seed: int = 0,
        use_cuda: bool = False,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(use_cuda, group=group)
        self.rounds = whole_number("rounds", rounds, 1)
        self._neighbors = exchanges.Neighbors(topology, seed=seed, directed=True)

    def _agg_check(self, world_size: int, names: Sequence[str] | None) -> None:
        self._neighbors.check(world_size)

    def _agg_bucket(self, bucket: Bucket, op: str) -> Iterator[Any]:
        matrices, x = self._neighbors.matrices(bucket, self.rounds), bucket.state_tensor("offset")
        rank, size = bucket.group.rank(), bucket.group.size()
        # Each layer has its w. A new layer or a new number of ranks starts the bucket
        # afresh. So does a module buffer, since a statistic must stay between the ranks' values.
        last, *others = (state.get(_WEIGHTS, ()) for state in bucket.layer_states)
        goes_on = len(last) == size and all(other == last for other in others)
        goes_on = goes_on and not bucket.holds_buffers
        w = np.array(last if goes_on else [1.0] * size)
        if any(replaced := bucket.replaced):
            for index in np.flatnonzero(replaced):  # Weights from outside are z, so x is w · z.
                bucket.split(x)[index].copy_(bucket.layers[index]).mul_(w[rank] - 1)

        bucket.add_to(x, keep=bool(goes_on))
        yield from self._neighbors.mix(bucket, op, x, rounds=self.rounds)
        for matrix in matrices:
            w = matrix @ w
        bucket.add_from(x, 1 / w[rank], keep=0)

        if bucket.add_to(x, -1) is not True:
            x.nan_to_num_(0, 0, 0)  # Or weights that are put right would become NaN again.
        saved = w.tolist()
        for state in bucket.layer_states:
            state[_WEIGHTS] = saved
