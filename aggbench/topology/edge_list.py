"""Reading a graph from a text file with an edge on each line."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from aggbench.errors import InputError
from aggbench.files import read_text

# A spreadsheet's #REF! or #N/A is a lost edge, not a comment.
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)|%|//")
_LARGEST_FILE_BYTES = 2**26
_SOURCES = {"source", "src", "from", "sender", "origin", "tail", "start"}
_TARGETS = {"target", "dst", "dest", "destination", "to", "receiver", "recipient", "head", "end"}
_WEIGHTS = {"weight", "weights", "w"}
_FOR_WEIGHTS = " (for weights, pass a mixing matrix)"


def _fields(line: str) -> list[str]:
    """Without a comment, quotes, or the `{}` that networkx writes after each edge."""
    content = _COMMENT.split(line)[0].strip().removesuffix("{}")
    return [field for field in re.split(r"""[\s,;"']+""", content) if field]


def _number(field: str) -> float | None:
    """numpy saves 1 as 1.000e+00."""
    try:
        return float(field)
    except ValueError:
        return None


def _count_numbers(fields: list[str]) -> int:
    return sum(_number(field) is not None for field in fields)


@dataclass(frozen=True)
class _Header:
    """The columns that a line names. The delimiter None is any white space."""

    names: list[str]
    delimiter: str | None
    sources: list[int]
    targets: list[int]
    weights: list[int]

    @classmethod
    def of(cls, line: str) -> "_Header | None":
        """numpy and others write the header as a comment."""
        content = re.split(r"\s#\s", line.lstrip("#%/ "))[0]
        delimiter = max(",;\t", key=content.count) if re.search("[,;\t]", content) else None
        names = next(csv.reader([content], delimiter=delimiter)) if delimiter else content.split()
        words = [set(map(str.lower, re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", n))) for n in names]

        def columns(wanted: set[str], other: set[str]) -> list[int]:
            """`to` comes before `time to live`, and a sentence is no name."""
            found = [i for i, w in enumerate(words) if w & wanted and not w & other and len(w) < 4]
            return [i for i in found if len(words[i]) == 1] or found

        sources, targets = columns(_SOURCES, _TARGETS), columns(_TARGETS, _SOURCES)
        named = {i for i, name in enumerate(names) if name.strip()}
        is_pair = delimiter and _fields(line) and len(named) == 2 and max(map(len, words)) < 3
        if is_pair and len(sources + targets) == 1:  # As in `rank,sends_to`.
            sources, targets = sources or [*named - {*targets}], targets or [*named - {*sources}]
        if not sources or not targets or _count_numbers(names):
            return None
        return cls(names, delimiter, sources, targets, columns(_WEIGHTS, _SOURCES | _TARGETS))

    def cells(self, lines: list[str]) -> Iterator[tuple[int, list[str]]]:
        """Each row's index among `lines`, and its cells. A quoted note may span lines."""
        if self.delimiter is None or len(self.names) == 2:
            yield from enumerate(map(_fields, lines))
            return
        kept = [f"{line}\n" if _fields(line) else "" for line in lines]
        rows = csv.reader(kept, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        for row in rows:
            yield rows.line_num - 1, [" ".join(_fields(cell)) for cell in row]


def _find_header(lines: list[str]) -> tuple[_Header | None, int]:
    """The header if it names the ends of an edge, and the index of the line after it."""
    first = next((i for i, s in enumerate(lines) if _count_numbers(_fields(s)) > 1), len(lines))
    for index in reversed(range(first) if first < len(lines) else ()):
        if header := _Header.of(lines[index]):
            _, cells = next(header.cells(lines[first:]))
            # Anything else is a title or a remark, such as `Links from and to the hub`.
            ends = [cells[i] for i in header.sources + header.targets if i < len(cells)]
            if _count_numbers(ends) > 1 or (header.delimiter and _fields(lines[index])):
                return header, index + 1
    return None, 0


def _by_header(
    path: Path, header: _Header, lines: list[str], start: int
) -> Iterator[tuple[int, list[str], list[str]]]:
    if len(header.sources + header.targets) > 2:
        raise InputError(
            f"{path}, line {start}: more than two columns could be the ends of an edge. Call "
            "those two `source` and `target`, and the others something else"
        )
    width = len(header.names)
    for index, cells in header.cells(lines[start:]):
        if not any(cells):
            continue
        row = cells + [""] * width
        weights = [row[i] for i in header.weights if row[i] and _number(row[i]) != 1]
        # Only a note may run over. After a number, more cells mean that the columns have slipped.
        excess = [*filter(None, cells[width:])] if _number(row[width - 1]) is not None else []
        ends = [row[header.sources[0]], row[header.targets[0]]]
        yield start + index + 1, ends, weights + _unless_a_note(excess)


def _unless_a_note(fields: list[str]) -> list[str]:
    """networkx writes an edge's attributes in braces."""
    return fields if fields and (_number(fields[0]) is not None or fields[0][0] == "{") else []


def _by_position(lines: list[str]) -> Iterator[tuple[int, list[str], list[str]]]:
    has_begun = False
    for number, fields in enumerate(map(_fields, lines), start=1):
        has_begun = has_begun or any(_number(each) is not None or "#" in each for each in fields)
        if has_begun and fields:
            yield number, fields[:2], _unless_a_note(fields[2:])


def _edge(place: str, ends: list[str], surplus: list[str], size: int) -> tuple[int, int]:
    ranks = [int(n) for n in map(_number, ends) if n is not None and n >= 0 and n.is_integer()]
    if len(ranks) != 2 or surplus:
        raise InputError(
            f"{place}: expected two ranks, such as `0, 1`, but found "
            f"{' '.join(ends + surplus).strip()[:60]!r}{_FOR_WEIGHTS * (len(ranks) == 2)}"
        )
    if max(ranks) >= size:
        raise InputError(
            f"{place}: there is no rank {max(ranks)} among {size}. Number the ranks from 0 to "
            f"{size - 1}, or change the world size"
        )
    return ranks[0], ranks[1]


def read(path: Path, size: int) -> list[tuple[int, int]]:
    """Each edge's source and target: by the header's names, or else the first two fields."""
    lines = read_text(path, _LARGEST_FILE_BYTES).splitlines()
    try:
        header, start = _find_header(lines)
        rows = _by_header(path, header, lines, start) if header else _by_position(lines)
        edges = [_edge(f"{path}, line {line}", ends, surplus, size) for line, ends, surplus in rows]
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV ({error}): check its quotes") from None
    if not edges and size > 1:
        raise InputError(
            f"{path} has no edges: write a pair of ranks, such as `0, 1`, on each line"
        )
    return edges
