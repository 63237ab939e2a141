"""Writing the page or one chart, in the form that the file's name asks for."""

from pathlib import Path

from aggbench.analysis import text
from aggbench.analysis.report.makers import MAKERS
from aggbench.analysis.report.palette import palette_for
from aggbench.analysis.rows import Row
from aggbench.analysis.sources import Source
from aggbench.errors import InputError
from aggbench.files import replace_whole

_PAGES, _CHARTS = ("html", "htm"), ("pdf", "svg", "png", "csv")
_MOST_SERIES = 400


def _content(sources: list[Source], chart: str | None, suffix: str) -> bytes:
    panels = list(MAKERS[chart].panels(sources)) if chart else []
    if chart and not panels:
        others = [name for name, maker in MAKERS.items() if any(maker.panels(sources))]
        raise InputError(
            f"the chart {chart} needs a result of {MAKERS[chart].needs}. These files support: "
            f"{', '.join(others) or 'none'}"
        )
    if suffix == "csv":
        return text.comma_separated([each for panel in panels for each in panel.records()]).encode()
    if sum(len(panel.series) + 10 for panel in panels) > _MOST_SERIES:
        raise InputError("that is too much for one figure: narrow it with --model or --strategy")
    from aggbench.analysis.report import page, plots  # matplotlib is slow to import.

    palette = palette_for(Row(c) for each in sources for c in each.document["cases"])
    return plots.draw(panels, palette, suffix) if chart else page.render(sources, palette).encode()


def save(sources: list[Source], chart: str | None, output: Path) -> None:
    suffix = output.suffix.lower().lstrip(".")
    if suffix not in (_CHARTS if chart else _PAGES):
        raise InputError(
            f"cannot save {'a chart' if chart else 'the page'} as {output}: the page needs an "
            f"--output that ends in .html, and a --chart one that ends in .{', .'.join(_CHARTS)}"
        )
    if not any(each.document["cases"] or "advice" in each.document for each in sources):
        raise InputError("there is no case to report: pass another file or filter")
    content = _content(sources, chart, suffix)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        replace_whole(output, content)
    except OSError as error:
        raise InputError(
            f"cannot write to {output}: {error.strerror}. Pass another --output"
        ) from None
