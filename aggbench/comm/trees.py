"""Tuples, lists and dicts, nested to any depth, as paths and leaves."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

Path = tuple[Any, ...]


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """In an order that does not depend on how a dict was filled."""
    if isinstance(tree, Mapping):
        for key in sorted(tree, key=repr):
            yield from leaves(tree[key], (*path, key))
    elif isinstance(tree, list | tuple):
        for index, item in enumerate(tree):
            yield from leaves(item, (*path, index))
    else:
        yield path, tree


def rebuilt(
    tree: Any, replace: Callable[[Path, Any], Any], inplace: bool = False, path: Path = ()
) -> Any:
    """The same containers around `replace(path, leaf)`. With `inplace`, mutable ones are reused."""
    if not isinstance(tree, Mapping | list | tuple):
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
