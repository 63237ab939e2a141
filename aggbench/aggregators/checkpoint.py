"""A strategy's `state_dict`, and the checks that it fits the strategy that loads it."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from aggbench.aggregators import children, overrides
from aggbench.aggregators.driver import TARGETS
from aggbench.aggregators.state import State, plain_copy
from aggbench.errors import InputError, require_state

if TYPE_CHECKING:
    from aggbench.aggregators.base import Aggregation

_VERSION = 1


def _kind(strategy: "Aggregation") -> str:
    """The nearest built-in class, which users are free to subclass and rename."""
    return next(c.__name__ for c in type(strategy).__mro__ if c.__module__.startswith("aggbench."))


def _classes(strategy: "Aggregation") -> str:
    """Its own and those of its parts, since they all write to the state."""
    codec, parts = getattr(strategy, "codec", None), [strategy]
    while hasattr(codec, "first") and hasattr(codec, "then"):
        parts, codec = [*parts, codec.first], codec.then  # type: ignore[union-attr]
    parts += [part for part in (codec, getattr(strategy, "_agg_feedback", None)) if part]
    return " + ".join(type(part).__name__ for part in parts)


def _depends_on(strategy: "Aggregation") -> dict[str, dict[str, Any]]:
    return {
        path: {"classes": _classes(each), "options": plain_copy({**each._agg_options()}, "options")}
        for path, each in {"self": strategy, **children.by_path(strategy)}.items()
    }


def _states(strategy: "Aggregation") -> dict[str, Any]:
    strategy._agg_driver.wait()
    brief = overrides.is_stateless(strategy)
    return {target: state.save(brief) for target, state in strategy._agg_driver.states.items()}


def save(strategy: "Aggregation", rank: int | None) -> dict[str, Any]:
    saved = {"version": _VERSION, "kind": _kind(strategy), "rank": rank}
    # These have been called on whole models. Any other child's state is in its parent's.
    callers = {
        path: _states(child)
        for path, child in children.by_path(strategy).items()
        if any(state.calls for state in child._agg_driver.states.values())
    }
    saved |= _states(strategy) | ({"_agg_children": callers} if callers else {})
    # torch.distributed.checkpoint refuses an older file that lacks a key, so none is added idly.
    return saved | ({} if overrides.is_stateless(strategy) else {"made_by": _depends_on(strategy)})


def load(strategy: "Aggregation", saved: Mapping[str, Any], rank: int | None) -> None:
    require_state(saved, _VERSION, _kind(strategy))
    held = children.by_path(strategy)
    try:
        callers = saved.get("_agg_children", {})
        parts = [(held[path], own) for path, own in callers.items()]
        loaded = [
            (each, {target: State.load(own[target], saved.get("rank")) for target in TARGETS})
            for each, own in [(strategy, saved), *parts]
        ]
        if has_entries := any(s.has_entries() for _, states in loaded for s in states.values()):
            _require_same_meaning(saved.get("made_by", {}), _depends_on(strategy))
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"this is not a strategy's state ({error!r}): pass what its state_dict() returned"
        ) from None
    # The others had not been called then. An older checkpoint says nothing of them.
    unused = [held[path] for path in saved.get("made_by", ()) if path in held.keys() - callers]
    for each, states in loaded + [(child, {t: State() for t in TARGETS}) for child in unused]:
        each._agg_driver.load(states)
    saver = saved.get("rank")
    if has_entries and None not in (saver, rank) and saver != rank:
        warnings.warn(
            f"rank {rank} is loading the state of rank {saver}, residuals and all: save and load a "
            "state_dict on each rank, or give torch.distributed.checkpoint an "
            "aggbench.training.DistributedState",
            stacklevel=3,
        )


def _require_same_meaning(then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for path in [path for path in now if path in then]:
        place = "" if path == "self" else f" of {path}"
        for name, value in now[path]["options"].items():
            if (former := then[path]["options"].get(name, value)) != value:
                raise InputError(
                    f"the state{place} was saved with {name}={former}, and means nothing with "
                    f"{name}={value}: use the option that it was saved with, or start afresh"
                )
        if then[path]["classes"] != now[path]["classes"]:
            warnings.warn(
                f"the state{place} was saved by {then[path]['classes']}, and is loaded into "
                f"{now[path]['classes']}: unless that is only a new name, start afresh",
                stacklevel=4,
            )
