"""Tuples, lists and dicts, nested to any depth, as paths and leaves.

torch's pytree is private and five times as slow, and keeps the order in which a rank filled a dict.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

Path = tuple[Any, ...]


# Asking an abstract class about each leaf would take most of the time.
_LEAVES = (int, float, Tensor)


def _is_leaf(tree: Any) -> bool:
    return isinstance(tree, _LEAVES) or not isinstance(tree, Mapping | list | tuple)


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """In an order that does not depend on how a dict was filled."""
    if _is_leaf(tree):
        yield path, tree
        return
    for key in sorted(tree, key=repr) if isinstance(tree, Mapping) else range(len(tree)):
        if isinstance(item := tree[key], _LEAVES):
            yield (*path, key), item
        else:
            yield from leaves(item, (*path, key))


def rebuilt(
    tree: Any, replace: Callable[[Path, Any], Any], inplace: bool = False, path: Path = ()
) -> Any:
    """The same containers around `replace(path, leaf)`. With `inplace`, mutable ones are reused."""
    if _is_leaf(tree):
        return replace(path, tree)
    items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    new = {key: rebuilt(item, replace, inplace, (*path, key)) for key, item in items}
    if isinstance(tree, tuple):
        return getattr(tree, "_make", type(tree))(list(new.values()))
    if not isinstance(tree, MutableMapping | list):
        return new
    result = tree if inplace else copy.copy(tree)
    for key, item in new.items():
        result[key] = item
    return result


def spell(path: Path) -> str:
    """As the user would index the argument."""
    return "x" + "".join(f"[{key!r}]" for key in path)
