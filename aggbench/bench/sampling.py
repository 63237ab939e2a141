"""Measuring a share of a model that is too large, and scaling the figures up."""

import math
from collections.abc import Sequence
from typing import Any

Shape = tuple[int, ...]

_TOTALS = (
    *("median_s", "compute_s", "decode_s", "comm_s", "copy_s", "host_link_bytes"),
    *("payload_bytes", "wire_bytes", "peak_memory_bytes", "peak_device_memory_bytes"),
)


def representatives(shapes: Sequence[Shape], share: float) -> tuple[Shape, ...]:
    """Layers with that share of the tensors and of the elements, and a like mix of sizes.

    Vectors and matrices are each sorted by size and cut into runs. One layer stands for a run, with
    its first dimension fitted so that a lone huge layer neither is missed nor takes over.
    """
    chosen = []
    for is_matrix in (False, True):
        kin = sorted((s or (1,) for s in shapes if (len(s) > 1) == is_matrix), key=math.prod)
        runs = math.ceil(len(kin) * share)
        for index in range(runs):
            run = kin[index * len(kin) // runs : (index + 1) * len(kin) // runs]
            size = share * sum(map(math.prod, run))
            nearest = min(run, key=lambda shape: abs(math.log(math.prod(shape) / size)))
            chosen.append((max(1, round(size / math.prod(nearest[1:]))), *nearest[1:]))
    return tuple(chosen)


def _scaled_trace(saved: dict[str, Any], factor: float, grows: str) -> dict[str, Any]:
    if grows == "bytes":
        return saved | {"calls": [[c[0], c[1] * factor, *c[2:]] for c in saved["calls"]]}
    patterns = [each | {"per_step": each["per_step"] * factor} for each in saved["patterns"]]
    return saved | {"patterns": patterns}


def scaled_up(outcome: dict[str, Any], tensors: int, elements: int, layout: str) -> dict[str, Any]:
    """A packed model has larger messages than its sample, and any other has more of them."""
    factor, grows = elements / outcome["elements"], "bytes" if layout == "packed" else "count"
    keys = [*_TOTALS, *["send_rounds"] * (grows == "count")]
    scaled = {key: outcome[key] * factor for key in keys if outcome.get(key) is not None}
    scaled["samples_s"] = [sample * factor for sample in outcome["samples_s"]]
    if outcome.get("operations") is not None:
        scaled["operations"] = [o | {grows: o[grows] * factor} for o in outcome["operations"]]
    if outcome.get("trace") is not None:
        scaled["trace"] = _scaled_trace(outcome["trace"], factor, grows)
    return outcome | scaled | {"tensors": tensors, "elements": elements}
