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
    """Run a function in local processes that form a process group, and return their results.

    A script calls this under `if __name__ == "__main__":`, since each rank imports the script. No
    rank outlives the parent, on Linux not even one that is stopped, and nothing listens beyond
    loopback.

    Args:
        fn: each rank runs `fn(local_rank, *args)`.
        world_size: the number of ranks, up to 1,024.
        *args: further arguments of `fn`.
        backend: `shm`, `gloo`, `nccl` or `auto`; see `init`.
        link: a link between hosts to emulate, such as `1gbit` or `100mbit,5ms`.
        timeout: seconds that a collective may wait for another rank.
        ranks_per_host: the ranks on an emulated host, which share its link. By default one.
        host_link: what joins the ranks of a host. By default it is free.
        network: files of measured times to emulate, from `nccl-tests` or `aggbench probe`.
        stragglers: the spread of the ranks' compute times, such as `10%`.
        straggler_seed: makes those speeds repeatable.
        transport: whose algorithms are costed; see `init`.

    Returns:
        What `fn` returned on each rank, in rank order.

    Raises:
        Exception: the first failure, in its own type and with that rank's traceback. If a rank
            raises or dies, the others are ended.

    Examples:
        >>> import aggbench
        >>> def mean_weight(local_rank):
        ...     import aggbench, torch
        ...
        ...     model = torch.nn.Linear(1, 1, bias=False)
        ...     model.weight.data.fill_(local_rank)
        ...     aggbench.create("allreduce").agg_model()(model)
        ...     return model.weight.item()
        >>> aggbench.launch(mean_weight, 2)
        [0.5, 0.5]
    """
    cluster = Cluster.parse(
        link, ranks_per_host, host_link, network, stragglers, straggler_seed, transport
    )
    cluster.require_joins(whole_number("world_size", world_size, 1))
    with Pool(world_size, backend, timeout, cluster=cluster) as pool:
        return pool.run(fn, *args)
