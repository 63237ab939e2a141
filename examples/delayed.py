"""All-reduce with a delay of one step: a gradient travels while the next one is computed.

aggbench check --strategy examples/delayed.py:DelayedAllReduce
aggbench train --strategy examples/delayed.py:DelayedAllReduce --link 300mbit
"""

import torch.distributed as dist

from aggbench import Aggregation


class DelayedAllReduce(Aggregation):
    """Each call gives the mean of the call before it, and the first gives zeros."""

    ops = ("avg",)
    target = "grads"
    claims = frozenset({"agrees", "tracks_mean"})

    def _agg_bucket(self, bucket, op):
        mean = bucket.state_tensor("mean")  # The last call's all-reduce has ended by now.
        result = mean.clone()
        bucket.add_to(mean, 1 / bucket.divisor(op), keep=0)
        bucket.defer(dist.all_reduce(mean, group=self.group, async_op=True))
        return result
