"""The undocumented names of torch that this package uses, which a new torch may change."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

T = TypeVar("T")

DispatchMode: Any = TorchDispatchMode
AllgatherOptions: Any = dist.distributed_c10d.AllgatherOptions

ALL_GATHER_OUT = "_c10d_functional::all_gather_into_tensor_out"

_NEWEST_TESTED = (2, 14)

_subgroups_made = WeakKeyDictionary[dist.ProcessGroup, int]()


def is_known() -> bool:
    """Whether the tests have run on this version of torch, or on older and newer ones."""
    return tuple(map(int, torch.__version__.split(".")[:2])) <= _NEWEST_TESTED


def can_host_backend() -> bool:
    """Whether torch still has what a process group that is written in Python needs."""
    needs: list[tuple[Any, str]]
    needs = [(dist.ProcessGroup, n) for n in ("_register_backend", "_set_default_backend")]
    c10d, functional = torch._C._distributed_c10d, torch.ops._c10d_functional
    needs += [(c10d, "_register_work"), (c10d, "_allow_inflight_collective_as_graph_input")]
    needs += [(functional, "all_gather_into_tensor_out"), (dist.AllreduceOptions, "asyncOp")]
    return all(hasattr(*need) for need in needs)


def initialize_group(group: Any, rank: int, size: int) -> None:
    """Run the constructor of a `ProcessGroup` whose methods are written in Python."""
    dist.ProcessGroup.__init__(group, rank, size)  # type: ignore[call-arg]


def all_groups() -> set[dist.ProcessGroup]:
    return set(dist.distributed_c10d._world.pg_map)


def adopt_gloo(group: Any, gloo: Any) -> None:
    """Give `gloo` the queries about a group's backend. With None, only name its devices."""
    kind = dist.ProcessGroup.BackendType.GLOO
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), kind, gloo)
    group._set_default_backend(kind)


def timeout_getter(gloo: Any) -> Callable[[], timedelta]:
    """It follows `set_timeout`, and does not keep gloo's threads alive."""
    options = gloo.options
    return lambda: options._timeout


def requested_backends() -> set[str]:
    """Those of the group that torch is making, which it does not tell a backend's constructor."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    config = frame and frame.f_locals.get("backend_config")
    return {*config.get_device_backend_map().values()} if config else set()


def named_group(name: Any) -> Any:
    """The group that a functional collective was given, by its name or as it is."""
    if isinstance(name, str):
        return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
    return name if isinstance(name, dist.ProcessGroup) else unboxed_group(name)


def register_work(tensor: torch.Tensor, work: dist.Work) -> None:
    """Have the functional `wait_tensor` wait for a handle."""
    torch._C._distributed_c10d._register_work(tensor, work)


def graphs_take_unfinished_results() -> bool:
    """Whether a compiled graph may be the one to wait for an eager collective."""
    return torch._C._distributed_c10d._allow_inflight_collective_as_graph_input()


def store_of(group: Any) -> dist.Store:
    """Its keys are the group's own."""
    store: dist.Store = dist.distributed_c10d._world.pg_map[group][1]
    return store


def timeout_of(group: Any) -> timedelta | None:
    """That of its backend for host tensors, if it has one and another rank to wait for."""
    device = torch.device("cpu")
    has_one = group.size() > 1 and device in group._device_types
    return group._get_backend(device).options._timeout if has_one else None


def new_subgroup(group: Any, ranks: list[int]) -> dist.ProcessGroup:
    """A new group with a group's backend and timeout.

    All that group's members call this, and no other rank. Each passes the ranks that it joins.
    """
    backend = dist.get_backend(group)
    partial = len(ranks) < dist.get_world_size()
    # torch would name it by a count of groups, which differs among the members or, since 2.14,
    # which it would raise on them alone. Either way ranks wait for each other under two names.
    c10d: Any = dist.distributed_c10d
    _subgroups_made[group] = count = _subgroups_made.get(group, 0) + 1
    name, naming = f"{group.group_name}-subgroup-{count}-{ranks[0]}", c10d._process_group_name
    c10d._process_group_name = (lambda *_, **__: name) if partial else naming
    # With a device on the default group, NCCL would split its communicator, which takes all ranks.
    default = c10d._get_default_group()
    device = default.bound_device_id
    try:
        if partial and device is not None:
            default.bound_device_id = None
        subgroup: dist.ProcessGroup = dist.new_group(
            ranks, timeout_of(group), backend, use_local_synchronization=partial
        )
    finally:
        c10d._process_group_name = naming
        if device is not None:
            default.bound_device_id = device
    return subgroup


def backward_pass() -> int | None:
    """The id of the backward pass that this thread is in, if it is at one of the graph's nodes."""
    engine: Any = torch._C
    return None if engine._current_autograd_node() is None else engine._current_graph_task_id()


def will_get_gradient(parameter: torch.Tensor) -> bool:
    """In the backward pass that is running."""
    with torch.enable_grad(), suppress(RuntimeError):
        node = torch.autograd.graph.get_gradient_edge(parameter).node
        return bool(torch._C._will_engine_execute_node(node))
    return False


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Callbacks run in the order in which they were added. DDP waits for its buckets in one."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def unsaved_hook(hook: T) -> T:
    """Saving a tensor drops its hooks, and warns of any that is not marked so."""
    vars(hook)["__torch_unserializable__"] = True
    return hook


