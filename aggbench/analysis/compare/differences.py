"""What differs between the sides apart from the code, and so could explain a change."""

from typing import Any

from aggbench.analysis.compare.change import ASSUMED_LAUNCH_STDEV
from aggbench.analysis.compare.matching import Pair
from aggbench.analysis.sources import Source

_ABOUT_FILES = {
    "machines": ("cpu", "cores", "gpus", "system"),
    "versions": ("aggbench", "torch", "numba", "python", "cuda", "nccl", "driver", "triton"),
}
_ABOUT_CASES = {
    "data": ("seed", "elements", "synthetic", "data_sha256"),
    "options": ("options",),
    "thread counts": ("threads",),
    "emulated transports": ("transport",),
}


def _differing(old: dict[str, Any], new: dict[str, Any], keys: tuple[str, ...]) -> str:
    found = (key for key in keys if old.get(key) != new.get(key))
    return ", ".join(f"{key} {old.get(key)!s:.100} against {new.get(key)!s:.100}" for key in found)


def between_machines(sources: list[Source]) -> list[str]:
    found, first = [], sources[0]
    for source in sources[1:]:
        for what, keys in _ABOUT_FILES.items():
            infos = first.document["machine_info"], source.document["machine_info"]
            if difference := _differing(*infos, keys):
                found.append(
                    f"The {what} of {first.name} and {source.name} differ ({difference}), which "
                    "may explain a change. Measure both under the same conditions."
                )
    return found


def warnings(sources: list[Source], pairs: list[Pair], is_ranking: bool) -> list[str]:
    found = between_machines(sources)
    matched = [(p, p.old.row, p.new.row) for p in pairs if p.change and p.old and p.new]
    for what, keys in _ABOUT_CASES.items():
        examples: dict[str, str] = {}
        for pair, old, new in () if is_ranking else matched:
            if pair.after not in examples and (difference := _differing(old.case, new.case, keys)):
                examples[pair.after] = (
                    f"The {what} of {pair.before} and {pair.after} differ ({difference}, as for "
                    f"{old['spec']}). Measure both with the same options and inputs."
                )
        found += examples.values()
    if lone := [old for pair, old, _ in matched if pair.change and not pair.change.from_launches]:
        remedy = "train --seeds 3" if lone[0].is_training else "run --repeat 8"
        remedy = "" if lone[0].is_recording else f" Have that measured with {remedy}."
        found.append(
            f"Where a side has one launch, launches are assumed to differ by "
            f"{ASSUMED_LAUNCH_STDEV:.0%}, and a busy machine does worse.{remedy}"
        )
    return found
