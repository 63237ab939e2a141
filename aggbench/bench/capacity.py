"""Whether a workload fits in this machine's memory."""

import psutil

from aggbench.errors import InputError
from aggbench.launcher.resources import memory_limit_bytes
from aggbench.units import format_bytes

_PROCESS_BYTES = 200_000_000  # An interpreter with torch.


def available_bytes(ranks: int) -> int:
    """What is left for the tensors of so many new ranks."""
    return min(psutil.virtual_memory().available, memory_limit_bytes()) - ranks * _PROCESS_BYTES


def require(name: str, ranks: int, tensor_bytes: int, remedy: str) -> None:
    """Refuse work that would not fit, before the system kills a rank for it."""
    if tensor_bytes > available_bytes(ranks):
        needed = format_bytes(tensor_bytes + ranks * _PROCESS_BYTES)
        raise InputError(
            f"{name} on {ranks} ranks needs about {needed} of memory, and "
            f"{format_bytes(available_bytes(0))} is available: {remedy}"
        )
