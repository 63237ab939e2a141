"""Grouping cases by what they share, and saying that in words."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from aggbench.analysis.rows import Row

PHRASES: dict[str, Callable[[Any], str]] = {
    "model": str,
    "target": lambda target: "gradients" if target == "grads" else target,
    "op": lambda op: f"op {op}",
    "world_size": lambda size: f"{size} rank{'s' * (size != 1)}",
    "device": str,
    "backend": lambda backend: "shared memory" if backend == "shm" else backend,
    "dtype": str,
    "layout": lambda layout: "by layer" if layout == "layer" else layout,
}


def grouped(rows: Iterable[Row], keys: Iterable[str]) -> list[list[Row]]:
    groups, keys = defaultdict(list), list(keys)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return list(groups.values())


def varying(rows: list[Row], keys: Iterable[str]) -> list[str]:
    return [key for key in keys if len({row[key] for row in rows}) > 1]


def describe(row: Row, keys: Iterable[str]) -> str:
    return ", ".join(PHRASES[key](row[key]) for key in keys)
