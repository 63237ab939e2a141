"""Finding the link on which the emulator's all-reduce takes as long as a group's real one."""

import json
import statistics
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist

from aggbench import comm, network
from aggbench.analysis import text
from aggbench.backend import emulation
from aggbench.bench import capacity
from aggbench.bench.site import Site
from aggbench.bench.suspension import undisturbed
from aggbench.errors import InputError
from aggbench.launcher.worker import report
from aggbench.network import LOCAL, Link
from aggbench.units import format_bytes, format_rate, format_seconds

_FIRST_BYTES, _MOST_BYTES = 2**14, 2**26
_LONG_ENOUGH_S = 0.2


@dataclass(frozen=True)
class Finding:
    """`link` follows from the times of a tiny all-reduce and of one of `large_bytes`."""

    link: Link
    backend: str
    world_size: int
    small_s: float
    large_s: float
    large_bytes: int

    def render(self, style: str, hosts: int, probed: str) -> str:
        if style == "json":
            about = {"link": str(self.link), "hosts": hosts, "emulated": probed != LOCAL}
            return json.dumps(vars(self) | vars(self.link) | about, indent=2) + "\n"
        where = f"{hosts} hosts" if hosts > 1 else "one host, with no network between them"
        where = where if probed == LOCAL else f"an emulated link of {probed}"
        blocks = [
            f"{self.world_size} ranks on {where} ({self.backend}): an all-reduce takes "
            f"{format_seconds(self.small_s)} for 4 B and {format_seconds(self.large_s)} for "
            f"{format_bytes(self.large_bytes)}.",
            f"The bandwidth is {format_rate(self.link.bits_per_s)}, and the latency "
            f"{format_seconds(self.link.latency_s)} one way.",
            f"To reproduce it with run, train or predict: --link {self.link}",
        ]
        return text.lay_out(blocks, style)


def _time(size: int, repeats: int) -> float:
    tensor, samples = torch.zeros(size // 4, device=comm.device()), []
    for _ in range(1 + repeats):
        with emulation.over(None):
            comm.barrier()
        start = time.perf_counter()
        dist.all_reduce(tensor)
        tensor[0].item()  # A GPU has only been told to start.
        samples.append(time.perf_counter() - start)
        report()
    with emulation.over(None):
        return statistics.median(comm.all_reduce(samples[1:], "max"))


def _measure(rank: int, emulated: Link | None) -> Finding:
    with emulation.over(emulated):
        small_s = _time(4, 5)
        small_s = _time(4, min(200, 5 + int(_LONG_ENOUGH_S / small_s)))
        size = _FIRST_BYTES
        while size < _MOST_BYTES and _time(size, 1) < _LONG_ENOUGH_S + 4 * small_s:
            size *= 4
        large_s = _time(size, 5)
    load = network.load("all_reduce", size, comm.world_size() - 1)
    rate, latency_s = 8 * load.bytes / max(large_s - small_s, large_s / 2), small_s / load.hops
    link = Link(float(f"{rate:.3g}"), float(f"{latency_s:.2g}"))
    return Finding(link, str(comm.backend()), comm.world_size(), small_s, large_s, size)


def probe(
    site: Site, world_size: int, backend: str, emulated: Link | None, timeout_s: float
) -> Finding:
    if world_size < 2:
        raise InputError("one rank has no link to measure: use two ranks or more")
    emulation.require_emulable(network.Cluster(emulated), backend)
    here = site.ranks_here(world_size)
    site.together(lambda: capacity.require("probe", here, here * _MOST_BYTES, "use fewer ranks"))

    def measure() -> Finding:
        options = {"quiet_stdout": True, "use_gpus": not emulated}
        with site.pool(world_size, backend, timeout_s, 1, **options) as pool:
            finding: Finding = pool.run(_measure, emulated, patience_s=2 * timeout_s)[0]
        return finding

    return undisturbed(site, measure)
