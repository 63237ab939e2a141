"""Which ranks share a host, on the emulated cluster if there is one and else on the real one."""

import os
import socket

import torch.distributed as dist

from aggbench.backend import emulation, routes


def real_name() -> str:
    """What this host is known by. Each of torchrun's agents counts as one."""
    return os.environ.get("GROUP_RANK", socket.gethostname())


def of_ranks(group: dist.ProcessGroup | None) -> list[int]:
    """Each of a group's ranks' hosts, numbered from 0 in order. All its ranks call it together."""
    emulated = emulation.host()
    names = routes.gather_objects(real_name() if emulated is None else emulated, group)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    return [numbers[name] for name in names]
