"""Running a function on local ranks."""

from collections.abc import Callable
from typing import Any, TypeVar

from aggbench.errors import whole_number
from aggbench.launcher.pool import Pool
from aggbench.launcher.rendezvous import DEFAULT_TIMEOUT_S
from aggbench.network import Cluster
from aggbench.network.cluster import Paths

T = TypeVar("T")


def launch(
    fn: Callable[..., T],
    world_size: int,
    *args: Any,
    backend: str = "auto",
    link: str | None = None,
    timeout: float = DEFAULT_TIMEOUT_S,
    ranks_per_host: int | None = None,
    host_link: str | None = None,
    network: Paths | None = None,
    stragglers: str | float = 0.0,
    straggler_seed: int = 0,
    transport: str | None = None,
) -> list[T]:
    """Run `fn(local_rank, *args)` in `world_size` processes that form a process group.

    A script calls this under `if __name__ == "__main__":`, since each rank imports the script.

    Args:
        backend: `shm`, `gloo`, `nccl` or `auto`.
        link: a link between hosts to emulate, such as `1gbit` or `100mbit,5ms`.
        timeout: seconds that a collective may wait for another rank.
        ranks_per_host, host_link, network, stragglers, straggler_seed, transport: the rest of the
            emulated cluster, as for `init`.

    Returns:
        What `fn` returned on each rank, in rank order.

    Raises:
        The first failure, with that rank's traceback. The other ranks are ended.
    """
    cluster = Cluster.parse(
        link, ranks_per_host, host_link, network, stragglers, straggler_seed, transport
    )
    cluster.require_joins(whole_number("world_size", world_size, 1))
    with Pool(world_size, backend, timeout, cluster=cluster) as pool:
        return pool.run(fn, *args)
