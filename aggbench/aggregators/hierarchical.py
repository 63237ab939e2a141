"""Two levels: exact within a host, and any strategy between hosts."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from aggbench import ALLREDUCE_AGGREGATION_OPS, Aggregation, Bucket, Hosts, create_child, exchanges
from aggbench.errors import InputError


class HierarchicalAggregation(Aggregation):
    """Only a host's mean crosses its link, and each of the host's ranks takes a shard of it there.

        shard = this rank's part of the host's mean        (reduce-scatter within the host)
        shard = between(shard)                             (with one rank of every other host)
        result = the shards of the host's ranks            (all-gather within the host)

    So a rank has only its shard's work and state. On one host, gradients are simply all-reduced.

    If `between` is for weights, as `diloco` and `gossip` are, a host's ranks act as one worker.
    `agg_grad` then averages their gradients within the host, and `agg_model` does the above. Call
    both in every step, or let `AggregatingOptimizer` do so.

    Args:
        between: a strategy, or its spec. Its ranks are the hosts.
        ranks_per_host: so many consecutive ranks count as a host. By default the hosts are found.

    Example:
        HierarchicalAggregation("qsgd:bits=4")
    """

    _agg_hosts: Hosts
    _agg_ignores_shapes = True

    def __init__(
        self,
        between: Any = "allreduce",
        ranks_per_host: int | None = None,
        use_cuda: bool = False,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(use_cuda, group=group)
        self._agg_hosts = Hosts(ranks_per_host)
        self.between = child = create_child("between", between)
        if child.group is not None:
            raise InputError(
                f"between gets a group with one rank of each host, and this {type(child).__name__} "
                "has one of its own: leave it out"
            )
        ops = [child.ops] if isinstance(child.ops, str) else child.ops
        self.ops = [op for op in ops if op in ALLREDUCE_AGGREGATION_OPS]
        self.claims, self.neighbors_only = child.claims, child.neighbors_only
        self._agg_needs_plain_sgd = child._agg_needs_plain_sgd
        drifts = child.neighbors_only or child.period > 1
        self.target = child.target or ("weights" if drifts else None)
        self.period = child.period if self.target == "weights" else 1
        if self.target == "weights":
            self._agg_fragments, self._agg_delay = child._agg_fragments, child._agg_delay

    def _agg_bucket(self, bucket: Bucket, op: str) -> Iterator[Any]:
        hosts = self._agg_hosts
        hosts.connect(self)
        if hosts.count == 1 and self.target != "weights":
            yield from exchanges.exact(bucket, op)
            return
        shard = hosts.reduce_scatter(bucket, op)
        yield from hosts.between(self.between, shard, op)
        hosts.all_gather(bucket)
