"""A chart as data, apart from how it is drawn."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Point(NamedTuple):
    """`low` and `high` are its spread. A bar's `x` is its compute time, and `y` the whole."""

    x: float | None
    y: float
    note: str = ""
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Axis:
    """`unit` is `s`, `B`, `B/s`, `bit/s`, or none."""

    label: str
    unit: str = ""
    is_log: bool = True

    def __str__(self) -> str:
        return f"{self.label} ({self.unit})" if self.unit else self.label


@dataclass(frozen=True)
class Series:
    """`spec` chooses the colour, and `kind` the marks.

    The kinds are `bar`, `curve`, `points`, `emulated`, `predicted`, `break-even`, `front`, `target`
    and, on a map, `cell`.
    """

    label: str
    spec: str
    kind: str
    points: list[Point]


@dataclass(frozen=True)
class Panel:
    """One chart on one workload."""

    title: str
    x: Axis
    y: Axis
    series: list[Series] = field(default_factory=list)

    def records(self) -> list[dict[str, Any]]:
        return [
            {"panel": self.title, "series": series.label, "kind": series.kind, "note": point.note}
            | {"x": point.x, "y": point.y, "low": point.low, "high": point.high}
            | {"x_is": str(self.x), "y_is": str(self.y)}
            for series in self.series
            for point in series.points
        ]
