"""When a strategy and its children exchange, as they declare with `period` and `warmup`.

Each function takes a strategy, or its class where none could be built.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch

from aggbench.aggregators import children
from aggbench.aggregators.children import Child
from aggbench.errors import InputError
from aggbench.packing.shards import owners


def streams(strategy: Any) -> bool:
    """Whether it gets buckets within its period too."""
    return bool(strategy._agg_fragments > 1 or strategy._agg_delay)


def is_due(strategy: Any, call: int) -> bool:
    """Whether it gets any bucket in a call."""
    gap = strategy.period // strategy._agg_fragments
    return bool(call % gap == 0 or (call + strategy._agg_delay) % gap == 0)


def due_in(strategy: Any, call: int, fragment: int) -> int | None:
    """The calls left until a fragment's turn, or None if the strategy does not get it now."""
    turn = (fragment + 1) * (strategy.period // strategy._agg_fragments)
    left = (turn - call) % strategy.period if call else 0
    return left if left in (0, strategy._agg_delay) else None


def _dealt(sizes: Mapping[str, int], count: int, unit: str) -> tuple[dict[str, int], int]:
    """Each parameter's fragment, and the largest's size. `unit` finds what is not cut."""
    unit_of, totals, loads = {n: re.sub(unit, r"\1", n) for n in sizes}, Counter[str](), [0] * count
    for name, size in sizes.items():
        totals[unit_of[name]] += size
    owner_of = owners({key: torch.Size([size]) for key, size in totals.items()}, count)
    for key, size in totals.items():
        loads[owner_of[key]] += size
    return {name: owner_of[key] for name, key in unit_of.items()}, max(loads)


def fragments(sizes: Mapping[str, int], count: int) -> dict[str, int]:
    """Each parameter's fragment. Numbered blocks, such as `layers.3`, are dealt out in turn.

    Where that leaves a fragment a tenth larger, single layers are, each with its bias.
    """
    by_layer = _dealt(sizes, count, r"^(.*)\.(?:weight|bias)$")
    by_block = _dealt(sizes, count, r"^((?:[^.]*\.)*?\d+|.*(?=\.(?:weight|bias)$))\..*")
    return by_block[0] if by_block[1] <= 1.1 * by_layer[1] else by_layer[0]


def require_turns(root: Any) -> None:
    """Raise unless each child that streams is reached in all the calls in which it is due."""

    def turns(each: Any) -> tuple[int, int, int]:
        return each.period, each._agg_fragments, each._agg_delay

    for child in children.find(root):
        lineage: list[Any] = [root, *(each.strategy() for each in child.lineage)]
        if streams(own := lineage.pop()):
            step = math.gcd(own.period // own._agg_fragments, own._agg_delay)
            for parent in lineage:
                if turns(parent) != turns(own) and (streams(parent) or step % parent.period):
                    raise InputError(
                        f"{type(own).__name__} has fragments or a delay, and would miss their "
                        f"turns inside {type(parent).__name__}: give that a period of {step}"
                    )


def period_of(root: Any, child: Child | None, ignored: Collection[str] = ()) -> int:
    """Calls per exchange of a child, which exchanges only when its parents do.

    `ignored` are the paths of children whose periods play no part.
    """
    lineage = [each for each in (child.lineage if child else ()) if each.path not in ignored]
    return math.lcm(root.period, *(getattr(each.strategy(), "period", 1) for each in lineage))


def cycle(strategy: Any) -> int:
    """The calls after which the pattern of exchanges repeats. In the first, all exchange."""
    return math.lcm(*(each.period for each in children.family(strategy)))


def calls_per_result(strategy: Any) -> int:
    """The calls, up to a multiple of its cycle, in which it takes in the inputs of one exchange."""
    return cycle(strategy) if any(map(streams, children.family(strategy))) else 1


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
    if strategy.neighbors_only or strategy.period > 1:
        return True
    # A parent may need every call only so that it misses no turn of a child.
    return strategy.target == "weights" and any(map(streams, children.family(strategy)))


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
