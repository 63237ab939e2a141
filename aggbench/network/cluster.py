"""The one description of a cluster, for the emulator and for predictions."""

import math
import os
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

from aggbench import units
from aggbench.errors import InputError, choose, number_in, whole_number
from aggbench.network import curve_files
from aggbench.network.curve import Curve
from aggbench.network.layout import Layout
from aggbench.network.link import LOCAL, Link
from aggbench.network.measured import Level

#: Each transport that can be costed, in words.
TRANSPORTS = {
    "shm": "shared memory within a host and gloo between hosts",
    "gloo": "gloo",
    "nccl": "NCCL",
    "ring": "ideal rings",
}
MEASURED = "measured"

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def _parse_spread(given: str | float) -> float:
    if isinstance(given, str):
        match = re.fullmatch(rf"({units.NUMBER})\s*(%?)", given.strip())
        if not match:
            raise InputError(f"cannot read the stragglers {given!r}: write a spread like 10%")
        given = float(match[1]) / (100 if match[2] else 1)
    return number_in("the spread of stragglers (10% is 0.1)", given, "[0, 2]")


@cache
def _expected_maximum(count: int) -> float:
    """The mean of the largest of `count` absolute values of a standard normal variable."""
    quantiles = (((i + 0.5) / 512) ** (1 / count) for i in range(512))
    return fmean(NormalDist().inv_cdf((1 + quantile) / 2) for quantile in quantiles)


