"""A coordinate-wise median, which a minority of ranks with wild gradients cannot drag away.

aggbench check --strategy examples/median.py:Median
aggbench run --strategy examples/median.py:Median --model mlp --world-size 3
"""

import torch.distributed as dist

from aggbench import Aggregation


class Median(Aggregation):
    ops = ("avg",)
    claims = frozenset({"agrees"})  # A median does not aim at the mean.

    def _agg(self, data, op, denom=None):
        size = dist.get_world_size(self.group)
        everyone = data.new_empty(size, *data.shape)
        dist.all_gather(list(everyone), data, group=self.group)
        ordered = everyone.sort(dim=0).values
        return ordered[(size - 1) // 2] / 2 + ordered[size // 2] / 2
