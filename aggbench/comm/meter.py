"""Counts what this process hands to the backend, and how long it is blocked there."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from aggbench.network import wire_bytes


@dataclass
class Meter:
    """The calls on all groups of this process. `operations` counts (kind, bytes, peers)."""

    operations: Counter[tuple[str, int, int]] = field(default_factory=Counter)
    blocked_s: float = 0.0

    @property
    def payload_bytes(self) -> int:
        return sum(size * count for (_, size, _), count in self.operations.items())

    @property
    def wire_bytes(self) -> float:
        return sum(wire_bytes(*call) * count for call, count in self.operations.items())


#: The meter that the backend reports to. With none, counting costs nothing.
active: Meter | None = None


@contextmanager
def recording(meter: Meter | None = None) -> Iterator[Meter]:
    """Count the calls in a block, on a new meter or on top of an earlier count."""
    global active
    outer, active = active, meter or Meter()
    try:
        yield active
    finally:
        active = outer
