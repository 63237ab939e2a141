"""Drawing panels with matplotlib."""

import io
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import matplotlib
from matplotlib import ticker
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from aggbench import units
from aggbench.analysis.report.palette import Marker, Palette
from aggbench.analysis.report.panels import Axis, Panel, Series
from aggbench.analysis.text import printable

_VARIANTS = ("-", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
_RING: dict[str, Any] = {"marker": "o", "ms": 9, "mfc": "none", "mew": 1.4}
_KINDS: dict[str, dict[str, Any]] = {
    "points": {"ms": 6, "clip_on": False},
    "curve": {"ms": 4.5, "markevery": 0.2},
    "predicted": {"marker": "", "ms": 5, "lw": 1.2},
    "emulated": {"ls": "", "ms": 6, "zorder": 4},
    "break-even": _RING | {"ls": "", "zorder": 5},
    "target": {"ls": ":", "marker": "", "lw": 1.4, "color": "#444444"},
    "front": {"lw": 5, "alpha": 0.5, "drawstyle": "steps-post", "marker": "o", "ms": 13, "mew": 0},
}
_MEANINGS = {
    "predicted": "line: predicted",
    "emulated": "mark: measured, emulated link",
    "break-even": "ring: break-even, predicted",
}
_WIDTH_IN, _PLOT_IN, _LINE_IN = 5.4, 3.3, 0.19
_STYLE: dict[Any, Any] = {
    "font.size": 9.5,
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "legend.fontsize": 9,
}
_UNITS: dict[str, Callable[[float], str]] = {
    "s": units.format_seconds,
    "B": units.format_bytes,
    "B/s": lambda rate: f"{units.format_bytes(rate)}/s",
    "bit/s": units.format_rate,
    "": lambda value: f"{value:.5g}".replace("e-0", "e-"),
}


def _short(label: str, most: int = 31) -> str:
    """A label that is too long first loses what many have in common, and then its middle."""
    label = re.sub(r"^[^:]*/(?=[^/:]*\.py:)", "", printable(label))
    if len(label) > most:
        label = re.sub(r"^[^:]*\.py:", "", label)
        label = re.sub(r"^hierarchical:between=(?:\((.*)\)|(.*))$", r"hier. \1\2", label)
    return label if len(label) <= most else f"{label[: most // 2 - 3]}…{label[-most // 2 - 2 :]}"


def _scale(axis: Any, about: Axis) -> None:
    def tick(value: float, _: object) -> str:
        return (
            re.sub(r"(\.\d*?[1-9])0+ |\.0+ ", r"\1 ", _UNITS[about.unit](value)) if value else "0"
        )

    axis.set_label_text(about.label)  # The ticks carry the unit, with the prefix that suits each.
    if about.is_log:
        low, high = axis.get_view_interval()
        if high < 2 * low:  # Or a trifle would fill the axis.
            low, high = low / 1.5, high * 1.5
            axis.axes.set(**{f"{axis.axis_name}lim": (low, high)})
        subs = (1,) if high > 60 * low else (1, 2, 5) if high > 4 * low else None
        spaced = ticker.LogLocator(subs=subs, numticks=7) if subs else ticker.MaxNLocator(5)
        axis.set_major_locator(spaced)
        axis.set_minor_locator(ticker.NullLocator())
    else:
        axis.set_major_locator(ticker.MaxNLocator(5, integer=about.label in ("rounds", "steps")))
    axis.set_major_formatter(ticker.FuncFormatter(tick))


def _bars(axes: Any, panel: Panel, palette: Palette) -> dict[str, Any]:
    for place, series in enumerate(panel.series):
        (compute, whole, _, low, high), colour = series.points[0], palette[series.spec][0]
        hatch = "///" if compute is None else None
        axes.barh(place, whole, 0.7, color=(colour, 0.3), hatch=hatch, edgecolor=colour, lw=0.5)
        axes.barh(place, compute or 0, 0.7, color=colour)
        axes.plot([low, high], [place, place], color="#444444", lw=1, marker="|", ms=5)
        end = max(whole, high or 0), place
        axes.annotate(
            units.format_seconds(whole),
            end,
            (4, 0),
            textcoords="offset points",
            va="center",
            size=8.5,
        )
    axes.set_yticks(range(len(panel.series)), [_short(each.label, 26) for each in panel.series])
    axes.set_ylim(len(panel.series) - 0.4, -0.6)
    axes.set_xlim(0, axes.get_xlim()[1] * 1.22)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")
    _scale(axes.xaxis, panel.y)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(4))
    keys = {"compute": Patch(color="#555555"), "communication": Patch(color=("#555555", 0.3))}
    if any(series.points[0].x is None for series in panel.series):
        keys["split unknown"] = Patch(facecolor="white", edgecolor="#555555", hatch="///")
    return keys


def _marks(series: Series, colour: str, marker: Marker, dashes: Any) -> dict[str, Any]:
    """A strategy's later variants have other dashes, and markers that are filled otherwise."""
    marks = {"color": colour, "marker": marker, "ls": dashes}
    marks["mfc"] = (colour, "white", "#F0E442", "#999999")[_VARIANTS.index(dashes)]
    if (series.spec, series.kind, len(series.points)) == ("allreduce", "points", 1):
        return marks | _RING  # Other exact strategies lie on top of it.
    dashed = {"ls": "--"} if (series.kind, dashes) == ("predicted", "-") else {}
    return marks | _KINDS[series.kind] | dashed


