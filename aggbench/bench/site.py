"""Where a command's ranks run: on this machine, or on the hosts of a `torchrun` group."""

import os
import socket
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

from aggbench.bench import machine
from aggbench.errors import InputError
from aggbench.launcher import supervisor
from aggbench.launcher.pool import Pool, cores

T = TypeVar("T")

_DEFAULT_WORLD_SIZE = 2
_VERSIONS = ("aggbench", "torch", "numba")


class Site:
    """This machine, on which the command starts its own ranks."""

    #: Whether this process prints and saves.
    is_leader = True
    hosts = 1

    def world_sizes(self, asked: list[int]) -> list[int]:
        return asked or [_DEFAULT_WORLD_SIZE]

    def ranks_here(self, world_size: int) -> int:
        return world_size

    def cores_per_rank(self, world_size: int) -> float:
        """On the machine that has fewest."""
        return cores() / world_size

    def threads(self, asked: int | None, world_size: int) -> int:
        return asked or max(1, int(self.cores_per_rank(world_size)))

    def pool(self, *args: Any, **options: Any) -> Pool:
        return Pool(*args, **options)

    def machine_info(self) -> dict[str, Any]:
        return machine.machine_info()

    def together(self, work: Callable[[], T]) -> T:
        return work()

    def require_same(self, facts: dict[str, Any]) -> None:
        """Refuse to go on unless every process of the command has these facts."""

    def close(self, is_early: bool) -> None:
        """Wait for the command's other processes, or tell them that this one ends early."""


class ClusterSite(Site):
    """The hosts on which `torchrun` has started this command, once for each rank."""

    def __init__(self) -> None:
        self._cluster = supervisor.Cluster()
        self.is_leader = self._cluster.rank == 0
        name, self._here = socket.gethostname(), machine.machine_info()
        mine = {"name": name} | self._here
        place = os.environ.get("GROUP_RANK", name), machine.identity()
        self._ranks = self._cluster.gather((*place, mine))
        self.hosts = len({host for host, _, _ in self._ranks})

    def world_sizes(self, asked: list[int]) -> list[int]:
        if set(asked) - {size := self._cluster.world_size}:
            raise InputError(f"torchrun has started {size} ranks: leave out --world-size")
        return [size]

    def ranks_here(self, world_size: int) -> int:
        return self._cluster.ranks_on_host

    def cores_per_rank(self, world_size: int) -> float:
        # Several hosts, such as containers, may be one machine.
        pooled: dict[str, set[int]] = {}
        for _, (name, cpus), _ in self._ranks:
            pooled.setdefault(name, set()).update(cpus)
        crowds = Counter(name for _, (name, _), _ in self._ranks)
        return min(len(cpus) / crowds[name] for name, cpus in pooled.items())

    def pool(self, *args: Any, **options: Any) -> Pool:
        return supervisor.ClusterPool(self._cluster, *args, **options)

    def machine_info(self) -> dict[str, Any]:
        hosts: dict[str, dict[str, Any]] = {}
        for rank, (host, _, info) in enumerate(self._ranks):
            hosts.setdefault(host, info | {"ranks": []})["ranks"].append(rank)
        return self._here | {"hosts": list(hosts.values())}

    def together(self, work: Callable[[], T]) -> T:
        return self._cluster.together(work)

    def require_same(self, facts: dict[str, Any]) -> None:
        versions = {f"the version of {n}": self._here[n].partition("+")[0] for n in _VERSIONS}
        python = {"the version of Python": self._here["python"].rpartition(".")[0]}
        self._cluster.require_same(versions | python | facts)

    def close(self, is_early: bool) -> None:
        self._cluster.leave(is_early)


def find() -> Site:
    return ClusterSite() if supervisor.is_described() else Site()
