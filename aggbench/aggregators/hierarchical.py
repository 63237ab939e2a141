"""Two levels: exact within a host, and any strategy between hosts."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from aggbench import ALLREDUCE_AGGREGATION_OPS, Aggregation, Bucket, Hosts, create_child, exchanges
from aggbench.errors import InputError


class HierarchicalAggregation(Aggregation):
    """Average exactly within each host, and use another strategy between hosts.

        shard = this rank's part of the host's mean        (reduce-scatter within the host)
        shard = between(shard)                             (with one rank of every other host)
        result = the shards of the host's ranks            (all-gather within the host)

    A flat strategy sends every rank's message over its host's link; this sends only the host's
    mean. A rank encodes only its shard, and keeps only its shard's residual. On a single host,
    gradients are all-reduced exactly and `between` never runs.

    **Shards.** A shard is an equal piece of every layer. It is some whole layers, dealt out by
    size, if `between` needs their shapes: `powersgd`, `demo`, a DCT, anything that contains one,
    and a strategy or codec of yours that does not declare that it ignores shapes. `topk` and
    `randomk` keep their ratio of each shard. An infinity or a NaN reaches every rank, in the shard
    that had it.

    **Weights.** If `between` is for weights or lets ranks drift, as `diloco` and `gossip` do, a
    host is one worker. `agg_grad` then averages gradients within the host, so that its ranks keep
    the same weights and skip a step together after an overflow, and `agg_model` does the above.
    Call both in every step, or let `AggregatingOptimizer` do so. The DDP hook refuses such a
    strategy.

    **Checkpoints.** Each rank saves its shard's state. With another number of ranks on a host,
    residuals are dropped with a warning, and a state for weights is refused.

    Args:
        between: a strategy, or its spec. Its ranks are the hosts.
        ranks_per_host: so many consecutive ranks count as a host. By default the hosts are those of
            the emulated cluster, or else each `torchrun` agent or host name, found at the first
            call. Hosts of unequal size are refused; a number that divides all their sizes works.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        group: the process group; by default all ranks.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> strategy = aggbench.create("hierarchical:between=(diloco:period=30)")
        >>> strategy.target, strategy.period
        ('weights', 30)
        >>> model(torch.ones(4)).sum().backward()
        >>> strategy.agg_grad()(model)  # Within the host.
        >>> optimizer.step()
        >>> strategy.agg_model()(model)  # Between hosts, in every 30th step.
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
