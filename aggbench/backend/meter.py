"""Counts what this process hands to the backend, and how its time there is spent."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter

import torch

from aggbench.network import wire_bytes


@dataclass
class Meter:
    """The calls on all groups of this process.

    Attributes:
        device: a GPU that is waited for whenever the time is read.
        operations: counts (kind, bytes, peers).
        groups: the names of those that they were on.
        decode_s: the time from the end of a gather or a receive to the next call, or to the end
            of the bucket. It is the work that grows with the number of messages.
        send_rounds: sends that began with no other in flight. The rest hide their latency.
    """

    device: torch.device | None = None
    operations: Counter[tuple[str, int, int]] = field(default_factory=Counter)
    groups: set[str] = field(default_factory=set)
    blocked_s: float = 0.0
    decode_s: float = 0.0
    send_rounds: int = 0
    _sending: int = 0
    _has_arrived: bool = False
    _decoding_since: float | None = None

    @property
    def payload_bytes(self) -> int:
        return sum(size * count for (_, size, _), count in self.operations.items())

    @property
    def wire_bytes(self) -> float:
        return sum(wire_bytes(*call) * count for call, count in self.operations.items())

    def now(self) -> float:
        if self.device is not None and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return perf_counter()

    def count(self, call: tuple[str, int, int], group: str) -> None:
        self.operations[call] += 1
        self.groups.add(group)

    def begin_send(self) -> None:
        self.send_rounds += not self._sending
        self._sending += 1

    def end_send(self) -> None:
        self._sending -= 1

    def arrive(self) -> None:
        """Messages have come, so decoding begins when the caller is no longer blocked."""
        self._has_arrived = True

    def unblock(self, since: float) -> None:
        now = self.now()
        self.blocked_s += now - since
        if self._decoding_since is not None:
            self._decoding_since += now - since
        elif self._has_arrived:
            self._decoding_since = now
        self._has_arrived = False

    def end_decoding(self) -> None:
        if self._decoding_since is not None:
            self.decode_s += self.now() - self._decoding_since
            self._decoding_since = None


#: The meter that the backend reports to. With none, counting costs nothing.
active: Meter | None = None


@contextmanager
def recording(meter: Meter | None = None) -> Iterator[Meter]:
    """Count the calls in a block, on a new meter or on top of an earlier count."""
    global active
    outer, counter = active, meter or Meter()
    active = counter
    try:
        yield counter
    finally:
        counter.end_decoding()
        active = outer
