"""Reading a graph from a text file with a pair of ranks on each line."""

import re
from pathlib import Path

from aggbench.errors import InputError
from aggbench.files import read_text

# A spreadsheet's #REF! or #N/A is a lost edge, not a comment.
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)|%|//")
_LARGEST_FILE_BYTES = 2**26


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


def read(path: Path, size: int) -> list[tuple[int, int]]:
    """The edges. Fields are separated by commas or spaces, and lines of words may come first."""
    text = read_text(path, _LARGEST_FILE_BYTES)
    lines = [
        (number, fields)
        for number, line in enumerate(text.splitlines(), start=1)
        if (fields := _fields(line)) and not line.lower().startswith("sep=")
    ]
    while lines and all(_number(field) is None and "#" not in field for field in lines[0][1]):
        del lines[0]
    edges = []
    for number, fields in lines:
        ranks = [
            int(n) for n in map(_number, fields) if n is not None and n >= 0 and n.is_integer()
        ]
        if len(ranks) != 2 or len(fields) != 2:
            weights = " (for weights, pass a mixing matrix)" if len(fields) == 3 else ""
            raise InputError(
                f"{path}, line {number}: expected two ranks, such as `0, 1`, but found "
                f"{' '.join(fields)[:60]!r}{weights}"
            )
        if max(ranks) >= size:
            raise InputError(
                f"{path}, line {number}: there is no rank {max(ranks)} among {size}. Number the "
                f"ranks from 0 to {size - 1}, or change the world size"
            )
        edges.append((ranks[0], ranks[1]))
    if not edges and size > 1:
        raise InputError(
            f"{path} has no edges: write a pair of ranks, such as `0, 1`, on each line"
        )
    return edges
