"""Reading result files. Whatever passes here can be shown without further checks."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from aggbench import specs
from aggbench.analysis.results import SCHEMA_VERSION
from aggbench.errors import InputError
from aggbench.files import read_text
from aggbench.network import LOCAL, Cluster
from aggbench.network.trace import Trace

MOST_BYTES = 256 * 2**20
MOST_DEPTH = 32

_DEFAULTS = {"period": 1, "kernels": "fused", "hosts": 1, "skew": False}


@cache
def _validator() -> Callable[[Any], Any]:
    """It raises `ValueError`."""
    import fastjsonschema  # Measuring needs no reader, and so runs where this is not installed.

    schema = json.loads(files(__package__).joinpath("result.schema.json").read_text("utf-8"))
    validate: Callable[[Any], Any] = fastjsonschema.compile(schema)
    return validate


def _refuse(constant: str) -> None:
    raise ValueError(f"it has the number {constant}")


def _is_too_deep(document: Any) -> bool:
    level = [document]
    for _ in range(MOST_DEPTH):
        members = (each.values() if type(each) is dict else each for each in level)
        level = [item for each in members for item in each if type(item) in (dict, list)]
    return bool(level)


def _parse(path: Path) -> dict[str, Any]:
    text, again = (
        read_text(path, MOST_BYTES),
        "Pass a file that aggbench run, train, advise or training.record saved",
    )
    try:
        document = json.loads(text, parse_constant=_refuse)
        if not isinstance(document, dict) or "schema_version" not in document:
            raise InputError(f"{path} is not a result file: it has no schema_version. {again}")
        if _is_too_deep(document):
            raise RecursionError
    except RecursionError:
        raise InputError(f"{path} is nested more than {MOST_DEPTH} deep. {again}") from None
    except InputError:
        raise
    except ValueError as error:
        started = text.lstrip().startswith("{")
        cause = f"truncated or damaged ({error})" if started else "not JSON"
        raise InputError(f"{path} is {cause if text.strip() else 'empty'}. {again}") from None
    return document


def cluster_of(case: Mapping[str, Any]) -> Cluster | None:
    """The cluster that was emulated for a case, if any. Files with no `transport` had rings."""
    if case.get("cluster"):
        return Cluster.from_json(case["cluster"])
    cluster = Cluster.parse(case["link"], transport=case.get("transport") or "ring")
    return cluster if cluster.link else None


def read(path: Path) -> dict[str, Any]:
    """The document, with the keys that a case may leave out filled in."""
    document = _parse(path)
    version = document["schema_version"]
    if type(version) is int and version > SCHEMA_VERSION:
        raise InputError(
            f"{path} has the newer schema version {version}, and this aggbench reads up to "
            f"{SCHEMA_VERSION}: upgrade aggbench"
        )
    try:
        _validator()(document)
        if document["kind"] != "train":
            document.pop("advice", None)
        if "advice" in document:
            Cluster.from_json(document["advice"]["cluster"])
        runs = document.get("aggregation", [])
        for case in [*document["cases"], *runs]:
            cluster = cluster_of(case)
            case["link"] = cluster.name if cluster else LOCAL
            own = case.get("aggregation") if document["kind"] == "train" else None
            parts = [case, own] if isinstance(own, dict) else [case]
            for trace in filter(None, (part.get("trace") for part in parts)):
                if Trace.from_json(trace).world_size != case["world_size"]:
                    raise ValueError("a trace must have the case's number of ranks")
    except ValueError as error:
        cause = str(error).removeprefix("data").lstrip(".").strip()[:300]
        raise InputError(f"{path} is not a valid result file: {cause}. Run it again") from None
    for its_kind, case in [
        *((document["kind"], case) for case in document["cases"]),
        *(("run", case) for case in runs),
    ]:
        for kind, key in (("train", "curve"), ("record", "history")):
            if its_kind != kind:
                case.pop(key, None)  # It is what tells a case of that kind.
        case |= {key: value for key, value in _DEFAULTS.items() if case.get(key) is None}
        case |= {key: int(case[key]) for key in ("world_size", "hosts", "period")}
        case.pop("typed", None)  # `sources.labelled` sets it.
        case["spec"] = case.get("spec") or specs.compose(case["strategy"], case["options"])
    return document
