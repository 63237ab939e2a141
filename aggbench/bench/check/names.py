"""What the trials' parameters are called, since a strategy may treat them by their names."""

import re
from collections.abc import Iterator
from importlib import import_module
from itertools import chain, product
from typing import Any

from torch import nn

from aggbench.aggregators import children
from aggbench.aggregators.partition import PartitionAggregation

#: By the keys under which trials list their parameters and buffers.
USUAL_NAMES = {
    "a": "fc.weight",
    "b": "fc.bias",
    "c": "conv.weight",
    "d": "norm.weight",
    "e": "head.weight",
    "tied": "tied.weight",
    "mean": "norm.running_mean",
    "count": "norm.num_batches_tracked",
}

_MOST_SAMPLES = 32


def _samples(nodes: Any) -> list[str]:
    """Texts that are likely to match a parsed regular expression."""
    texts = [""]
    for kind, value in nodes:
        endings = _samples_of_node(kind.name, value)
        texts = [text + ending for text in texts for ending in endings][:_MOST_SAMPLES]
    return texts


def _samples_of_node(kind: str, value: Any) -> list[str]:
    if kind == "LITERAL":
        return [chr(value)]
    if kind == "RANGE":
        return [chr(code) for code in value]
    if kind in ("ANY", "CATEGORY", "NEGATE", "NOT_LITERAL"):
        return ["0", "x"]
    if kind == "IN":
        return [text for member in value for text in _samples([member])]
    if kind == "BRANCH":
        return [text for branch in value[1] for text in _samples(branch)]
    if kind == "SUBPATTERN":
        return _samples(value[-1])
    if kind.endswith("_REPEAT"):
        least, _, inner = value
        return [text * min(max(least, 1), 100) for text in _samples(inner)]
    return ["", *_samples(value[1])] if kind.startswith("ASSERT") else [""]


def _candidates(pattern: re.Pattern[str]) -> Iterator[str]:
    """Names that a parameter can have, built around samples of the pattern."""
    samples = _samples(import_module("re._parser").parse(pattern.pattern, pattern.flags))
    reserved = {"", *dir(nn.Module())}
    samples.append("")  # For a pattern that all the usual names match.
    for index, sample in product(range(len(USUAL_NAMES)), samples):
        stem = f"layer{index}"
        for before, after in product(("", f"{stem}.", stem), (f".{stem}", stem, "")):
            if reserved.isdisjoint((name := before + sample + after).split(".")):
                yield name


def _partitions(strategy: Any) -> list[PartitionAggregation]:
    return [each for each in children.family(strategy) if isinstance(each, PartitionAggregation)]


def _names_by_route(strategy: Any) -> dict[frozenset[int], list[str]]:
    """Names, by the ids of the strategies that their parameters never reach."""
    parts = [
        (each.match, children.family(each.matched), children.family(each.rest))
        for each in _partitions(strategy)
    ]
    routes: dict[frozenset[int], list[str]] = {}
    for name in chain(USUAL_NAMES.values(), *(_candidates(match) for match, _, _ in parts)):
        passed_by = (rest if match.search(name) else matched for match, matched, rest in parts)
        routes.setdefault(frozenset(map(id, chain(*passed_by))), []).append(name)
    return routes


def _clashes(name: str, other: str) -> bool:
    """A parameter cannot also be the module that holds another."""
    return f"{name}.".startswith(f"{other}.") or f"{other}.".startswith(f"{name}.")


def namings(strategy: Any) -> list[dict[str, str]]:
    """Names for the keys. Over all of these, each key goes to each part of each partition."""
    routes, found = list(_names_by_route(strategy).values()), []
    for shift in range(len(routes)):
        names: dict[str, str] = {}
        for index, key in enumerate(USUAL_NAMES):
            # A pattern that is anchored at both ends has too few names for all its keys.
            options = chain(routes[(index + shift) % len(routes)], *routes)
            names[key] = next(n for n in options if not any(_clashes(n, o) for o in names.values()))
        found.append(names)
    return found


def unreached(strategy: Any) -> list[str]:
    """The parts of partitions for which no name was found."""
    never = frozenset.intersection(*_names_by_route(strategy))
    return [
        f"{part} of the partition with match={each.match.pattern}"
        for each in _partitions(strategy)
        for part in ("matched", "rest")
        if id(getattr(each, part)) in never
    ]
