"""Laying out tables and sentences, so that users' text stays text."""

import csv
import io
import re
import textwrap
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from aggbench import specs

WIDTH = 100


@dataclass(frozen=True)
class Table:
    """The first `left` columns are text, and the others figures. A row may stop short."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: int = 1


def printable(text: str) -> str:
    """With control characters spelt out, so that none reaches a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        1 + (unicodedata.east_asian_width(c) in "WF") - bool(unicodedata.combining(c)) for c in text
    )


def paragraph(text: str, indent: str = "", start: str = "") -> str:
    """Wrapped to `WIDTH`, with `start` before the first line and `indent` before the others."""
    wrapper = textwrap.TextWrapper(WIDTH, start, indent, break_on_hyphens=False)
    return wrapper.fill(printable(" ".join(text.split())))


def plain(block: Table | str) -> str:
    """At most `WIDTH` wide. A first cell that is too long for that gets a line of its own."""
    if isinstance(block, str):
        return paragraph(block)
    rows = [[printable(cell) for cell in row] for row in (block.header, *block.rows)]
    widths = [max(_width(row[i]) for row in rows if i < len(row)) for i in range(len(block.header))]
    room = max(_width(rows[0][0]), WIDTH - sum(widths[1:]) - 2 * len(widths[1:]))
    widths[0] = max(_width(row[0]) for row in rows if _width(row[0]) <= room)
    lines = [paragraph(block.title)] if block.title else []
    for number, row in enumerate(rows):
        if _width(row[0]) > room:
            lines.append(paragraph(row[0]))
            row[0] = ""
        pads = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=False)]
        cells = [
            c + p if i < block.left else p + c
            for i, (c, p) in enumerate(zip(row, pads, strict=True))
        ]
        lines.append("  ".join(cells).rstrip())
        if number == 0:
            lines.append("  ".join("-" * width for width in widths))
    return "\n".join(lines)


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", printable(text))


def markdown(block: Table | str) -> str:
    if isinstance(block, str):
        return _escaped(" ".join(block.split()))
    columns = len(block.header)
    header, *rows = (
        [*map(_escaped, row), *[""] * (columns - len(row))] for row in (block.header, *block.rows)
    )
    rule = ["---" if i < block.left else "---:" for i in range(columns)]
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
    return "\n".join([f"**{_escaped(block.title)}**", "", *lines] if block.title else lines)


_LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "×": r"$\times$",
    "±": r"$\pm$",
    "µ": r"$\mu$",
}


def latex(block: Table | str) -> str:
    """A `tabular` that needs no package. Sentences and titles become comments."""
    if isinstance(block, str):
        return paragraph(block, "% ", "% ")
    columns = len(block.header)
    header, *rows = (
        " & ".join(
            printable(cell).translate(str.maketrans(_LATEX))
            for cell in [*row, *[""] * (columns - len(row))]
        )
        + r" \\"
        for row in (block.header, *block.rows)
    )
    begin = rf"\begin{{tabular}}{{{'l' * block.left}{'r' * (columns - block.left)}}}"
    lines = [begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
    return "\n".join([latex(block.title), *lines] if block.title else lines)


def lay_out(blocks: Sequence[Table | str], style: str) -> str:
    """As a `table`, in `markdown` or in `latex`, with a newline at the end."""
    show = {"table": plain, "markdown": markdown, "latex": latex}[style]
    return "\n\n".join(map(show, blocks)) + "\n"


def comma_separated(rows: Sequence[dict[str, Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def cell(value: Any) -> Any:
        if isinstance(value, dict):
            value = specs.compose("", value).removeprefix(":")
        if not isinstance(value, str):
            return value
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerows([list(row) for row in rows[:1]] + [[*map(cell, row.values())] for row in rows])
    return output.getvalue()
