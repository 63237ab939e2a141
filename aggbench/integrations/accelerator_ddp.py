"""How an `Accelerator`, which `Trainer` has too, wraps a model in DDP."""

from typing import Any

import torch.distributed as dist
from accelerate import Accelerator, DDPCommunicationHookType, DistributedType
from accelerate.utils import DistributedDataParallelKwargs

from aggbench import comm
from aggbench.errors import InputError
from aggbench.integrations.replica import FOR_FSDP
from aggbench.launcher import job


def require_ddp(accelerator: Accelerator, on_cpus: str) -> None:
    """Refuse a set-up in which the accelerator would not use plain DDP.

    `on_cpus` is the argument that makes it join the other processes where there is no GPU.
    """
    kind, layout = accelerator.distributed_type, accelerator.parallelism_config
    if kind == DistributedType.NO:
        if comm.world_size() > 1 or ((found := job.find()) and found.world_size > 1):
            raise InputError(f"each process would train alone: on CPUs, pass {on_cpus}")
    elif not kind.value.startswith("MULTI_") or (layout and layout.non_data_parallel_size > 1):
        name = "parallelism_config" if kind.value.startswith("MULTI_") else kind.value
        raise InputError(
            f"the integrations replace DDP, and this run uses {name}: turn that off, or " + FOR_FSDP
        )
    options = accelerator.ddp_handler
    if options is not None and options.comm_hook != DDPCommunicationHookType.NO:
        raise InputError("the strategy takes the place of DDP's comm_hook: leave that out")


def on_group(options: DistributedDataParallelKwargs | None, group: dist.ProcessGroup | None) -> Any:
    """Accelerate's options for DDP with a process group added, for which they have no field."""

    class OnGroup(DistributedDataParallelKwargs):
        def to_kwargs(self) -> dict[str, Any]:
            return {**super().to_kwargs(), "process_group": group}

    return options if group is None else OnGroup(**vars(options) if options else {})
