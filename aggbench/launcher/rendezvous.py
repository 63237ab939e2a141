"""Choosing a backend, and joining a process group with it."""

import atexit
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from aggbench.backend import default_group, emulation, group
from aggbench.errors import InputError, choose, number_in
from aggbench.launcher import job, meeting, placement, resources
from aggbench.network import Cluster
from aggbench.network.cluster import Paths

BACKENDS = ("auto", "shm", "gloo", "nccl")
DEFAULT_TIMEOUT_S = 600.0
#: Longer timeouts overflow the clocks of torch and gloo.
TIMEOUTS = "(0, 1e9]"


def choose_backend(backend: str, ranks: int, gpus: int, cluster: Cluster | None = None) -> str:
    """`backend`, checked for so many ranks with so many GPUs among them.

    `auto` becomes NCCL where each rank has a GPU, unless a link is to be emulated.
    """
    backend = choose("backend", backend, BACKENDS)
    emulation.require_emulable(cluster, backend)
    if backend == "nccl" and gpus < ranks:
        raise InputError(
            f"nccl needs a GPU for each of the {ranks} ranks, and they have {gpus}: use fewer "
            "ranks, or the backend auto"
        )
    is_delayed = cluster is not None and not cluster.is_free
    return "nccl" if backend == "auto" and gpus >= ranks and not is_delayed else backend


def usable_gpus() -> int:
    return torch.cuda.device_count() if dist.is_nccl_available() else 0


def join(backend: str, cluster: Cluster | None, timeout_s: float, **rendezvous: object) -> None:
    """Make the default group. Under NCCL, tensors on the host go through gloo."""
    if backend == "nccl":
        local_rank = int(os.environ.get("LOCAL_RANK") or 0)
        torch.cuda.set_device(placement.gpu_index(local_rank, torch.cuda.device_count()))
    else:
        group.preference = backend
    name = (
        "cpu:gloo,cuda:nccl"
        if backend == "nccl"
        else default_group.backend_name(os.environ.get("RANK", "0") == "0")
    )
    cluster = cluster or Cluster()
    if not cluster.is_free and name != group.NAME:
        raise InputError("a link cannot be emulated under this torch: upgrade aggbench")
    timeout = timedelta(seconds=timeout_s)
    dist.init_process_group(name, timeout=timeout, **rendezvous)  # type: ignore[arg-type]
    emulation.install(emulation.on_backend(cluster, backend))


