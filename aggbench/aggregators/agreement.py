"""How the ranks learn that their models and calls match, and which gradients exist on any."""

import hashlib
import zlib
from itertools import zip_longest

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.backend import default_group, routes
from aggbench.backend.staging import as_bytes
from aggbench.errors import InputError
from aggbench.packing.layout import Entry
from aggbench.torch_private import local_tensor

_DIGEST_BYTES = 8
_FIRST_LENGTH = 4096
_COMPLEMENTS = bytes(range(255, -1, -1))


def describe(entries: list[Entry], call: str) -> list[str]:
    """What must be the same on all ranks. Devices differ, but not which tensors share one."""
    devices = list(dict.fromkeys(entry.device for entry in entries))
    places = [f" on its device {i}" if len(devices) > 1 else "" for i in range(len(devices))]
    lines = [
        f"{e.name!r} of shape {list(e.shape)} and {e.dtype}{places[devices.index(e.device)]}"
        + (f", which is the shard {e.shard}" if e.shard else "")
        + (f" in the partition {e.partition}" if any(e.partition) else "")
        for e in entries
    ]
    return [f"the call {call}", *lines]


def digest(lines: list[str]) -> bytes:
    return hashlib.blake2b("\n".join(lines).encode(), digest_size=_DIGEST_BYTES).digest()


def bytes_of(tensor: Tensor) -> Tensor:
    return as_bytes(local_tensor(tensor).detach().resolve_conj().resolve_neg().contiguous())


def checksum(tensors: list[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        total = zlib.crc32(bytes_of(tensor).cpu().numpy().data, total)
    return total


def signature(tensor: Tensor) -> int:
    """A quicker checksum on any device, from the sum and the maximum of the 32-bit words."""
    data = bytes_of(tensor)
    if len(data) % 4 or data.storage_offset() % 4 or not len(data):
        data = torch.cat([data, data.new_zeros(4 - len(data) % 4)])
    # The sum wraps around, so 512 ones sum as zeros do. A wider one takes 13 times as long.
    words = data.view(torch.int32)
    total, largest = torch.stack([words.sum(dtype=torch.int32), words.max()]).tolist()
    return int(total * 2**31 ^ largest)


def require_in_step(position: str, group: dist.ProcessGroup | None) -> None:
    """All raise unless all are at the same `position`."""
    if default_group.resolve(group).size() > 1:
        Agreement(length=0).reach([], b"", [], group, position)


def _out_of_step(positions: list[str]) -> str:
    other = next(rank for rank, position in enumerate(positions) if position != positions[0])
    return (
        f"the ranks are out of step: rank 0 is at {positions[0]}, and rank {other} at "
        f"{positions[other]}. On every rank, load that rank's own state from the same step"
    )


class Agreement:
    """One all-reduce a call, of the digest and a byte for each parameter.

    The message has the same size on all ranks even if their models differ: a generous one at
    first, then that of the largest model agreed on.
    """

    def __init__(self, length: int | None = None) -> None:
        self._length = length

    def reach(
        self,
        lines: list[str],
        hashed: bytes,
        presence: list[int],
        group: dist.ProcessGroup | None,
        position: str = "",
    ) -> list[int]:
        """The largest of the ranks' codes for each parameter.

        All raise if their `lines`, of which `hashed` is the digest, or their positions differ.
        """
        length = _FIRST_LENGTH if self._length is None else self._length
        # The maxima of a hash and of its complement are this rank's only if all agree.
        mine = hashlib.blake2b(position.encode(), digest_size=_DIGEST_BYTES, key=hashed).digest()
        mine += mine.translate(_COMPLEMENTS)
        message = bytearray(mine + bytes(presence[:length]).ljust(length, b"\0"))
        sent = torch.from_numpy(np.frombuffer(message, np.uint8))
        control, device = routes.for_values(sent.device, (), group)
        reduced = sent.to(device)
        dist.all_reduce(reduced, dist.ReduceOp.MAX, control)
        if reduced is not sent:
            sent.copy_(reduced)
        if message[: len(mine)] != mine:
            models, positions = zip(*routes.gather_objects((lines, position), group), strict=True)
            if models.count(lines) == len(models):
                raise InputError(_out_of_step([*positions]))
            raise InputError(_first_difference([*models]))
        self._length = max(self._length or 0, len(presence))
        if len(presence) > length:
            return self.reach(lines, hashed, presence, group, position)
        return list(message[len(mine) :][: len(presence)])


def _first_difference(ranks: list[list[str]]) -> str:
    rows = zip_longest(*ranks, fillvalue="nothing more")
    row = next(row for row in rows if len(set(row)) > 1)
    other = next(rank for rank, line in enumerate(row) if line != row[0])
    return (
        f"the ranks differ: where rank 0 has {row[0]}, rank {other} has {row[other]}. Build the "
        "same model and make the same call on every rank"
    )