@dataclass(frozen=True)
class Cluster:
    """Hosts of `ranks_per_host` ranks, filled in rank order. A world size says how many there are.

    `link` joins the hosts, and `host_link` the ranks of one. Where either is None, `curves` give
    the times if some were measured at that level, and otherwise it is free. `stragglers` is the
    spread of compute times, which `seed` makes repeatable. `speedup` multiplies the bandwidth that
    was measured between hosts, to ask what faster or slower links would change.
    """

    link: Link | None = None
    ranks_per_host: int = 1
    host_link: Link | None = None
    transport: str = "shm"
    stragglers: float = 0.0
    seed: int = 0
    curves: tuple[Curve, ...] = ()
    #: Whether the user or a file named the transport. Otherwise a run uses its backend's.
    is_transport_given: bool = field(default=False, compare=False)
    speedup: float = 1.0

    def __post_init__(self) -> None:
        if self.link and any(curve.layout.hosts > 1 for curve in self.curves):
            raise InputError(
                "the link and the network both describe what joins the hosts: give one"
            )

    @classmethod
    def parse(
        cls,
        link: str | None = None,
        ranks_per_host: int | None = None,
        host_link: str | None = None,
        network: Paths | None = None,
        stragglers: str | float = 0.0,
        seed: int = 0,
        transport: str | None = None,
    ) -> "Cluster":
        """Read a user's texts and files. The files give the defaults for what they show."""
        if ranks_per_host is not None:
            whole_number("ranks_per_host", ranks_per_host, 1)
        paths = [network] if isinstance(network, str | os.PathLike) else network or ()
        curves = curve_files.read([*map(Path, paths)], ranks_per_host)
        widest = max(curves, key=lambda curve: curve.layout.hosts, default=None)
        cluster = cls(
            Link.parse(link),
            ranks_per_host or max((curve.layout.per_host for curve in curves), default=1),
            Link.parse(host_link),
            choose("transport", transport or (widest.transport if widest else "shm"), TRANSPORTS),
            _parse_spread(stragglers),
            whole_number("seed", seed, 0),
            curves,
            is_transport_given=bool(transport or curves),
        )
        if cluster.host_link and cluster.ranks_per_host == 1:
            raise InputError(
                "--host-link (host_link) joins the ranks of a host: add --ranks-per-host "
                "(ranks_per_host) 2 or more"
            )
        return cluster

    def with_links(self, links: Sequence[str]) -> list["Cluster"]:
        """A cluster for each of `links`, after this one if its hosts are joined already."""
        inside = tuple(curve for curve in self.curves if curve.layout.hosts == 1)
        others = [
            replace(self, link=link, curves=inside) if link else Cluster()
            for link in map(Link.parse, links)
        ]
        return list(dict.fromkeys([self, *others] if self.between else others))

    @cached_property
    def measured_between(self) -> Level | None:
        """The curves that give the times between hosts, if any do."""
        curves = tuple(curve for curve in self.curves if curve.layout.hosts > 1)
        return Level(curves) if curves else None

    @cached_property
    def measured_within(self) -> Level | None:
        """The curves that give the times within a host, unless a link does."""
        curves = tuple(curve for curve in self.curves if curve.layout.hosts == 1)
        return Level(curves) if curves and not self.host_link else None

    def measured(self, layout: Layout) -> Level | None:
        """The curves that give a group's times, unless a link does."""
        return self.measured_between if layout.hosts > 1 else self.measured_within

    @cached_property
    def between(self) -> Link | None:
        """The link between hosts: the one given, or the one nearest to the measured curves."""
        level = self.measured_between
        return level.link(self.ranks_per_host, self.within is None) if level else self.link

    @cached_property
    def within(self) -> Link | None:
        """The link within a host: the one given, or the one nearest to the measured curves."""
        level = self.measured_within
        return level.link(self.ranks_per_host) if level else self.host_link

    def require_joins(self, world_size: int) -> None:
        """Refuse several hosts if only one was measured, rather than join them for free."""
        if self.curves and world_size > self.ranks_per_host and self.between is None:
            raise InputError(
                f"{world_size:,} ranks need several hosts of {self.ranks_per_host}, and --network "
                "has times within one host only: add a log of two hosts, or a --link"
            )

    def caveats(self) -> list[str]:
        """Sentences on what the measured curves leave open."""
        found = []
        if self.measured_between and self.ranks_per_host > 1 and self.within is None:
            found.append(
                "Calls within a host count as free: add a log of one host, or --host-link."
            )
        for level in filter(None, (self.measured_between, self.measured_within)):
            found += level.caveats()
        return list(dict.fromkeys(found))

    @property
    def is_free(self) -> bool:
        """Whether there is nothing to emulate."""
        return not (self.link or self.host_link or self.curves or self.stragglers)

    @property
    def name(self) -> str:
        """The `link` of a result's row: a link's spelling, `measured` or `local`."""
        return str(self.link or (MEASURED if self.curves else LOCAL))

    def host_of(self, rank: int) -> int:
        return rank // self.ranks_per_host

    def layout(self, members: Sequence[int]) -> Layout:
        """How a group of these global ranks lies on the hosts. Pass a `range` for a large one."""
        return Layout.of(members, self.ranks_per_host)

    def slowdown(self, rank: int, step: int) -> float:
        """The factor, at least 1, by which a rank's compute time is stretched in a step."""
        return 1 + self.stragglers * abs(random.Random(f"{self.seed} {rank} {step}").gauss(0, 1))

    def slowest(self, ranks: int, steps: int = 1) -> float:
        """The expected slowdown of the last of `ranks` that meet once in `steps` steps."""
        mean = _expected_maximum(1)
        return 1 + self.stragglers * (mean + (_expected_maximum(ranks) - mean) / math.sqrt(steps))

    def to_json(self) -> dict[str, Any]:
        return {
            "link": str(self.link or LOCAL),
            "ranks_per_host": self.ranks_per_host,
            "host_link": str(self.host_link or LOCAL),
            "transport": self.transport,
            "stragglers": self.stragglers,
            "seed": self.seed,
            "curves": [curve.to_json() for curve in self.curves],
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Cluster":
        names = ("link", "ranks_per_host", "host_link", "transport", "stragglers", "seed")
        cluster = cls.parse(**{name: saved[name] for name in names if name in saved})
        return replace(cluster, curves=tuple(map(Curve.from_json, saved.get("curves", ()))))

    def in_words(self) -> str:
        """Words for a title, such as `25 Gbit/s, 8 ranks on a host`."""
        parts = [self.link.in_words() if self.link else "no link"]
        if level := self.measured_between:
            parts = [f"the network of {level.sources}"]
        if self.ranks_per_host > 1:
            inside = f" joined by {self.host_link.in_words()}" if self.host_link else ""
            if (level := self.measured_within) and level.sources not in parts[0]:
                inside = f" as in {level.sources}"
            parts.append(f"{self.ranks_per_host:,} ranks on a host{inside}")
        if self.stragglers:
            parts.append(f"stragglers of {100 * self.stragglers:.3g}%")
        return ", ".join(parts)
