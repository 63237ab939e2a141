"""The result files that a command was pointed to, narrowed to the cases that were asked for."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from aggbench import specs
from aggbench.analysis import reader
from aggbench.errors import InputError, choose, fold

Case = dict[str, Any]


@dataclass(frozen=True)
class Source:
    """`name` tells the file from the others."""

    name: str
    document: dict[str, Any]


def _began(document: dict[str, Any]) -> float:
    try:
        return datetime.fromisoformat(document["datetime"]).timestamp()
    except (ValueError, OverflowError, OSError):
        return 0


def _has_result(document: dict[str, Any]) -> bool:
    return bool(document["cases"] or "untried" in document.get("advice", {}))


def load(paths: Sequence[Path]) -> list[Source]:
    """A folder stands for its JSON files, oldest run first."""
    found: list[tuple[Path, dict[str, Any]]] = []
    for path in paths:
        inside = sorted(path.glob("*.[jJ][sS][oO][nN]")) if path.is_dir() else [path]
        if not (inside := [each for each in inside if each == path or each.name[0] != "."]):
            raise InputError(f"{path} holds no .json file: name a result file, or their folder")
        read = [(each, reader.read(each)) for each in inside]
        # A run that is under way, or was killed early, has a file with no case.
        if any(map(_has_result, (document for _, document in read))):
            for each, document in read:
                if not _has_result(document):
                    warnings.warn(f"{each} has no case yet, and is left out", stacklevel=1)
            read = [(each, document) for each, document in read if _has_result(document)]
        found += sorted(read, key=lambda pair: _began(pair[1]))
    names = [path.name for path, _ in found]
    names = names if len(set(names)) == len(names) else [str(path) for path, _ in found]
    names = (
        names if len(set(names)) == len(names) else [f"{n} ({i})" for i, n in enumerate(names, 1)]
    )
    return [Source(name, document) for name, (_, document) in zip(names, found, strict=True)]


def is_strategy(case: Case, wanted: str) -> bool:
    """Whether it is a name, a spec with some of the options, or a pattern such as `topk*`."""
    if wanted == case["spec"] or fnmatchcase(case["spec"], wanted):
        return True
    try:
        spec = specs.parse(wanted)
    except InputError:
        return False
    name, options = fold(case["strategy"]), {fold(k): v for k, v in case["options"].items()}
    return fold(spec.name) in (name, name.rpartition(":")[2]) and all(
        options.get(fold(key), ...) == specs.literal(text) for key, text in spec.options.items()
    )


def _is_model(case: Case, wanted: str) -> bool:
    return fold(wanted) == fold(case["model"]) or fnmatchcase(case["model"], wanted)


def require_some(kind: str, wanted: str, cases: list[Case]) -> Callable[[Case], bool]:
    """A test for the `strategy` or `model` that is wanted, which some case must pass."""
    matches, key = (is_strategy, "spec") if kind == "strategy" else (_is_model, "model")
    if not any(matches(case, wanted) for case in cases):
        wanted = choose(kind, wanted, list(dict.fromkeys(case[key] for case in cases))[:50])
    return lambda case: matches(case, wanted)


def selection(
    sources: list[Source], strategies: Sequence[str], models: Sequence[str]
) -> Callable[[Case], bool]:
    cases = [case for source in sources for case in source.document["cases"]]
    tests = [
        [require_some(kind, each, cases) for each in wanted]
        for kind, wanted in (("strategy", strategies), ("model", models))
    ]
    return lambda case: all(any(test(case) for test in some) for some in tests if some)


def narrowed(sources: list[Source], keep: Callable[[Case], bool]) -> list[Source]:
    """A file of `advise` stays whole, since a part of it would give other advice."""
    return [
        each
        if "advice" in each.document
        else replace(
            each, document=each.document | {"cases": [*filter(keep, each.document["cases"])]}
        )
        for each in sources
    ]


def labelled(sources: list[Source], labels: Sequence[str]) -> list[Source]:
    """Each `LABEL=SPEC` takes the place of that `spec`, which is kept as `typed`."""
    cases = [case for source in sources for case in source.document["cases"]]
    names = {case["spec"]: case["spec"] for case in cases}
    for text in labels:
        label, _, wanted = (part.strip() for part in text.partition("="))
        if not (label and wanted):
            raise InputError(f"cannot read the label {text!r}: write it like 'Top-k 1%=topk'")
        matching = {case["spec"] for case in filter(require_some("strategy", wanted, cases), cases)}
        if len(matching) > 1 and wanted not in matching:
            raise InputError(f"{wanted} is any of {', '.join(sorted(matching))}: label one of them")
        names[wanted if wanted in matching else matching.pop()] = label
    if len({*names.values()}) < len(names):
        raise InputError("two strategies would have one label: give each its own")

    def renamed(case: Case) -> Case:
        return case | {"spec": names[case["spec"]], "typed": case["spec"]}

    return [
        replace(each, document=each.document | {"cases": [*map(renamed, each.document["cases"])]})
        for each in sources
    ]
