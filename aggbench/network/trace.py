"""The calls that each rank made, in order, and the compact form that result files keep.

In this trace, four ranks on two hosts all-reduce 1 MiB within each host and across the hosts:

    {"hosts": [0, 0, 1, 1],
     "groups": [[0, 1], [0, 2], [1, 3], [2, 3]],
     "calls": [["all_reduce", 1048576, 0, 0, 0, 0], ["all_reduce", 1048576, 1, 0, 0, 0]],
     "patterns": [{"per_step": 1.0, "orders": [{"ranks": [0, 1], "order": [0, 1]},
                                               {"ranks": [2, 3], "order": [1, 0]}]}]}

An uneven all-to-all is kept as an even one with as many bytes leaving or arriving, whichever is
more. `result.schema.json` describes each key.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

ROOTED = ("broadcast", "reduce", "gather", "scatter")
POINT_TO_POINT = ("send", "recv")
KINDS = (
    *("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"),
    *ROOTED,
    *POINT_TO_POINT,
)

#: The most calls in a trace, those of all its ranks and patterns together.
MOST_CALLS = 2_000_000
_LONGEST_REPEAT = 64


class Call(NamedTuple):
    """One call of one rank. All ranks are numbered as in the default group.

    Attributes:
        bytes: the tensor's, also on a rank that only receives it. For `all_gather` and `gather`
            that is one rank's part, and for `reduce_scatter`, `all_to_all` and `scatter` all parts.
        ranks: the members of the call's group, in the group's order.
        peer: the root of a collective that has one, or the other end of a `send` or a `recv`.
        in_flight: how many later calls the rank started before it waited for this one.
        stream: tells apart groups with the same members. A group's collectives take turns.
        tag: of a `send` or a `recv`.
        pipelined: it travels in as many pieces as `count_pieces` says, while others are encoded.
    """

    kind: str
    bytes: float
    ranks: Sequence[int]
    peer: int | None = None
    in_flight: int = 0
    stream: int = 0
    tag: int = 0
    pipelined: bool = False


@dataclass(frozen=True)
class Pattern:
    """Each rank's calls in a step or a period, and how often that happens in a step.

    A rank that `calls` leaves out is taken to keep pace with the others. So one host's ranks can
    stand for a job of any size, if all hosts do alike.
    """

    calls: Mapping[int, Sequence[Call]]
    per_step: float = 1.0


@dataclass(frozen=True)
class Trace:
    """What a strategy sends. It has several patterns if its steps differ.

    `hosts` numbers each rank's host as the strategy saw it, whether real or emulated.
    """

    patterns: Sequence[Pattern]
    hosts: Sequence[int]

    @property
    def world_size(self) -> int:
        return len(self.hosts)

    def to_json(self) -> dict[str, Any]:
        """Groups and peers are written relative to a rank, so ranks that do alike share a list."""
        everything = (c for p in self.patterns for calls in p.calls.values() for c in calls)
        groups = list(dict.fromkeys((call.ranks, call.stream) for call in everything))
        own, rows, patterns = _groups_of_ranks(groups), dict[tuple[Any, ...], int](), []
        for pattern in self.patterns:
            alike = defaultdict[tuple[int, ...], list[int]](list)
            for rank, calls in pattern.calls.items():
                row_of = {call: _relative(call, rank, own[rank]) for call in dict.fromkeys(calls)}
                alike[tuple(rows.setdefault(row_of[c], len(rows)) for c in calls)].append(rank)
            orders = [{"ranks": ranks, "order": _folded(order)} for order, ranks in alike.items()]
            patterns.append({"per_step": pattern.per_step, "orders": orders})
        return {
            "hosts": list(self.hosts),
            "groups": [list(ranks) for ranks, _ in groups],
            "calls": [list(row) for row in rows],
            "patterns": patterns,
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Trace":
        """It takes what the schema allows, and raises `ValueError` if the parts do not fit."""
        size, groups = len(saved["hosts"]), list[tuple[Sequence[int], int]]()
        for members in map(tuple, saved["groups"]):
            if len(set(members)) < len(members) or max(members) >= size:
                raise ValueError(f"a trace's group must have different ranks below {size}")
            groups.append((members, sum(members == earlier for earlier, _ in groups)))
        orders = [each for pattern in saved["patterns"] for each in pattern["orders"]]
        if sum(len(each["ranks"]) * _length(each["order"]) for each in orders) > MOST_CALLS:
            raise ValueError(f"a trace may have at most {MOST_CALLS:,} calls")
        own, patterns = _groups_of_ranks(groups), []
        for pattern in saved["patterns"]:
            calls = {}
            for each in pattern["orders"]:
                order = _unfolded(each["order"])
                for rank in each["ranks"]:
                    try:
                        known = {i: _absolute(saved["calls"][i], rank, own[rank]) for i in {*order}}
                    except IndexError:
                        raise ValueError("a trace names a call or a group that it lacks") from None
                    calls[rank] = tuple(known[index] for index in order)
            if sorted(calls) != list(range(size)):
                raise ValueError(f"a trace's pattern must have the calls of all {size} ranks")
            patterns.append(Pattern(dict(sorted(calls.items())), pattern["per_step"]))
        return cls(tuple(patterns), tuple(saved["hosts"]))


_Groups = list[tuple[Sequence[int], int]]


def _groups_of_ranks(groups: _Groups) -> defaultdict[int, _Groups]:
    own = defaultdict[int, _Groups](list)
    for group in groups:
        for rank in group[0]:
            own[rank].append(group)
    return own


def _relative(call: Call, rank: int, own: _Groups) -> tuple[Any, ...]:
    """A root is its place in the group, and a peer is how many places after the rank it comes."""
    place = 0 if call.peer is None else call.ranks.index(call.peer)
    if call.kind in POINT_TO_POINT:
        place = (place - call.ranks.index(rank)) % len(call.ranks)
    group = own.index((call.ranks, call.stream))
    return call.kind, call.bytes, group, call.in_flight, place, call.tag, *[1] * call.pipelined


def _absolute(row: Sequence[Any], rank: int, own: _Groups) -> Call:
    kind, size, group, in_flight, place, tag, *pipelined = row
    ranks, stream = own[group]
    if kind in POINT_TO_POINT:
        place = (place + ranks.index(rank)) % len(ranks)
    peer = ranks[place] if kind in ROOTED + POINT_TO_POINT else None
    return Call(kind, size, ranks, peer, in_flight, stream, tag, any(pipelined))


def _folded(order: tuple[int, ...]) -> list[Any]:
    """A run that repeats, such as a transformer's block, becomes `[times, [its calls]]`."""
    folded, start = list[Any](), 0
    while start < len(order):
        width, times = 1, 1
        for tried in range(1, min(_LONGEST_REPEAT, (len(order) - start) // 2) + 1):
            end = start + tried
            while order[end : end + tried] == order[start : start + tried]:
                end += tried
            if end - start - tried > max(2, width * (times - 1)):
                width, times = tried, (end - start) // tried
        folded.append([times, list(order[start : start + width])] if times > 1 else order[start])
        start += width * times
    return folded


def _length(folded: Iterable[Any]) -> int:
    return sum(item[0] * len(item[1]) if isinstance(item, list) else 1 for item in folded)


def _unfolded(folded: Iterable[Any]) -> list[int]:
    runs = (item[1] * item[0] if isinstance(item, list) else [item] for item in folded)
    return [index for run in runs for index in run]
