"""Measuring a share of a model that is too large, and scaling the figures up."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aggbench.bench.workloads import Workload

Shape = tuple[int, ...]

#: Two matrices of one size. Only a strategy that looks at shapes sends more for the second.
SQUARE, OBLONG = (512, 512), (128, 2048)

_TOTALS = (
    *("median_s", "compute_s", "decode_s", "pipelined_s", "comm_s", "copy_s"),
    *("peak_memory_bytes", "peak_device_memory_bytes"),
)
_SENT = ("payload_bytes", "wire_bytes", "host_link_bytes")
_NEARLY_ALL = 0.8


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


def edges(shapes: Sequence[Shape]) -> int:
    """The rows and columns of all matrices, which the bytes of a low-rank strategy follow."""
    return sum(shape[0] + math.prod(shape[1:]) for shape in shapes if len(shape) > 1)


def _correction(outcome: dict[str, Any], workload: "Workload") -> tuple[float, str | None]:
    """A factor for bytes that follow the edges, of which a small sample has more than its share."""
    share, own = outcome["elements"] / workload.elements, edges(workload.stand_ins)
    following = outcome.pop("bytes_per_edge", 0) * own
    if not following or not outcome.get("payload_bytes"):
        return 1, None
    excess, part = own / (share * workload.edges), min(1, following / outcome["payload_bytes"])
    if math.isclose(excess, 1, rel_tol=0.05):
        return 1, None
    cause = (
        f"its bytes depend on the layers' shapes, and the sample has {excess:.2g} times its share "
        "of rows and columns"
    )
    if part < _NEARLY_ALL:
        return 1, f"{cause}, so some bytes are off by that much: raise --sample"
    return 1 - part + part / excess, f"{cause}. Its bytes are corrected for that, but not its time"


def scaled_up(outcome: dict[str, Any], workload: "Workload", layout: str) -> dict[str, Any]:
    """A packed model has larger messages than its sample, and any other has more of them."""
    factor = workload.elements / outcome["elements"]
    correction, warning = _correction(outcome, workload)
    larger, more = (factor * correction, 1) if layout == "packed" else (correction, factor)
    factors = dict.fromkeys(_TOTALS, factor) | dict.fromkeys(_SENT, larger * more)
    factors["send_rounds"] = more
    scaled = {key: outcome[key] * by for key, by in factors.items() if outcome.get(key) is not None}
    scaled["samples_s"] = [sample * factor for sample in outcome["samples_s"]]
    if (operations := outcome.get("operations")) is not None:
        scaled["operations"] = [
            each | {"bytes": each["bytes"] * larger, "count": each["count"] * more}
            for each in operations
        ]
    if (trace := outcome.get("trace")) is not None:
        scaled["trace"] = trace | {
            "calls": [[kind, size * larger, *rest] for kind, size, *rest in trace["calls"]],
            "patterns": [
                each | {"per_step": each["per_step"] * more} for each in trace["patterns"]
            ],
        }
    about = {"tensors": workload.tensors, "elements": workload.elements, "warning": warning}
    return outcome | scaled | about
