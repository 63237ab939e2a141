"""How the ranks learn that their models match, and which gradients exist on any of them."""

import hashlib
from itertools import zip_longest

import numpy as np
import torch
import torch.distributed as dist

from aggbench.backend import routes
from aggbench.errors import InputError
from aggbench.packing.layout import Entry

_DIGEST_BYTES = 8
_FIRST_LENGTH = 4096


def describe(entries: list[Entry], call: str) -> list[str]:
    """What must be the same on all ranks. Devices differ, but not which tensors share one."""
    devices = list(dict.fromkeys(entry.device for entry in entries))
    places = [f" on its device {i}" if len(devices) > 1 else "" for i in range(len(devices))]
    lines = [
        f"{e.name!r} of shape {list(e.shape)} and {e.dtype}{places[devices.index(e.device)]}"
        + (f" in the partition {e.partition}" if any(e.partition) else "")
        for e in entries
    ]
    return [f"the call {call}", *lines]


def digest(lines: list[str]) -> bytes:
    """A hash and its complement: their maxima over the ranks are this rank's only if all agree."""
    hashed = hashlib.blake2b("\n".join(lines).encode(), digest_size=_DIGEST_BYTES).digest()
    return hashed + bytes(255 - byte for byte in hashed)


class Agreement:
    """One all-reduce a call, of the digest and a byte for each parameter.

    The message has the same size on all ranks even if their models differ: a generous one at
    first, then that of the largest model agreed on.
    """

    def __init__(self) -> None:
        self._length: int | None = None

    def reach(
        self, lines: list[str], hashed: bytes, presence: list[int], group: dist.ProcessGroup | None
    ) -> list[int]:
        """The largest of the ranks' codes for each parameter. All raise if `lines` differ."""
        length = _FIRST_LENGTH if self._length is None else self._length
        message = bytearray(hashed + bytes(presence[:length]).ljust(length, b"\0"))
        sent = torch.from_numpy(np.frombuffer(message, np.uint8))
        control, device = routes.for_values(sent.device, (), group)
        reduced = sent.to(device)
        dist.all_reduce(reduced, dist.ReduceOp.MAX, group=control)
        if reduced is not sent:
            sent.copy_(reduced)
        if message[: len(hashed)] != hashed:
            raise InputError(_first_difference(routes.gather_objects(lines, group)))
        self._length = max(self._length or 0, len(presence))
        if len(presence) > length:
            return self.reach(lines, hashed, presence, group)
        return list(message[len(hashed) :][: len(presence)])


def _first_difference(ranks: list[list[str]]) -> str:
    rows = zip_longest(*ranks, fillvalue="nothing more")
    row = next(row for row in rows if len(set(row)) > 1)
    other = next(rank for rank, line in enumerate(row) if line != row[0])
    return (
        f"the ranks differ: where rank 0 has {row[0]}, rank {other} has {row[other]}. Build the "
        "same model and make the same call on every rank"
    )