def version_of(tensor: torch.Tensor) -> int:
    """It counts the changes in place, except those of a tensor from inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def divides_by_all_ranks(ddp: Any) -> bool:
    """False once DDP has been told to divide by the ranks that have not joined."""
    return bool(getattr(ddp, "_divide_by_initial_world_size", True))


def comm_hook_name(ddp: Any) -> str:
    """That of the communication hook that DDP has been given, which is empty if it has none."""
    return str(ddp._get_ddp_logging_data().get("comm_hook", ""))


def has_python_comm_hook(ddp: Any) -> bool:
    return bool(ddp._comm_hooks)


def uses_python_reducer(ddp: Any) -> bool:
    return bool(getattr(ddp, "_use_python_reducer", False))


def is_making_optimizer_state() -> bool:
    """Whether `get_state_dict` or `set_state_dict` is stepping, only so that there is a state."""
    return _is_called_by("_init_optim_state")


def is_getting_optimizer_state() -> bool:
    """Whether `get_state_dict` is asking for a state, of which it keeps torch's two keys only."""
    return _is_called_by("_get_optim_state_dict")


def _is_called_by(function: str) -> bool:
    frame: Any = sys._getframe(2)
    for _ in range(8):  # Schedulers and frameworks wrap an optimizer's methods.
        if frame is None or frame.f_code.co_name == function:
            return frame is not None
        frame = frame.f_back
    return False


def never_compiled(owner: T) -> T:
    """Keep `torch.compile` out of a function, or of a class's methods, and out of all they call.

    `torch.compiler.disable` would import the compiler, and slow each call.
    """
    functions = vars(owner).values() if isinstance(owner, type) else [owner]
    with suppress(AttributeError, TypeError):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for function in filter(inspect.isfunction, functions):
            frames.set_code_exec_strategy(function.__code__, skip)
            vars(function)["_torchdynamo_disable"] = True
    return owner


def named_arguments(op: Any, args: tuple[Any, ...]) -> dict[str, Any]:
    """The positional arguments of an op of the dispatcher."""
    return {each.name: value for each, value in zip(op._schema.arguments, args, strict=False)}


def unboxed_group(boxed: Any) -> dist.ProcessGroup:
    """A group as the dispatcher passes it."""
    return dist.ProcessGroup.unbox(boxed)


def unboxed_work(boxed: Any) -> dist.Work | None:
    """A handle as the dispatcher returns it. NCCL has none for a blocking call."""
    return dist.Work.unbox(boxed)


def has_unscaled(scaler: Any, optimizer: Any) -> bool:
    return bool(scaler._per_optimizer_states[id(optimizer)]["stage"].name == "UNSCALED")


def find_overflows(scaler: Any, optimizer: Any) -> tuple[bool, list[torch.Tensor]]:
    """Unscale if need be. Gives whether any was found, and the flags that `scaler.update` reads."""
    earlier = []
    if not has_unscaled(scaler, optimizer):
        scaler.unscale_(optimizer)
    else:
        earlier = list(scaler._found_inf_per_device(optimizer).values())  # Clipping may hide these.
        scaler._check_inf_per_device(optimizer)
    flags = list(scaler._found_inf_per_device(optimizer).values())
    return any(earlier + flags), flags


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, outside autograd. Any other tensor is its own."""
    return getattr(tensor, "_local_tensor", tensor)


def shard_offsets(dtensor: Any) -> tuple[int, ...]:
    """Where this rank's shard begins in each dimension."""
    return (*dtensor.__create_chunk_list__()[0].offsets,)


def _fsdp_groups(modules: list[Any]) -> list[Any]:
    """FSDP2's groups of parameters. An older torch has at most one for each module."""
    states = [module._get_fsdp_state() for module in modules]
    groups = (getattr(s, "_fsdp_param_groups", None) or [s._fsdp_param_group] for s in states)
    return [group for own in groups for group in own if group is not None]


def sharded_parameters(fsdp_module: Any) -> list[torch.nn.Parameter]:
    """Those that a module reduces itself, rather than the modules inside it."""
    return [p.sharded_param for group in _fsdp_groups([fsdp_module]) for p in group.fsdp_params]


def sharded_behind(fsdp_modules: list[Any]) -> dict[int, torch.nn.Parameter]:
    """The sharded parameters whose places gathered ones have now, by the ids of those."""
    return {
        id(getattr(p._module_info.module, p._module_info.param_name)): p.sharded_param
        for group in _fsdp_groups(fsdp_modules)
        if not group.is_sharded
        for p in group.fsdp_params
    }


def reduces_between_replicas(fsdp_modules: list[Any]) -> bool:
    """Whether FSDP2's settings for accumulation would let it all-reduce in this backward pass."""
    is_last = fsdp_modules[0]._get_fsdp_state()._state_ctx.is_last_backward
    return is_last and any(
        g.reduce_grads and g.all_reduce_grads for g in _fsdp_groups(fsdp_modules)
    )


def after_fsdp_backward(fsdp_modules: list[Any], callback: Callable[[], None]) -> None:
    """Call it when FSDP2 has reduced a pass's last gradient, which autograd does not signal."""

    def end(own: Callable[[], None]) -> None:
        own()
        callback()

    for state in {module._get_fsdp_state() for module in fsdp_modules}:
        own = state._root_post_backward_final_callback
        state._root_post_backward_final_callback = partial(end, own)


def factor_of(op: Any) -> float:
    """What a `ReduceOp` that sums multiplies by."""
    return 1 if op == dist.ReduceOp.SUM else float(op.__getstate__()[1])


# One call for many tensors, which on a GPU is one launch.
foreach_add_, foreach_copy_ = torch._foreach_add_, torch._foreach_copy_
foreach_div_, foreach_mul_ = torch._foreach_div_, torch._foreach_mul_
