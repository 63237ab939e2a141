"""Finding the link on which the emulator's all-reduce takes as long as a group's real one."""

import statistics
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist

from aggbench import comm, network
from aggbench.bench.site import Site
from aggbench.comm import emulation
from aggbench.comm.worker import report
from aggbench.errors import InputError
from aggbench.network import Link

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
        small_s = _time(4, min(200, 5 + int(1 / small_s)))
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
    use_gpus = emulated is None or backend == "nccl"
    emulation.require_emulable(emulated, backend)
    with site.pool(world_size, backend, timeout_s, 1, quiet_stdout=True, use_gpus=use_gpus) as pool:
        finding: Finding = pool.run(_measure, emulated, patience_s=2 * timeout_s)[0]
    return finding
