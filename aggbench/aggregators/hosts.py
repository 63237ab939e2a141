"""A group's ranks as hosts: the groups within and between them, and a bucket's way through both."""

import copy
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import exchanges
from aggbench.aggregators import children, overrides
from aggbench.aggregators.bucket import Bucket
from aggbench.aggregators.pending import PendingExchange
from aggbench.backend import hosts, routes
from aggbench.backend.default_group import backend_of, resolve
from aggbench.backend.group import Group, forbidden
from aggbench.backend.subgroups import Subgroup
from aggbench.errors import InputError, whole_number
from aggbench.packing.layout import Entry, Pack
from aggbench.packing.shards import Shards, owners, parameter_of

if TYPE_CHECKING:
    from aggbench.aggregators.base import Aggregation

# A mean of 16-bit values stays in range, where their sum may not.
_REDUCE_OPS = {
    "avg": dist.ReduceOp.AVG,
    "custom_avg": dist.ReduceOp.AVG,
    "sum": dist.ReduceOp.SUM,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}


class Hosts:
    """The hosts of a strategy's ranks, for a strategy with two levels such as `hierarchical`.

    Set it as the strategy's `_agg_hosts`. Each child then runs among the ranks that have the same
    place on their hosts. Under a strategy for weights, `agg_grad` and the optimizer wrapper average
    gradients within each host.

    A child's call without `group=self.group` would mix different shards, so the aggbench backend
    refuses it. Stock gloo and NCCL cannot: run `aggbench check` first, which tries a subgroup.

    Args:
        ranks_per_host: so many consecutive ranks of the group count as a host. By default the hosts
            are those of the emulated cluster, or else the real ones.

    Attributes:
        count: the number of hosts, once `connect` has found them.
        size: the number of ranks on each, likewise.

    Examples:
        >>> import aggbench, torch
        >>> class TwoLevels(aggbench.Aggregation):
        ...     def __init__(self):
        ...         self._agg_hosts, self.child = aggbench.Hosts(), aggbench.create("sign")
        ...
        ...     def _agg_bucket(self, bucket, op):
        ...         self._agg_hosts.connect(self)
        ...         shard = self._agg_hosts.reduce_scatter(bucket, op)
        ...         yield from self._agg_hosts.between(self.child, shard, op)
        ...         self._agg_hosts.all_gather(bucket)
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> model.weight.grad = torch.tensor([[1.0, -4.0, 2.0, 5.0]])
        >>> TwoLevels().agg_grad()(model)
        >>> model.weight.grad
        tensor([[ 3., -3.,  3.,  3.]])
    """

    def __init__(self, ranks_per_host: int | None = None) -> None:
        if ranks_per_host is not None:
            ranks_per_host = whole_number("ranks_per_host", ranks_per_host, 1)
        self.ranks_per_host = ranks_per_host
        self.count = self.size = 1
        self._parent: weakref.ref[dist.ProcessGroup] | None = None
        self._within: Subgroup | None = None
        self._between: Subgroup | None = None
        self._shards = weakref.WeakKeyDictionary[Pack, dict[object, Shards]]()
        self._gradient_mean: Aggregation | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy finds its hosts again, and shares the groups if it is in the same process."""
        return type(self), (self.ranks_per_host,)

    def _possible_counts(self, world_size: int) -> list[int]:
        """The numbers of hosts that so many ranks may turn out to be."""
        if self.ranks_per_host is None or world_size == 1:
            return [count for count in range(world_size, 0, -1) if world_size % count == 0]
        if world_size % self.ranks_per_host:
            raise InputError(
                f"{world_size} ranks do not make hosts of {self.ranks_per_host}: choose a "
                f"ranks_per_host that divides {world_size}"
            )
        return [world_size // self.ranks_per_host]

    def connect(self, strategy: "Aggregation") -> None:
        """Find the hosts and make their groups, unless that is done. All ranks call this.

        Args:
            strategy: the one that has this as its `_agg_hosts`.
        """
        group = resolve(strategy.group)
        if self._parent is not None and self._parent() is group:
            return
        members = self._members(group)
        me, count, size = dist.get_rank(), len(members), len(members[0])
        host = next(ranks for ranks in members if me in ranks)
        _require_fit(strategy, members)
        self._within = Subgroup.of(group, host) if size > 1 and count > 1 else None
        self._between = None
        if size > 1 and (count > 1 or strategy.target == "weights"):
            self._between = Subgroup.of(group, sorted(ranks[host.index(me)] for ranks in members))
        self.count, self.size, self._parent = count, size, weakref.ref(group)
        self._shards.clear()

    def _members(self, group: dist.ProcessGroup) -> list[list[int]]:
        """Each host's global ranks."""
        ranks = dist.get_process_group_ranks(group)
        if len({*(given := routes.gather_objects(self.ranks_per_host, group))}) > 1:
            raise InputError(f"ranks_per_host differs by rank, as {given}: pass the same on all")
        if self.ranks_per_host is None:
            host_of = hosts.of_ranks(group)
        else:
            self._possible_counts(len(ranks))
            host_of = [rank // self.ranks_per_host for rank in range(len(ranks))]
        if len({*(sizes := [*Counter(host_of).values()])}) > 1:
            raise InputError(
                f"the hosts have {sizes} ranks, and each rank needs a counterpart on every other "
                "host: start as many on each, or set ranks_per_host to a number that divides them "
                "all"
            )
        members: list[list[int]] = [[] for _ in sizes]
        for rank, host in sorted(zip(ranks, host_of, strict=True)):
            members[host].append(rank)
        return members

    def _group_within(self, strategy: "Aggregation") -> dist.ProcessGroup:
        """That of this rank's host, if it has several ranks."""
        return self._within.group if self._within else resolve(strategy.group)

    def _group_between(self, strategy: "Aggregation") -> dist.ProcessGroup | None:
        """That of the strategy's children, or its own until the hosts are known."""
        return self._between.group if self._between else strategy.group

    def reduce_scatter(self, bucket: Bucket, op: str) -> Bucket | None:
        """Reduce a bucket exactly within this host, and give each of its ranks a shard.

        Args:
            bucket: the bucket of this call.
            op: the op of this call.

        Returns:
            This rank's shard. It has a piece of every layer if all the strategy's children declare
                `_agg_ignores_shapes`. Otherwise it has some layers whole, and is None if this rank
                gets none.
        """
        strategy = bucket._strategy
        self._require_own_state(bucket)
        if self.size == 1:
            return bucket
        group, shards = self._group_within(strategy), self._shards_of(bucket)
        shards.copy_from(bucket.layers)
        if strategy.target == "weights" and op == "avg":
            _prefer_replaced(bucket, shards.buffer, group)
        if isinstance(group, Group) or _is_on_nccl(shards.buffer, group):
            dist.reduce_scatter(shards.rows[group.rank()], shards.rows, _REDUCE_OPS[op], group)
        else:  # Stock gloo's reduce-scatter is an all-reduce too, and has no mean.
            local = copy.copy(bucket)
            local.group, local.async_op, local.denom = group, False, self.size
            PendingExchange(local, exchanges.exact(local, op, shards.buffer)).finish()
        if shards.pack is None:
            return None
        shard = bucket._shard(shards.own_layers(), shards.positions)
        shard.denom = bucket.divisor(op) / self.size if op == "custom_avg" else bucket.denom
        return shard

    def between(self, child: "Aggregation", shard: Bucket | None, op: str) -> Iterator[Any]:
        """Have a child aggregate a shard in place with its counterparts on the other hosts.

        Args:
            child: a child of the strategy, with no group of its own.
            shard: what `reduce_scatter` returned.
            op: the op of this call.

        Returns:
            A generator, for `yield from`.
        """
        if shard is None:
            yield []  # The host's other ranks start their next bucket here.
            return
        shard._call.child(child)  # Which gives it its group, unless it has one.
        if resolve(child.group) is not resolve(self._group_between(shard._strategy)):
            raise InputError(
                f"{type(child).__name__} runs between hosts, on a group that is made for it: leave "
                "its group out"
            )
        shard._call.state.finish_deferred(shard._pack, shard._call.index)
        with self._without_default_group(child):
            exchange = PendingExchange(shard, child._agg_async(shard, op))
        yield exchange.waiting_for or []
        with self._without_default_group(child):
            exchange.finish()

    @contextmanager
    def _without_default_group(self, child: "Aggregation") -> Iterator[None]:
        """A host's ranks hold different shards, which a call on all ranks would mix or wait for."""
        message = (
            f"{type(child).__name__} made a call on the default group, but it runs between hosts, "
            "on a shard: pass group=self.group to every call, and to get_world_size and get_rank"
        )
        refusal = (resolve(None).group_name, message) if self.size > 1 else forbidden.get()
        token = forbidden.set(refusal)
        try:
            yield
        finally:
            forbidden.reset(token)

    def all_gather(self, bucket: Bucket) -> None:
        """Put the shards of all this host's ranks back in the bucket's layers.

        Args:
            bucket: the one that was given to `reduce_scatter`.
        """
        if self.size == 1:
            return
        group, shards = self._group_within(bucket._strategy), self._shards_of(bucket)
        are_equal = len({*map(len, shards.rows)}) == 1
        if are_equal or routes.shared_memory(group) or _is_on_nccl(shards.buffer, group):
            dist.all_gather(shards.rows, shards.rows[group.rank()], group)
        else:  # gloo gathers equal sizes only.
            for owner, row in enumerate(shards.rows):
                if len(row):
                    dist.broadcast(row, group=group, group_src=owner)
        shards.copy_to(bucket.layers)

    def _shards_of(self, bucket: Bucket) -> Shards:
        """A parent may pass data of another dtype or size than the model's."""
        given, known = bucket._layers.pack, self._shards.setdefault(bucket._pack, {})
        if (key := (given.dtype, given.device, bucket.shapes)) not in known:
            strategy = bucket._strategy
            owner_of = self._owners(strategy, bucket.names, bucket._call.state.shapes)
            entries = [
                Entry(name, shape, given.dtype, given.device, bucket.holds_buffers)
                for name, shape in zip(bucket._pack.names, bucket.shapes, strict=False)
            ]
            rank, flat = self._group_within(strategy).rank(), len(given.shape) == 1
            known[key] = Shards(entries, rank, self.size, owner_of, flat or len(entries) > 1)
        return known[key]

    def _owners(
        self, strategy: "Aggregation", names: Sequence[str], shapes: Mapping[str, torch.Size]
    ) -> list[int] | None:
        if all(map(overrides.ignores_shapes, children.family(strategy)[1:])):
            return None
        by_name = owners(shapes, self.size)
        return [by_name.get(name, 0) for name in names]

    def _own_part(
        self, strategy: "Aggregation", key: str, shape: torch.Size, shapes: Mapping[str, torch.Size]
    ) -> tuple[str, torch.Size]:
        """The key and the shape that a layer has for this rank's children, which may be empty."""
        if self.size == 1:
            return key, shape
        entry = Entry(key, shape, torch.float32, torch.device("meta"))
        owner_of = self._owners(strategy, parameter_of(key)[:1], shapes)
        pack = Shards([entry], self._group_within(strategy).rank(), self.size, owner_of, True).pack
        return (key, torch.Size([0])) if pack is None else (pack.names[0], pack.shapes[0])

    def _require_own_state(self, bucket: Bucket) -> None:
        """A state that was loaded belongs to the shard of the rank that saved it."""
        state, strategy = bucket._call.state, bucket._strategy
        rank = self._group_within(strategy).rank() if self.size > 1 else 0
        path, now = bucket._child.path if bucket._child else "", f"rank {rank} of {self.size}"
        if (then := state.shards.get(path, now)) != now and state.has_entries():
            problem = f"the loaded state is that of a host's {then}, and this is its {now}"
            remedy = "load each rank's own state, with as many ranks on a host as before"
            if strategy.target == "weights":
                raise InputError(f"{problem}: {remedy}, or start afresh")
            warnings.warn(f"{problem}, so its residuals are dropped: {remedy}", stacklevel=2)
            # A rank that was alone on its host has plain keys, as a parent's own state does.
            state.drop_loaded(lambda key: not path or key.endswith(then))
        state.shards[path] = now


def _is_on_nccl(tensor: Tensor, group: dist.ProcessGroup) -> bool:
    return tensor.is_cuda and backend_of(group) == "nccl"


def _require_fit(strategy: "Aggregation", members: list[list[int]]) -> None:
    """Raise on all ranks alike, even on one that will get no layer to find it out with."""
    # torch numbers a group's ranks in the order of their global ones.
    if strategy.neighbors_only and any([*r] != sorted(r) for r in zip(*members, strict=True)):
        raise InputError(
            f"the hosts have the ranks {members}, so a host's ranks would differ about its "
            "neighbours: number the ranks host by host, or round the hosts in turn"
        )
    for child in children.on_own_ranks(strategy):
        if (size := child._agg_driver.assumed_world_size) not in (None, len(members)):
            raise InputError(
                f"{type(child).__name__} was made with world_size={size}, and runs between "
                f"{len(members)} hosts: add world_size={len(members)} to its spec"
            )


def _prefer_replaced(bucket: Bucket, weights: Tensor, group: dist.ProcessGroup) -> None:
    """If some of a host's ranks have had their weights replaced, the host takes theirs."""
    if all(map(overrides.is_elementwise, children.family(bucket._strategy)[1:])):
        return  # No state can be misled, and gossip is spared a call in every step.
    mine = bucket.replaced
    control, device = routes.for_values(torch.device("cpu"), (), group)
    counts = torch.tensor([any(mine), *mine], dtype=torch.int32, device=device)
    dist.all_reduce(counts, dist.ReduceOp.SUM, control)
    ranks, *by_layer = counts.tolist()
    if ranks:
        weights.mul_(group.size() / ranks) if any(mine) else weights.zero_()
        names = [name for name, count in zip(bucket.names, by_layer, strict=True) if count]
        bucket._call.state.replaced.update(dict.fromkeys(names, bucket._call.index))
