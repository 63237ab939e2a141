"""Each strategy's colour and marker."""

from collections.abc import Iterable
from itertools import count

from aggbench.analysis.rows import Row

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
    "localsgd": ("#7744DD", "d"),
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
    ("#EE3377", (7, 1, 0)),
    ("#6699CC", (5, 0, 180)),
    ("#997700", (3, 1, 90)),
]

#: By spec.
Palette = dict[str, tuple[str, Marker]]


def _family(row: Row) -> str:
    between = row["strategy"] == "hierarchical" and row["options"].get("between")
    return str(between if between and between != "allreduce" else row["strategy"]).partition(":")[0]


def palette_for(rows: Iterable[Row]) -> Palette:
    """The first spec of each built-in has its colour and marker. The others take what is free."""
    families = {row["spec"]: _family(row) for row in sorted(rows, key=lambda r: not r.is_baseline)}
    firsts = {name: spec for spec, name in reversed(families.items()) if name in _BUILT_IN}
    palette = {spec: _BUILT_IN[name] for name, spec in firsts.items()}
    unused = _SPARE + [
        style for name, style in _BUILT_IN.items() if name not in (*firsts, "allreduce")
    ]
    # Past those, the same colours go with other markers.
    colours, markers = zip(*unused, strict=True)
    free = (
        (colours[i % len(unused)], markers[(i + i // len(unused)) % len(unused)]) for i in count()
    )
    return {spec: palette.get(spec) or next(free) for spec in families} | {"": ("#bbbbbb", "")}
