"""The strategies inside a strategy: where each is held, and which group it is on."""

import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from aggbench.errors import InputError

if TYPE_CHECKING:
    from aggbench.aggregators.base import Aggregation

# How many plain objects, one inside another, a child that is being looked for may lie behind.
MOST_OBJECTS = 3
_SCALARS = int, float, str, Tensor


@dataclass(frozen=True)
class Child:
    """`key` is its place in its parent, such as `inner` or `stages[0]`.

    A `parent` of None is the outermost strategy. One that no strategy holds has the key `<Class>`.
    `aliases` are the other parents and keys under which it is held.
    """

    strategy: "weakref.ref[Any]"
    key: str
    parent: "Child | None"
    aliases: list[tuple["Child | None", str]] = field(default_factory=list, compare=False)

    @property
    def lineage(self) -> list["Child"]:
        """The children from the outermost strategy down to this one."""
        return [*(self.parent.lineage if self.parent else ()), self]

    @property
    def path(self) -> str:
        return ".".join(child.key for child in self.lineage)


def _is_strategy(value: object) -> bool:
    return hasattr(type(value), "_agg_async")


def _members(holder: Any, key: str, objects: int) -> Iterator[tuple[str, Any, int]]:
    """What a container holds, and with `objects` to spare what a plain object does."""
    if isinstance(holder, Mapping):
        for index, (name, value) in enumerate(holder.items()):
            # An address would not be the same in the process that loads a checkpoint.
            yield f"{key}[{index if ' at 0x' in repr(name) else name!r}]", value, objects
    elif isinstance(holder, list | tuple | deque):
        yield from ((f"{key}[{index}]", value, objects) for index, value in enumerate(holder))
    elif isinstance(holder, MethodType):
        yield key, holder.__self__, objects
    elif objects and not isinstance(holder, Tensor | nn.Module | type | ModuleType | FunctionType):
        for name, value in getattr(holder, "__dict__", {}).items():
            yield f"{key}.{name}", value, objects - 1


def find(root: Any, objects: int = 0) -> list[Child]:
    """The strategies in attributes, lists, tuples and dicts at any depth, each parent first.

    One that is held twice has its key from the attribute that was set first.
    """
    found: dict[int, Child] = {}
    seen, waiting = {id(root)}, deque[tuple[Child | None, str, Any, int]]()
    ancestor = root  # A child may refer back to it.
    while (link := getattr(getattr(ancestor, "_agg_driver", None), "parent", None)) is not None:
        if id(ancestor := link()) in seen:
            break
        seen.add(id(ancestor))

    def look_into(strategy: Any, child: Child | None) -> None:
        own = vars(strategy).items()
        waiting.extend((child, key, value, objects) for key, value in own if key != "_agg_driver")

    look_into(root, None)
    while waiting:
        parent, key, value, left = waiting.popleft()
        if id(value) in found:
            found[id(value)].aliases.append((parent, key))
        elif not isinstance(value, _SCALARS) and id(value) not in seen:
            seen.add(id(value))
            if _is_strategy(value):
                found[id(value)] = child = Child(weakref.ref(value), key, parent)
                look_into(value, child)
            else:
                waiting.extendleft([(parent, *each) for each in _members(value, key, left)][::-1])
    return [*found.values()]


def by_path(root: Any) -> dict[str, Any]:
    return {child.path: child.strategy() for child in find(root)}


def family(root: Any) -> list[Any]:
    """A strategy and all that are inside it. A class stands alone."""
    return [root] if isinstance(root, type) else [root, *(c.strategy() for c in find(root))]


def on_own_ranks(root: Any) -> list[Any]:
    """The strategies inside one, less those that a child of it puts between hosts."""
    return [
        child.strategy()
        for child in find(root)
        if not any(getattr(above.strategy(), "_agg_hosts", None) for above in child.lineage[:-1])
    ]


def require_fit(root: "Aggregation", world_size: int, names: Sequence[str] | None) -> None:
    """Raise `ValueError` unless a strategy and its children can run on so many ranks.

    Children between hosts that are yet to be found need only fit some number of them.
    """
    root._agg_check(world_size, names)
    hosts, errors = root._agg_hosts, []
    for size in hosts._possible_counts(world_size) if hosts else [world_size]:
        try:
            for child in find(root):
                if child.parent is None:
                    require_fit(child.strategy(), size, names)  # type: ignore[arg-type]
            return
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def connect(root: "Aggregation") -> None:
    """Make the groups of all the strategies in a family that have hosts, from the outermost in."""
    if root._agg_hosts is not None:
        root._agg_hosts.connect(root)
    for child in root._agg_driver.children_of(root).held:
        if (strategy := child.strategy()) is not None and strategy._agg_hosts is not None:
            pass_group_down(root, child.lineage)
            strategy._agg_hosts.connect(strategy)


def _group_for_children(parent: "Aggregation") -> Any:
    return parent.group if parent._agg_hosts is None else parent._agg_hosts._group_between(parent)


def _inherit_group(strategy: "Aggregation", parent: "Aggregation") -> bool:
    """Put a child on its parent's group. False if it has one of its own."""
    own, driver = strategy.group, strategy._agg_driver
    driver.parent = driver.parent or weakref.ref(parent)
    if own is not None and own is not driver.inherited_group:
        return False
    if own is not (group := _group_for_children(parent)):
        strategy.group = driver.inherited_group = group
        driver.group_owner = parent._agg_driver.group_owner
    return True


def pass_group_down(root: "Aggregation", found: list[Child] | None = None) -> None:
    shared = []
    for child in find(root) if found is None else found:
        strategy, parent = child.strategy(), child.parent.strategy() if child.parent else root
        if strategy is not None and parent is not None and _inherit_group(strategy, parent):
            shared += [(child, strategy, *alias) for alias in child.aliases]
    for child, strategy, other, key in shared:
        holder = other.strategy() if other else root
        refers_back = other is not None and child in other.lineage
        if holder is None or refers_back:
            continue
        if _group_for_children(holder) is not strategy.group:
            raise InputError(
                f"{child.path} is also held as {key} by a strategy on another group: give each "
                "its own child, or give the child a group"
            )


class Children:
    """One strategy's children. It is searched again whenever one is called that is not known."""

    def __init__(self, root: "Aggregation") -> None:
        self.held = find(root)
        self._known = {id(child.strategy()): child for child in self.held}

    def get(self, root: "Aggregation", strategy: "Aggregation") -> Child:
        child = self._known.get(id(strategy))
        if child is None or child.strategy() is not strategy:
            self.held = find(root)
            places = (c for c in self.held if c.strategy() is strategy)
            child = next(places, None) or next(
                (c for c in find(root, MOST_OBJECTS) if c.strategy() is strategy),
                Child(weakref.ref(strategy), f"<{type(strategy).__name__}>", None),
            )
            alive = {key: c for key, c in self._known.items() if c.strategy() is not None}
            self._known = alive | {id(c.strategy()): c for c in (*self.held, child)}
        return child

    def is_first_of_class(self, child: Child) -> bool:
        kind = type(child.strategy())
        return next((c for c in self.held if type(c.strategy()) is kind), child) == child

    def is_ambiguous(self, child: Child) -> bool:
        """Whether nothing holds it, and another of its class has the same key."""
        others = (c for c in self._known.values() if c is not child and c.key == child.key)
        return child.key[0] == "<" and any(other.strategy() is not None for other in others)