def _line(axes: Any, series: Series, marks: dict[str, Any]) -> None:
    xs, ys, notes, lows, highs = zip(*series.points, strict=True)
    axes.plot(xs, ys, **marks)
    if lows != highs:
        axes.fill_between(xs, lows, highs, color=marks["color"], alpha=0.15, lw=0)
    if series.kind == "points" and len(xs) > 1:
        for x, y, note in zip(xs, ys, notes, strict=True):
            options = _short(note.rpartition("between=")[2].partition(":")[2].rstrip(")"), 22)
            axes.annotate(
                options, (x, y), (0, -12), textcoords="offset points", ha="center", size=7
            )


def _lines(axes: Any, panel: Panel, palette: Palette) -> dict[str, Any]:
    crossings = {s.label: s.points[0].note for s in panel.series if s.kind == "break-even"}
    keys: dict[str, Any] = {}
    variants: dict[str, dict[str, Any]] = {}
    for series in panel.series:
        seen, (colour, marker) = variants.setdefault(series.spec, {}), palette[series.spec]
        dashes = seen.setdefault(series.label, _VARIANTS[len(seen) % len(_VARIANTS)])
        _line(axes, series, marks := _marks(series, colour, marker, dashes))
        crossing = crossings.get(series.label)
        label = f"{_short(series.label, 21)}, {crossing}" if crossing else _short(series.label)
        marks.update(marker=marker, markevery=None)
        keys.setdefault(series.label, Line2D([], [], label=label, **marks))
    for kind, meaning in _MEANINGS.items():
        if any(series.kind == kind for series in panel.series):
            keys[meaning] = Line2D([], [], **_marks(Series("", "", kind, []), "#777777", "o", "-"))
    scales = ["log" if axis.is_log else "linear" for axis in (panel.x, panel.y)]
    axes.set(xscale=scales[0], yscale=scales[1])
    axes.grid()
    _scale(axes.xaxis, panel.x)
    _scale(axes.yaxis, panel.y)
    if panel.x.label == "ranks" or panel.y.label == "final loss":
        axes.set_xticks(sorted({point.x or 1 for each in panel.series for point in each.points}))
    return keys


def _map(axes: Any, panel: Panel, palette: Palette) -> dict[str, Any]:
    """Cells on a grid of the values that occur."""
    points = [point for each in panel.series for point in each.points]
    xs, ys = sorted({p.x or 0 for p in points}), sorted({p.y for p in points})
    keys = {}
    for series in panel.series:
        colour, marker = cast(tuple[str, Any], palette[series.spec])
        for point in series.points:
            x, y = xs.index(point.x or 0), ys.index(point.y)
            fill = colour, 0.1 if colour == "#000000" else 0.35
            axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, fc=fill, ec="white", lw=1.5))
            axes.plot(x, y + 0.17 * bool(point.note), color=colour, marker=marker, ms=6)
            axes.text(x, y - 0.22, point.note, ha="center", va="center", size=8)
        keys[series.label] = Line2D(
            [], [], ls="", color=colour, marker=marker, label=_short(series.label, 62)
        )
    rates = [units.format_rate(x).replace(" ", "\n") for x in xs]
    axes.set_xticks(range(len(xs)), rates)
    axes.set_yticks(range(len(ys)), [f"{y:g}" for y in ys])
    axes.set(xlim=(-0.5, len(xs) - 0.5), ylim=(-0.5, len(ys) - 0.5))
    axes.set(xlabel=panel.x.label, ylabel=panel.y.label, frame_on=False)
    axes.tick_params(length=0)
    return keys


def _is_bars(panel: Panel) -> bool:
    return panel.series[0].kind == "bar"


def _height_in(panel: Panel) -> float:
    if _is_bars(panel):
        return 1.3 + 0.25 * len(panel.series)
    if panel.series[0].kind == "cell":
        return _PLOT_IN + _LINE_IN * (len(panel.series) + 2)
    return _PLOT_IN + _LINE_IN * (len({series.label for series in panel.series}) + 3) / 2


@contextmanager
def _styled(salt: str) -> Iterator[None]:
    with matplotlib.rc_context(_STYLE | {"svg.hashsalt": salt}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Data has no positive values")
        yield


def draw(panels: list[Panel], palette: Palette, suffix: str) -> bytes:
    """The panels one below the other, as `svg`, `pdf` or `png`."""
    heights, output = [*map(_height_in, panels)], io.BytesIO()
    with _styled(printable(f"{panels[0].title} {panels[0].x}")):
        figure = Figure((_WIDTH_IN, sum(heights)), layout="constrained")
        parts: Any = figure.subfigures(len(panels), height_ratios=heights, squeeze=False)
        for panel, part in zip(panels, parts.flat, strict=True):
            plot = {"bar": _bars, "cell": _map}.get(panel.series[0].kind, _lines)
            keys = plot(part.subplots(), panel, palette)
            part.suptitle(textwrap.fill(_short(panel.title, 180), 62), size=10)
            labels = [artist.get_label() or key for key, artist in keys.items()]
            longest = max(map(len, labels))
            columns = 3 if longest <= 16 else 2 if longest <= 36 else 1
            part.legend(keys.values(), labels, loc="outside lower center", ncols=columns)
        undated = {
            "svg": dict.fromkeys(["Date", "Creator", "Format", "Type"]),
            "pdf": {"CreationDate": None},
        }
        figure.savefig(output, format=suffix, dpi=200, metadata=undated.get(suffix))
    return output.getvalue()


def inline(panel: Panel, palette: Palette) -> str:
    """An `<svg>` element for a page, which sets its size."""
    svg = draw([panel], palette, "svg").decode()
    head, _, body = svg[svg.index("<svg") :].partition(">")
    (box,) = re.findall(r'viewBox="[^"]*"', head)
    return f'<svg role="img" {box}>{re.sub(r"<style.*?</style>", "", body, count=1, flags=re.S)}'
