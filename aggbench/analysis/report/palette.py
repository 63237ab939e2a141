"""Each strategy's colour and marker."""

from collections.abc import Iterable
from itertools import cycle

#: A name of matplotlib's, or a star's points, 1 and its angle.
Marker = str | tuple[int, int, int]

# Okabe and Ito's colours, then some of Paul Tol's. No eye tells so many apart, so each has a
# marker of its own too.
_BUILT_IN: dict[str, tuple[str, Marker]] = {
    "allreduce": ("#000000", "o"),
    "fp16": ("#0072B2", "s"),
    "topk": ("#D55E00", "^"),
    "qsgd": ("#009E73", "D"),
    "powersgd": ("#CC79A7", "v"),
    "sign": ("#E69F00", "P"),
    "gossip": ("#56B4E9", "X"),
    "bf16": ("#332288", "p"),
    "randomk": ("#882255", "<"),
    "threshold": ("#999933", ">"),
    "pushsum": ("#44AA99", "h"),
    "choco": ("#AA4499", "*"),
    "localsgd": ("#888888", "d"),
    "diloco": ("#117733", "8"),
    "hierarchical": ("#004488", (4, 1, 0)),
    "partition": ("#661100", (6, 1, 0)),
    "fp8": ("#33BBEE", (4, 1, 45)),
    "eden": ("#225522", (3, 1, 0)),
    "demo": ("#CC3311", (3, 1, 180)),
    "sparseloco": ("#AA3377", (8, 1, 0)),
    "noloco": ("#DDAA33", (5, 1, 180)),
}
_SPARE: list[tuple[str, Marker]] = [
    ("#663300", "H"),
    ("#EE3377", "s"),
    ("#6699CC", "^"),
    ("#997700", "D"),
]


Palette = dict[str, tuple[str, Marker]]


def palette_for(strategies: Iterable[str]) -> Palette:
    """A built-in strategy has its colour and marker in every report. Others take what is free."""
    names = list(dict.fromkeys(strategies))
    free = cycle(
        _SPARE + [style for name, style in _BUILT_IN.items() if name not in (*names, "allreduce")]
    )
    return {name: _BUILT_IN.get(name) or next(free) for name in names} | {"": ("#bbbbbb", "")}
