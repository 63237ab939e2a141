"""Laying out tables and sentences, so that users' text stays text."""

import csv
import io
import re
import textwrap
from collections.abc import Callable, Sequence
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


class Code(str):
    """A line to copy, which is neither wrapped nor escaped."""


def printable(text: str) -> str:
    """With control characters spelt out, so that none reaches a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def paragraph(text: str, indent: str = "", start: str = "") -> str:
    """Wrapped to `WIDTH`, with `start` before the first line and `indent` before the others."""
    wrapper = textwrap.TextWrapper(WIDTH, start, indent, break_on_hyphens=False)
    return wrapper.fill(printable(" ".join(text.split())))


def _cells(table: Table, escape: Callable[[str], str]) -> list[list[str]]:
    """The header and the rows, with short rows filled up."""
    rows = table.header, *table.rows
    return [[*map(escape, row), *[""] * (len(table.header) - len(row))] for row in rows]


def plain(block: Table | str) -> str:
    """At most `WIDTH` wide. A first cell that is too long for that gets a line of its own."""
    if isinstance(block, str):
        return f"    {printable(block)}" if isinstance(block, Code) else paragraph(block)
    # Importing these would make `aggbench --help` a third slower.
    from tabulate import tabulate
    from wcwidth import wcswidth

    rows = _cells(block, printable)
    sides = ["left" if i < block.left else "right" for i in range(len(block.header))]

    def aligned(first_column: list[str]) -> list[str]:
        """The lines of the rows, between two rules. As `headers`, a row would be padded."""
        cells = [[first, *row[1:]] for first, row in zip(first_column, rows, strict=True)]
        text = tabulate(cells, colalign=sides, disable_numparse=True, preserve_whitespace=True)
        return text.split("\n")

    widest = max(wcswidth(rows[0][0]), WIDTH - len(aligned([""] * len(rows))[0]))
    first_column = [row[0] if wcswidth(row[0]) <= widest else "" for row in rows]
    rule, header, *body, _ = aligned(first_column)
    lines = [paragraph(block.title), header, rule] if block.title else [header, rule]
    for row, first, line in zip(rows[1:], first_column[1:], body, strict=True):
        lines += [line] if first == row[0] else [paragraph(row[0]), line]
    return "\n".join(lines)


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", printable(text))


def markdown(block: Table | str) -> str:
    if isinstance(block, str):
        return plain(block) if isinstance(block, Code) else _escaped(" ".join(block.split()))
    columns = len(block.header)
    header, *rows = _cells(block, _escaped)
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
    "–": "--",
}


def latex(block: Table | str) -> str:
    """A `tabular` that needs no package. Sentences and titles become comments."""
    if isinstance(block, str):
        return f"% {plain(block)}" if isinstance(block, Code) else paragraph(block, "% ", "% ")
    columns = len(block.header)
    cells = _cells(block, lambda cell: printable(cell).translate(str.maketrans(_LATEX)))
    header, *rows = (" & ".join(row) + r" \\" for row in cells)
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
