"""Each rank's local rank, GPU, cores and network interface, from what all ranks can see."""

import os
import socket
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from aggbench.launcher.job import is_loopback
from aggbench.launcher.resources import Cpus, cores_per_rank


@dataclass(frozen=True)
class Member:
    """What a rank knows before it has met the others.

    Attributes:
        local_rank: if its launcher has said.
        gpus: the UUIDs of those that it sees. Their indices differ from rank to rank.
        address: its own end of its connection to the master.
    """

    host: str
    local_rank: int | None
    gpus: list[str]
    cpus: Cpus
    address: str


@dataclass(frozen=True)
class Placement:
    """Where a rank stands in its job.

    Attributes:
        gpus: how many different ones the job's ranks would use; 0 if one of them sees none.
        peer_address: one that the interface for its traffic leads to.
    """

    host: str
    local_rank: int
    ranks_on_host: int
    gpus: int
    cores_per_rank: float
    peer_address: str


def gpu_index(local_rank: int, visible: int) -> int:
    """A rank may see all of its host's GPUs, only its own, or too few."""
    return local_rank % visible


def place(members: Sequence[Member]) -> list[Placement]:
    """The placement of each rank."""
    on_host, local_ranks = Counter[str](), []
    for member in members:
        local_ranks.append(on_host[member.host] if member.local_rank is None else member.local_rank)
        on_host[member.host] += 1
    pairs = list(zip(members, local_ranks, strict=True))
    chosen = {m.gpus[gpu_index(local, len(m.gpus))] if m.gpus else None for m, local in pairs}
    gpus, cores = 0 if None in chosen else len(chosen), cores_per_rank([m.cpus for m in members])
    # Debian resolves a host's own name to 127.0.1.1, so the master's host reaches it by loopback.
    outside = next((m.address for m in members if not is_loopback(m.address)), "127.0.0.1")
    return [
        Placement(
            m.host,
            local,
            on_host[m.host],
            gpus,
            cores,
            outside if is_loopback(m.address) else m.address,
        )
        for m, local in pairs
    ]


def _interface_to(address: str) -> str | None:
    with suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(address, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # For a datagram socket this only looks up the route.
            mine = probe.getsockname()[0]
        cards = psutil.net_if_addrs().items()
        return next((name for name, found in cards if mine in [a.address for a in found]), None)
    return None


def export(placement: Placement, rank: int, world_size: int) -> None:
    """Set the variables that `torchrun` sets, and gloo's interface, where they are missing."""
    variables = {
        "RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_RANK": placement.local_rank,
        "LOCAL_WORLD_SIZE": placement.ranks_on_host,
        # gloo would advertise whatever this host's name resolves to.
        "GLOO_SOCKET_IFNAME": _interface_to(placement.peer_address),
    }
    for name, value in variables.items():
        if value is not None and not os.environ.get(name):
            os.environ[name] = str(value)
