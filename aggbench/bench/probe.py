"""Timing a group's collectives at rising sizes, between its hosts and within them."""

import json
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist

from aggbench import comm
from aggbench.analysis import text
from aggbench.backend import emulation, hosts
from aggbench.backend.subgroups import Subgroup
from aggbench.bench import capacity
from aggbench.bench.site import Site
from aggbench.bench.suspension import undisturbed
from aggbench.errors import InputError
from aggbench.launcher.worker import report
from aggbench.network import Cluster, Layout, Link
from aggbench.network.curve import Curve
from aggbench.units import format_bytes, format_rate, format_seconds

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send")

_MOST_BYTES = 2**26
# A curve ends at the first size that takes this much longer than four of its smallest calls.
_LONG_ENOUGH_S = 0.2
_SECONDS_FOR_A_SIZE = 0.05


@dataclass(frozen=True)
class Finding:
    """What was measured. The first curve is that of an all-reduce on all ranks."""

    curves: tuple[Curve, ...]
    backend: str

    @property
    def cluster(self) -> Cluster:
        """The one with a plain link on which the smallest and largest all-reduce take as long."""
        curve, ranks = self.curves[0], self.curves[0].layout.ranks
        if curve.layout.hosts == 1:
            curve = replace(curve, layout=Layout(ranks, ranks, 1))
        measured = Cluster(None, curve.layout.per_host, transport=curve.transport, curves=(curve,))
        assert measured.between is not None
        rate, latency_s = measured.between.bits_per_s, measured.between.latency_s
        link = Link(float(f"{rate:.3g}"), float(f"{latency_s:.2g}"), None, measured.between.count)
        return replace(measured, link=link, curves=())

    def summary(self, emulated: Cluster) -> dict[str, object]:
        curve, cluster = self.curves[0], self.cluster
        assert cluster.link is not None
        return {
            "link": str(cluster.link),
            "bits_per_s": cluster.link.bits_per_s,
            "latency_s": cluster.link.latency_s,
            "backend": self.backend,
            "transport": cluster.transport,
            "world_size": curve.layout.ranks,
            "hosts": curve.layout.hosts,
            "ranks_per_host": cluster.ranks_per_host,
            "small_s": curve.seconds[0],
            "large_s": curve.seconds[-1],
            "large_bytes": curve.payload_bytes[-1],
            "emulated": not emulated.is_free,
        }

    def _table(self) -> text.Table:
        rows = [
            [
                curve.kind,
                f"{curve.layout.hosts} × {curve.layout.per_host}",
                format_seconds(curve.seconds[0]),
                format_bytes(curve.payload_bytes[-1]),
                format_seconds(curve.seconds[-1]),
                format_rate(8 / curve.byte_s),
            ]
            for curve in self.curves
        ]
        header = ["call", "hosts × ranks", "smallest takes", "largest", "takes", "bandwidth"]
        return text.Table("", header, rows, 2)

    def render(self, style: str, emulated: Cluster, saved: Path | None) -> str:
        if style == "json":
            return json.dumps(self.summary(emulated), indent=2) + "\n"
        curve, cluster = self.curves[0], self.cluster
        assert cluster.link is not None
        count = curve.layout.hosts
        where = f"{count} hosts" if count > 1 else "one host, with no network between them"
        where = where if emulated.is_free else f"an emulated link of {emulated.in_words()}"
        options = f"--link {cluster.link}"
        if cluster.ranks_per_host > 1:
            options += f" --ranks-per-host {cluster.ranks_per_host}"
        if cluster.transport == "nccl":
            advice = f"To predict for it: {options} --transport nccl"
        elif cluster.transport == "gloo" and cluster.ranks_per_host > 1:
            advice = (
                f"To reproduce it: {options}, with --backend gloo in run and train, or --transport "
                "gloo in predict"
            )
        else:
            advice = f"To reproduce it with run, train or predict: {options}"
        blocks: list[text.Table | str] = [
            f"{curve.layout.ranks} ranks on {where} ({self.backend}): an all-reduce takes "
            f"{format_seconds(curve.seconds[0])} for {format_bytes(curve.payload_bytes[0])} and "
            f"{format_seconds(curve.seconds[-1])} for {format_bytes(curve.payload_bytes[-1])}.",
            f"The bandwidth is {format_rate(cluster.link.bits_per_s * cluster.link.count)}, and "
            f"the latency {format_seconds(cluster.link.latency_s)} one way.",
            advice,
        ]
        if saved is not None:
            blocks += [self._table(), f"Saved. For the times at every size: --network {saved}"]
        return text.lay_out(blocks, style)