def init(
    backend: str = "auto",
    link: str | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT_S,
    ranks_per_host: int | None = None,
    host_link: str | None = None,
    network: Paths | None = None,
    stragglers: str | float = 0.0,
    straggler_seed: int = 0,
    transport: str | None = None,
) -> None:
    """Join the other processes of `torchrun`, `mpirun` or `srun`; with none, make a group of one.

    It sets `RANK`, `WORLD_SIZE`, `LOCAL_RANK`, `LOCAL_WORLD_SIZE` and `GLOO_SOCKET_IFNAME` where a
    job lacks them. Unless `OMP_NUM_THREADS` is set, it lowers torch's threads to the rank's share
    of the cores. Take the GPU from `aggbench.comm.device()`, since a rank may see only its own.

    **Backends.**

    - `shm` is shared memory. It leaves `monitored_barrier` to gloo, and any reduction that is
      sparse, bitwise or a mean of integers.
    - Across hosts, `shm` uses gloo between them, and is reported as `shm+gloo`. All-to-all, gather,
      scatter, send and receive then go by gloo alone, and so do reduce-scatter and all-gather if
      the hosts are unequal. After a call has failed, such a group is out of use.
    - `gloo` goes through the same counting backend, with its threads set not to preempt the caller.
    - `nccl` is stock NCCL, with gloo for host tensors. It has never been run.
    - `auto` is NCCL if each rank has a GPU and no link is emulated, and else `shm`. If a host's
      ranks cannot share memory it is gloo, with a warning.

    A torch that is newer than 2.14 gets one warning. If it cannot host the backend, stock gloo
    takes over.

    **What works on `shm` and `gloo`.** DDP, FSDP2, device meshes, distributed checkpoints,
    `torch.compile`, and coalesced and functional collectives work, in a group of one too. So do
    `set_timeout`, a call's own timeout, and short forms such as `group.broadcast(tensor, 0)`.
    Tensors may have any strides, and an input may overlap an output. A reduce-scatter sends each
    rank only its own part, and the parts may differ in size; stock gloo's is a whole all-reduce.
    PyTorch's own `distributed_test` passes on three CPU ranks, apart from the four tests of
    `dist.monitored_barrier`. The differences from stock gloo are these:

    - torch refuses `dist.monitored_barrier`; `group.monitored_barrier()` works.
    - A mix such as `"cpu:aggbench,cuda:nccl"` is refused, since torch would drop the other backend.
    - `device_id` is accepted, and binds no device.
    - `split_group` and `merge_remote_group` are refused: use `new_group`.
    - Lists of replicas, such as `group.allreduce([a, b])`, are refused, as by NCCL.
    - A direct call of `torch.ops.c10d.*` goes to gloo, and is neither counted nor delayed.
    - torch's profiler and flight recorder do not see what shared memory carries.

    **Shared memory** needs Linux, and ranks of one user that see each other's `/proc` entries.

    - Results are bit-identical on all ranks and from run to run. 16-bit floats are summed in
      float32.
    - Ranks that call different collectives, or pass different sizes or dtypes, all get an error. A
      timeout names the missing rank, and a rank that has died is noticed at once.
    - Destroying a group cancels its pending sends and receives. An asynchronous reduction of dense
      tensors that is left to gloo returns once all ranks have called it.
    - Up to four threads share an all-reduce of 8 MiB or more, if every rank had that many torch
      threads, and cores for them, when the group was made.
    - Up to 45 ranks, a group takes at most 13 MiB of `/dev/shm`, plus 1 MiB for each rank and 0.5
      for each of its further threads. The file has no name, so nothing is left however the ranks
      end.

    Args:
        backend: `shm`, `gloo`, `nccl` or `auto`.
        link: a link between hosts to emulate, such as `1gbit` or `100mbit,5ms`.
        timeout: seconds that this call, and then a collective, may wait for another rank.
        ranks_per_host: the ranks on an emulated host, which share its link. By default one.
        host_link: what joins the ranks of a host. By default it is free.
        network: files of measured times to emulate, from `nccl-tests` or `aggbench probe`.
        stragglers: the spread of the ranks' compute times, such as `10%`. A rank draws a new speed
            at each step of an optimizer.
        straggler_seed: makes those speeds repeatable.
        transport: whose algorithms are costed: `shm`, `gloo`, `nccl`, or `ring` for ideal rings. By
            default the backend's, or that of the `network` files.

    Raises:
        ValueError: for a bad argument, or if this process is in a process group already.

    Examples:
        >>> import aggbench
        >>> import torch.distributed as dist
        >>> aggbench.init()
        >>> dist.get_rank(), dist.get_world_size()
        (0, 1)
        >>> dist.destroy_process_group()
    """
    if dist.is_initialized():
        raise InputError("this process is in a process group already: call aggbench.init() once")
    timeout = number_in("timeout", timeout, TIMEOUTS)
    emulated = Cluster.parse(
        link, ranks_per_host, host_link, network, stragglers, straggler_seed, transport
    )
    # With a GPU to spare, so that bad arguments are refused without waiting for the others.
    wants_gpu = choose_backend(backend, 1, 1, emulated) == "nccl" and dist.is_nccl_available()
    found = job.find()
    if found is None or found.world_size == 1:
        backend = choose_backend(backend, 1, usable_gpus(), emulated)
        join(backend, emulated, timeout, store=dist.HashStore(), rank=0, world_size=1)
    else:
        emulated.require_joins(found.world_size)
        met = meeting.meet(found, timeout, meeting.visible_gpus() if wants_gpu else [])
        backend = choose_backend(backend, found.world_size, met.placement.gpus, emulated)
        placement.export(met.placement, found.rank, found.world_size)
        if "OMP_NUM_THREADS" not in os.environ:  # Of the launchers, only torchrun sets it.
            share = resources.default_threads(met.placement.cores_per_rank)
            torch.set_num_threads(min(share, torch.get_num_threads()))
        store = dist.PrefixStore(f"{met.prefix}/group", met.store)
        join(backend, emulated, timeout, store=store, rank=found.rank, world_size=found.world_size)
    atexit.register(leave)


def leave() -> None:
    """Destroy all groups, so that no helper thread outlives the interpreter."""
    if dist.is_initialized():
        dist.destroy_process_group()
