"""The files that `--network` takes: what `probe --output` saves, and logs of nccl-tests.

A probe's file is JSON with `network_version` and a list of `curves`, as `Curve.to_json` gives them.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from aggbench.errors import InputError, whole_number
from aggbench.files import read_text
from aggbench.network import nccl_tests
from aggbench.network.curve import Curve

VERSION = 1
MOST_BYTES = 64 * 2**20
MOST_CURVES = 256


def to_text(curves: Iterable[Curve], about: Mapping[str, Any]) -> str:
    """A file of these curves. `about` is for people, and is not read back."""
    saved = {"network_version": VERSION, **about, "curves": [curve.to_json() for curve in curves]}
    return json.dumps(saved, indent=1) + "\n"


def _from_json(text: str) -> list[Curve]:
    try:
        saved = json.loads(text)
    except (ValueError, RecursionError):
        raise InputError("it is truncated or damaged: run probe --output again") from None
    if "network_version" not in saved:
        raise InputError("it is other JSON: pass what probe --output saved or nccl-tests printed")
    if whole_number("its network_version", saved["network_version"], 1) > VERSION:
        raise InputError(f"it has the newer format {saved['network_version']}: upgrade aggbench")
    if not isinstance(curves := saved.get("curves"), list) or not curves:
        raise InputError("it has no curves: run probe --output again")
    return [*map(Curve.from_json, curves)]


def read(paths: Sequence[Path], ranks_per_host: int | None = None) -> tuple[Curve, ...]:
    """All the files' curves. `ranks_per_host` places the ranks of a log that does not list them."""
    curves: list[Curve] = []
    for path in paths:
        text = read_text(path, MOST_BYTES)
        try:
            # A container's log has a JSON object around each line that nccl-tests printed.
            if text.lstrip().startswith("{") and "algbw" not in text:
                found = _from_json(text)
            else:
                found = nccl_tests.parse(text, path.name, ranks_per_host)
        except InputError as error:
            raise InputError(f"cannot use {path}: {error}") from None
        curves += [replace(curve, source=path.name) for curve in found]
        if len(curves) > MOST_CURVES:
            raise InputError(f"--network takes at most {MOST_CURVES} measured curves: give fewer")
    transports = sorted({curve.transport for curve in curves if curve.layout.hosts > 1})
    if len(transports) > 1:
        raise InputError(
            f"the --network files were measured on {' and '.join(transports)}: give those of one"
        )
    return tuple(dict.fromkeys(curves))
