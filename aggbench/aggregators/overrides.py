"""Which of its methods a strategy has written, and what follows from that."""

from typing import Any

from aggbench.aggregators import schedule

#: Methods that take a whole model, and so play no part where a strategy is handed buckets.
ON_GRADIENTS = ("agg_grad", "_agg_gradients_by_model")
ON_MODELS = (
    *ON_GRADIENTS,
    *("agg_model", "_agg_gradients_by_layer", "_agg_weights_by_layer", "_agg_weights_by_model"),
)


def nearest(strategy: Any, *names: str) -> tuple[Any, str]:
    """The most derived owner, the instance or a class, of any of the names; and that name."""
    for owner in (strategy, *type(strategy).__mro__):
        for name in names:
            if name in vars(owner):
                return owner, name
    raise AttributeError(names)


def level(strategy: Any) -> str:
    """The method to call. A subclass's `_agg` goes before its base class's `_agg_bucket`."""
    return nearest(strategy, "_agg", "_agg_bucket")[1]


def is_elementwise(strategy: Any) -> bool:
    """The declaration holds for the methods beside it, and not for a subclass's."""
    name = nearest(strategy, "_agg_elementwise", "_agg", "_agg_bucket")[1]
    return name == "_agg_elementwise" and bool(strategy._agg_elementwise)


def ignores_shapes(strategy: Any) -> bool:
    """As with `is_elementwise`, a subclass's methods may need them."""
    name = nearest(strategy, "_agg_ignores_shapes", "_agg", "_agg_bucket")[1]
    is_declared = name == "_agg_ignores_shapes" and bool(strategy._agg_ignores_shapes)
    return is_declared or is_elementwise(strategy)


def is_stateless(strategy: Any) -> bool:
    """Whether it declares that it has no state, and no use for the count of its calls."""
    return is_elementwise(strategy) and not schedule.lets_ranks_drift(strategy)


def written_by_user(strategy: Any, names: tuple[str, ...]) -> str | None:
    """The name of the most derived of those methods, if that is not one of this package's."""
    owner, name = nearest(strategy, *names)
    return None if owner is not strategy and owner.__module__.startswith("aggbench.") else name
