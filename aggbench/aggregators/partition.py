"""Different strategies for different parameters."""

import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from aggbench import AVG_CUSTOM, AVG_WORLD, Aggregation, Bucket, create_child
from aggbench.errors import InputError

_ALIASES = {AVG_WORLD: "avg", AVG_CUSTOM: "custom_avg"}
_IMPLIED_BY_EXACT = {"unbiased", "tracks_mean", "agrees", "consensus"}


def _ops_of(strategy: Aggregation) -> set[str]:
    ops = [strategy.ops] if isinstance(strategy.ops, str) else strategy.ops
    return {_ALIASES.get(op, op) for op in ops}


def _claims_of(strategy: Aggregation, group: dist.ProcessGroup | None) -> set[str]:
    """One on a group of its own claims nothing about the parent's ranks."""
    claims = {*(strategy.claims or ())} if strategy.group in (None, group) else set()
    claims |= {"agrees_eventually"} if claims & {"exact", "agrees", "consensus"} else set()
    return claims | _IMPLIED_BY_EXACT if "exact" in claims else claims


class PartitionAggregation(Aggregation):
    """One strategy for the parameters whose names match a pattern, and another for the rest.

        result = matched(layer) if match is in the layer's name, and else rest(layer)

    The two never share a bucket, and each has its own state and period. They must suit the same
    target. The whole has the ops and the claims that both have. For more parts, make `rest` a
    partition too.

    A pattern that matches nothing is refused by `run` and `train`, and gets a warning in a program.
    `--size` and `--sample` make up layers of their own, so your model's names match none there.

    Args:
        match: a regular expression, searched for in each name of `model.named_parameters()`. In a
            spec, put it in parentheses if it has a comma or starts with `[`.
        matched: the strategy for the names that match, or its spec.
        rest: the strategy for the others, or its spec.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        group: the process group; by default all ranks.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(1, 3)
        >>> model.weight.grad = torch.tensor([[1.0], [2.0], [3.0]])
        >>> model.bias.grad = torch.tensor([1.0, 2.0, 3.0])
        >>> aggbench.create("partition:match=bias,rest=(topk:ratio=0.3)").agg_grad()(model)
        >>> model.bias.grad, model.weight.grad.flatten()
        (tensor([1., 2., 3.]), tensor([0., 0., 3.]))
    """

    _agg_ignores_shapes = True

    def __init__(
        self,
        match: str | re.Pattern[str] = r"(?i)embed|norm|bias|wte|wpe|ln_",
        matched: Any = "allreduce",
        rest: Any = "topk",
        use_cuda: bool = False,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(use_cuda, group=group)
        try:
            self.match = re.compile(match)
            self.match.search("")
        except (re.error, TypeError, OverflowError, RecursionError) as error:
            raise InputError(
                f"match is no regular expression ({error}): write one such as embed|norm, with .* "
                f"for any text, in place of {match!r}"
            ) from None
        self.matched, self.rest = create_child("matched", matched), create_child("rest", rest)
        parts = self.matched, self.rest
        if {part.target for part in parts} == {"grads", "weights"}:
            raise InputError(
                f"matched aggregates {self.matched.target} and rest {self.rest.target}: choose "
                "two strategies for the same, or allreduce for one"
            )
        self.ops = _ops_of(self.matched) & _ops_of(self.rest)
        if not self.ops:
            raise InputError("matched and rest have no op in common: choose two that can do avg")
        self.target = self.matched.target or self.rest.target
        self.claims = _claims_of(self.matched, group) & _claims_of(self.rest, group)
        if not any("agrees_eventually" in (part.claims or ()) for part in parts):
            self.claims.discard("agrees_eventually")
        self.neighbors_only = self.matched.neighbors_only or self.rest.neighbors_only
        self._agg_needs_plain_sgd = any(part._agg_needs_plain_sgd for part in parts)
        gaps = [part.period // part._agg_fragments for part in parts]
        self.period = math.gcd(*gaps, *(part._agg_delay for part in parts))

    def _agg_options(self) -> dict[str, str]:
        return {"match": self.match.pattern}

    def _agg_check(self, world_size: int, names: Sequence[str] | None) -> None:
        if names and not any(map(self.match.search, names)):
            raise InputError(
                f"match={self.match.pattern} is in no parameter's name: choose a part of one such "
                f"as {', '.join(dict.fromkeys([*names[:3], names[-1]]))}"
            )

    def _agg_partition(self, names: Sequence[str]) -> list[bool]:
        try:
            self._agg_check(1, names)
        except InputError as error:
            warnings.warn(str(error), stacklevel=2)
        return [bool(self.match.search(name)) for name in names]

    def _agg_bucket(self, bucket: Bucket, op: str) -> Any:
        is_matched = {bool(self.match.search(name)) for name in bucket.names}
        if len(is_matched) > 1:
            raise InputError(
                "a partition got a bucket with parameters of both its parts: hold it in an "
                "attribute, a list or a dict of its parent, from before the first call"
            )
        return (self.matched if is_matched.pop() else self.rest)._agg_async(bucket, op)
