"""The ops, their aliases, and what each divides a sum by."""

import math
from collections.abc import Collection
from typing import Any

from aggbench.errors import InputError

AVG_WORLD = "avg_world"
"""mlbench's name for the op `avg`: the sum divided by the number of ranks."""
AVG_CUSTOM = "avg_custom"
"""mlbench's name for the op `custom_avg`: the sum divided by `denom`."""

OPS = ("avg", "sum", "min", "max", "custom_avg")
SUMMING_OPS = ("avg", "sum", "custom_avg")
ALIASES = {AVG_WORLD: "avg", AVG_CUSTOM: "custom_avg"}
ALLREDUCE_AGGREGATION_OPS = [*OPS, *ALIASES]
"""Every op: `avg`, `sum`, `min`, `max`, `custom_avg`, and the two aliases."""


def canonical(op: str) -> str:
    return ALIASES.get(op, op)


def listed(supported: Collection[str]) -> list[str]:
    """A strategy's `ops` under their own names, in a fixed order."""
    names = {*map(canonical, [supported] if isinstance(supported, str) else supported)}
    return [op for op in OPS if op in names] + sorted(names.difference(OPS))


def require(strategy: str, supported: Collection[str], op: Any, denom: Any) -> None:
    """Raise unless the strategy can honour the op."""
    if op == "avg" and not isinstance(supported, str) and op in supported:
        return  # The commonest call, several times in each step.
    if not isinstance(op, str) or canonical(op) not in listed(supported):
        able = ", ".join(listed(supported))
        raise InputError(f"{strategy} cannot do the op {op!r}; it can do: {able}")
    if canonical(op) == "custom_avg":
        try:
            usable = math.isfinite(denom) and float(denom) != 0
        except (TypeError, ValueError, RuntimeError):
            usable = False
        if not usable:
            raise InputError(
                f"{op} divides the sum by denom, which is {denom!r}: pass a finite denom that is "
                "not zero"
            )


def divisor(op: str, denom: Any, world_size: int) -> float:
    """For a canonical op."""
    return world_size if op == "avg" else float(denom) if op == "custom_avg" else 1
