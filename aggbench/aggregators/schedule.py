"""When a strategy and its children exchange, as they declare with `period` and `warmup`.

Each function takes a strategy, or its class where none could be built.
"""

import math
from collections.abc import Collection
from typing import Any

from aggbench.aggregators import children
from aggbench.aggregators.children import Child


def period_of(root: Any, child: Child | None, ignored: Collection[str] = ()) -> int:
    """Calls per exchange of a child, which exchanges only when its parents do.

    `ignored` are the paths of children whose periods play no part.
    """
    lineage = [each for each in (child.lineage if child else ()) if each.path not in ignored]
    return math.lcm(root.period, *(getattr(each.strategy(), "period", 1) for each in lineage))


def cycle(strategy: Any) -> int:
    """The calls after which the pattern of exchanges repeats. In the first, all exchange."""
    return math.lcm(*(each.period for each in children.family(strategy)))


def warm_up_cycles(strategy: Any) -> int:
    """The cycles before it and all its children work as they will from then on."""

    def calls(each: Any, child: Child | None) -> int:
        # A subclass may have a `warmup` of its own that is no count.
        exchanges = -(-each.warmup // each.period) if isinstance(each.warmup, int) else 0
        return int(exchanges * period_of(strategy, child))

    found = children.find(strategy, children.MOST_OBJECTS)
    longest = max((sum(calls(c.strategy(), c) for c in last.lineage) for last in found), default=0)
    return -(-(calls(strategy, None) + longest) // cycle(strategy))


def lets_ranks_drift(strategy: Any) -> bool:
    """Whether it declares that it leaves some ranks or some calls out of an exchange."""
    return bool(strategy.neighbors_only or strategy.period > 1)


def is_synchronous(strategy: Any) -> bool:
    """Whether all ranks get one gradient in every call, as far as its family's declarations go."""
    if strategy.target == "weights" or lets_ranks_drift(strategy):
        return False
    claims_to_agree = any(claim in (strategy.claims or ()) for claim in ("agrees", "exact"))
    return claims_to_agree or not any(map(lets_ranks_drift, children.family(strategy)))


def agrees_in_every_call(strategy: Any) -> bool:
    """Whether each call gives all ranks the same result, as DDP and FSDP2 need of gradients."""
    return is_synchronous(strategy) and cycle(strategy) == 1


def usual_target(strategy: Any) -> str:
    """Whether a strategy aggregates `grads` or `weights` if the user does not say."""
    return str(strategy.target or ("weights" if lets_ranks_drift(strategy) else "grads"))