def _call(kind: str, elements: int, group: dist.ProcessGroup) -> Callable[[], torch.Tensor]:
    """A call whose payload has so many elements. It returns a tensor that the call wrote."""
    size, rank = group.size(), group.rank()
    shares = {"all_gather": size * elements, "reduce_scatter": elements // size}
    mine = torch.zeros(elements, device=comm.device())
    is_in_place = kind in ("all_reduce", "broadcast")
    theirs = mine if is_in_place else mine.new_zeros(shares.get(kind, elements))

    def send() -> None:
        sends = dist.P2POp(dist.isend, mine, group=group, group_peer=(rank + 1) % size)
        receives = dist.P2POp(dist.irecv, theirs, group=group, group_peer=(rank - 1) % size)
        for work in dist.batch_isend_irecv([receives, sends]):
            work.wait()

    start = {
        "all_reduce": lambda: dist.all_reduce(mine, group=group),
        "all_gather": lambda: dist.all_gather(list(theirs.chunk(size)), mine, group),
        "reduce_scatter": lambda: dist.reduce_scatter(theirs, list(mine.chunk(size)), group=group),
        "all_to_all": lambda: dist.all_to_all_single(theirs, mine, group=group),
        "broadcast": lambda: dist.broadcast(mine, group=group, group_src=0),
        "send": send,
    }[kind]

    def call() -> torch.Tensor:
        start()
        return theirs

    return call


def _time(call: Callable[[], torch.Tensor] | None, repeats: int) -> float:
    """The median time of the slowest rank. A rank with no call only keeps in step."""
    samples = []
    for _ in range(repeats):
        with emulation.over(None):
            comm.barrier()
        start = time.perf_counter()
        if call is not None:
            call()[0].item()  # A GPU has only been told to start.
        samples.append(time.perf_counter() - start)
        report()
    with emulation.over(None):
        return statistics.median(comm.all_reduce(samples, "max"))


def _curve(kind: str, group: dist.ProcessGroup | None, layout: Layout, transport: str) -> Curve:
    # With fewer than two elements for each rank, gloo's ring leaves out some of its steps.
    unit = 8 * layout.ranks
    most = _MOST_BYTES // (layout.ranks if kind == "all_gather" else 1)
    sizes, times = list[int](), list[float]()
    for size in sorted({unit, *(max(1, 4**power // unit) * unit for power in range(5, 14))}):
        if len(times) > 2 and (size > most or times[-1] > _LONG_ENOUGH_S + 4 * times[0]):
            break
        call = _call(kind, size // 4, group) if group is not None else None
        first_s = _time(call, 1)
        sizes.append(size)
        times.append(_time(call, min(50, max(3, int(_SECONDS_FOR_A_SIZE / first_s)))))
    if kind == "send":  # Each rank sends to the next, so one message leaves each host.
        layout = Layout(2, 2, 1) if layout.hosts > 1 else Layout(2, 1, 2)
    return Curve(kind, layout, transport, (*sizes,), (*times,))


def _plan(rank: int) -> Iterator[tuple[tuple[str, ...], Subgroup | None, Layout]]:
    """The calls to time after those on all ranks, with this rank's group if it takes part."""
    world, places = dist.group.WORLD, hosts.of_ranks(None)
    assert world is not None
    on_host = [[r for r, at in enumerate(places) if at == host] for host in range(max(places) + 1)]
    fullest, firsts = max(on_host, key=len), [ranks[0] for ranks in on_host]
    if len(fullest) == 1 or len(on_host) == 1:
        return
    # One rank on each host shows whether a host's other ranks bring links of their own.
    for kinds, members in ((KINDS, fullest), (KINDS[:1], firsts)):
        subgroup = Subgroup.of(world, members if rank in members else [rank])
        count = len({places[member] for member in members})
        layout = Layout(len(members), count, len(members) // count)
        yield kinds, subgroup if rank in members else None, layout


def measure(rank: int, emulated: Cluster, everything: bool) -> Finding:
    """What each rank of the default group does."""
    backend = str(comm.backend())
    transport = backend if backend in ("nccl", "gloo") else "shm"
    transport = transport if emulated.is_free else emulated.transport
    with emulation.over(None if emulated.is_free else emulated):
        places = hosts.of_ranks(None)
        layout = Layout(len(places), len({*places}), max(map(places.count, {*places})))
        kinds = KINDS if everything else KINDS[:1]
        curves = [_curve(kind, dist.group.WORLD, layout, transport) for kind in kinds]
        for some, subgroup, part in _plan(rank) if everything else ():
            group = subgroup.group if subgroup else None
            curves += [_curve(kind, group, part, transport) for kind in some]
    return Finding((*curves,), backend)


def probe(
    site: Site, world_size: int, backend: str, emulated: Cluster, timeout_s: float, everything: bool
) -> Finding:
    """The curve of an all-reduce, or with `everything` those of all collectives at each level."""
    if world_size < 2:
        raise InputError("one rank has no link to measure: use two ranks or more")
    emulation.require_emulable(emulated, backend)
    emulated.require_joins(world_size)
    here = site.ranks_here(world_size)
    needed = here * _MOST_BYTES * (4 if everything else 1)
    site.together(lambda: capacity.require("probe", here, needed, "use fewer ranks"))

    def attempt() -> Finding:
        options = {"quiet_stdout": True, "use_gpus": emulated.is_free}
        with site.pool(world_size, backend, timeout_s, 1, **options) as pool:
            cluster = emulation.on_backend(emulated, backend)
            finding: Finding = pool.run(measure, cluster, everything, patience_s=2 * timeout_s)[0]
        return finding

    return undisturbed(site, attempt)
