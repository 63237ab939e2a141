"""Drawing panels with matplotlib."""

import io
import re
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from aggbench import units
from aggbench.analysis.report.panels import Axis, Panel, Series
from aggbench.analysis.text import printable

# Okabe and Ito's colours, then some of Paul Tol's. No eye tells fourteen apart, so each has a
# marker of its own too.
_LOOKS = {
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
}
_SPARE = [("#663300", "H"), ("#EE3377", "s"), ("#6699CC", "^"), ("#997700", "D")]
_VARIANTS = ("-", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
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
    "": lambda value: f"{value:.3g}".replace("e-0", "e-"),
}

Looks = dict[str, tuple[str, str]]


def looks_of(strategies: Iterable[str]) -> Looks:
    """A built-in strategy has its colour and marker in every report. Others take what is free."""
    names = list(dict.fromkeys(strategies))
    free = cycle(
        _SPARE + [look for name, look in _LOOKS.items() if name not in (*names, "allreduce")]
    )
    return {name: _LOOKS.get(name) or next(free) for name in names} | {"": ("#bbbbbb", "")}


def _short(label: str, most: int = 34) -> str:
    label = re.sub(r"^[^:]*/(?=[^/:]*\.py:)", "", printable(label))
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
        axis.set_major_locator(ticker.MaxNLocator(5, integer=about.label == "rounds"))
    axis.set_major_formatter(ticker.FuncFormatter(tick))


def _bars(axes: Any, panel: Panel, looks: Looks) -> dict[str, Any]:
    for place, series in enumerate(panel.series):
        (compute, whole, _, low, high), colour = series.points[0], looks[series.strategy][0]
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


def _marks(series: Series, colour: str, marker: str, dashes: Any) -> dict[str, Any]:
    return {
        "points": {"marker": marker, "ls": dashes, "ms": 6, "clip_on": False},
        "curve": {"marker": marker, "ls": dashes, "ms": 4.5, "markevery": 0.2},
        "predicted": {"ls": "--" if dashes == "-" else dashes, "lw": 1.2},
        "emulated": {"marker": marker, "ls": "", "ms": 6, "zorder": 4},
        "break-even": {"marker": "o", "ls": "", "ms": 9, "mfc": "none", "mew": 1.4, "zorder": 5},
        "front": {
            "lw": 5,
            "alpha": 0.5,
            "drawstyle": "steps-post",
            "zorder": 1,
            "marker": "o",
            "ms": 13,
            "mew": 0,
        },
    }[series.kind] | {"color": colour}


def _lines(axes: Any, panel: Panel, looks: Looks) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    variants: dict[str, dict[str, Any]] = {}
    for series in panel.series:
        seen = variants.setdefault(series.strategy, {})
        dashes = seen.setdefault(series.label, _VARIANTS[len(seen) % len(_VARIANTS)])
        marks = _marks(series, *looks[series.strategy], dashes)
        if dashes != "-":
            marks |= {"mfc": "none" if series.kind == "break-even" else "white"}
        if series.strategy == "allreduce" and series.kind == "points":
            marks |= {"ms": 10, "mfc": "none", "mew": 1.5}  # Exact strategies lie on top of it.
        xs, ys, notes, lows, highs = zip(*series.points, strict=True)
        (line,) = axes.plot(xs, ys, **marks)
        for x, y, note in (
            zip(xs, ys, notes, strict=True) if series.kind == "points" and xs[1:] else ()
        ):
            text = _short(note.partition(":")[2], 22)
            axes.annotate(text, (x, y), (0, -12), textcoords="offset points", ha="center", size=7)
        if lows != highs:
            axes.fill_between(xs, lows, highs, color=marks["color"], alpha=0.15, lw=0)
        if series.kind == "predicted":
            line = Line2D([], [], marker=looks[series.strategy][1], ms=5, **marks)
        keys.setdefault(series.label, line)
    crossings = {s.label: s.points[0].note for s in panel.series if s.kind == "break-even"}
    keys = {f"{_short(k, 20)}, {crossings[k]}" if k in crossings else k: v for k, v in keys.items()}
    meanings: dict[str, tuple[str, Any]] = {
        "predicted": ("line: predicted", {"ls": "--"}),
        "emulated": ("mark: measured, emulated link", {"marker": "o", "ls": ""}),
        "break-even": (
            "ring: break-even, predicted",
            {"marker": "o", "ls": "", "ms": 9, "mfc": "none"},
        ),
    }
    for kind, (meaning, marks) in meanings.items():
        if any(series.kind == kind for series in panel.series):
            keys[meaning] = Line2D([], [], color="#777777", **marks)
    axes.set(
        xscale="log" if panel.x.is_log else "linear", yscale="log" if panel.y.is_log else "linear"
    )
    axes.grid()
    _scale(axes.xaxis, panel.x)
    _scale(axes.yaxis, panel.y)
    if panel.x.label == "ranks":
        axes.set_xticks(sorted({point.x or 1 for each in panel.series for point in each.points}))
    return keys


def _is_bars(panel: Panel) -> bool:
    return panel.series[0].kind == "bar"


def _height_in(panel: Panel) -> float:
    if _is_bars(panel):
        return 1.3 + 0.25 * len(panel.series)
    return _PLOT_IN + _LINE_IN * (len({series.label for series in panel.series}) + 3) / 2


@contextmanager
def _styled(salt: str) -> Iterator[None]:
    with matplotlib.rc_context(_STYLE | {"svg.hashsalt": salt}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Data has no positive values")
        yield


def draw(panels: list[Panel], looks: Looks, suffix: str) -> bytes:
    """The panels one below the other, as `svg`, `pdf` or `png`."""
    heights, output = [*map(_height_in, panels)], io.BytesIO()
    with _styled(printable(f"{panels[0].title} {panels[0].x}")):
        figure = Figure((_WIDTH_IN, sum(heights)), layout="constrained")
        parts: Any = figure.subfigures(len(panels), height_ratios=heights, squeeze=False)
        for panel, part in zip(panels, parts.flat, strict=True):
            keys = (_bars if _is_bars(panel) else _lines)(part.subplots(), panel, looks)
            part.suptitle(textwrap.fill(_short(panel.title, 120), 62), size=10)
            labels = [*map(_short, keys)]
            columns = 3 if max(map(len, labels)) <= 16 else 2
            part.legend(keys.values(), labels, loc="outside lower center", ncols=columns)
        undated = {
            "svg": dict.fromkeys(["Date", "Creator", "Format", "Type"]),
            "pdf": {"CreationDate": None},
        }
        figure.savefig(output, format=suffix, dpi=200, metadata=undated.get(suffix))
    return output.getvalue()


def inline(panel: Panel, looks: Looks) -> str:
    """An `<svg>` element for a page, which sets its size."""
    svg = draw([panel], looks, "svg").decode()
    head, _, body = svg[svg.index("<svg") :].partition(">")
    (box,) = re.findall(r'viewBox="[^"]*"', head)
    return f'<svg role="img" {box}>{re.sub(r"<style.*?</style>", "", body, count=1, flags=re.S)}'
