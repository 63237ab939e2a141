"""The `aggbench` backend: a process group that counts calls and passes them to a transport."""

import warnings
from collections import deque
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import torch_private
from aggbench.backend import emulation, meter
from aggbench.backend.derived import DerivedCalls
from aggbench.backend.gloo import GlooTransport
from aggbench.backend.shm.mailbox import ANYONE
from aggbench.backend.shm.segment import UnavailableError
from aggbench.backend.shm.transport import ShmTransport
from aggbench.backend.staging import After, copy_back, host_buffer, is_plain, staged
from aggbench.backend.work import Work
from aggbench.errors import InputError

NAME = "aggbench"

#: `auto`, `shm` or `gloo`, for the groups that this process makes from now on.
preference = "auto"

_ENDED = Work(None, [])


def register_backend() -> None:
    dist.Backend.register_backend(NAME, _create, devices=["cpu", "cuda"])


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> "Group":
    return Group(_connect(store, rank, size, timeout) if size > 1 else None)


def _connect(store: dist.Store, rank: int, size: int, timeout: timedelta) -> GlooTransport:
    # Under torchrun the store outlives a group, and a new group must not read the old one's keys.
    store = dist.PrefixStore(str(store.add(f"generation/{rank}", 1)), store)
    if preference != "gloo":
        try:
            return ShmTransport(store, rank, size, timeout)
        except UnavailableError as error:
            if preference == "shm":
                raise InputError(f"{error}. Use the backend gloo or auto") from None
            if rank == 0:
                warnings.warn(f"aggbench is using gloo, since {error}", stacklevel=2)
    return GlooTransport(store, rank, size, timeout)


def _both(first: After | None, second: After) -> None:
    if first is not None:
        first()
    second()


def _is_a_lone_number(tensor: Tensor) -> bool:
    """To keep one alive keeps no larger storage and no graph."""
    is_lone = tensor.numel() == 1 and type(tensor) is Tensor and not tensor.requires_grad
    return is_lone and tensor.untyped_storage().nbytes() == tensor.nbytes


def _split_bytes(tensor: Tensor, rows: list[int], size: int) -> list[int]:
    total = len(tensor) if tensor.dim() else 1
    rows = rows or [total // size] * size
    if len(rows) != size or sum(rows) != total or min(rows) < 0:
        raise ValueError(f"cannot split {total} rows among {size} ranks as {rows}")
    return [count * tensor.nbytes // max(total, 1) for count in rows]


@torch_private.never_compiled
class Group(DerivedCalls):
    """The methods are those that torch.distributed and DDP call, under torch's names."""

    def __init__(self, transport: GlooTransport | None) -> None:
        """A group of one has no transport."""
        self._rank, self._size = (transport.rank, transport.size) if transport else (0, 1)
        torch_private.initialize_group(self, self._rank, self._size)
        self._transport = transport
        if self._transport is not None:
            torch_private.adopt_gloo(self, self._transport.gloo)
        self._shm = self._transport if isinstance(self._transport, ShmTransport) else None
        self._emulator = emulation.Emulator(self._transport)
        self._name = self._description = ""
        # Under `join`, DDP keeps only the C++ half of a number's handle, and waits on it later.
        self._lent: deque[Work] = deque(maxlen=64)
        self.shares_memory = self._shm is not None

    @cached_property
    def control(self) -> "Group":
        """The group for control messages, whose calls are counted under this one's name."""
        control = Group(self._transport and self._transport.for_control())
        control.setGroupName(self._name)
        return control

    def getBackendName(self) -> str:
        return NAME

    def size(self) -> int:
        """torch's would look for an override first, which takes microseconds."""
        return self._size

    def rank(self) -> int:
        return self._rank

    # torch would keep these in a registered backend, and a group of one has none.
    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    def shutdown(self) -> None:
        """Collectives in flight end first, as on gloo, since another rank may wait for them."""
        self._emulator.drain()
        if self._shm is not None:
            self._shm.drain()
        self.abort()

    def abort(self) -> None:
        if self._transport is not None:
            self._transport.close()
        self._emulator.close()
        vars(self).pop("control", None)

    def _start(
        self,
        operation: str,
        outputs: list[Tensor],
        inputs: list[Tensor],
        opts: Any,
        *arguments: Any,
        counted: tuple[str, int, int] | None = None,
        after: After | None = None,
    ) -> Work:
        """Count an operation, put its tensors where a transport can reach them, and start it."""
        if (counter := meter.active) is not None:
            counter.end_decoding()
        start, blocking = counter.now() if counter else 0, opts is not None and not opts.asyncOp
        if self._transport is None:
            if operation in ("send", "recv"):
                raise ValueError("a group of one has no other rank to send to or receive from")
            job, after = None, partial(copy_back, outputs, inputs[: len(outputs)], after)
        else:
            call = counted or (operation, sum([t.nbytes for t in inputs]), self._size - 1)
            if counter is not None and operation != "recv":
                counter.count(call, self._name)
            targets, sources = outputs, inputs
            if not all(map(is_plain, outputs)):
                targets = [*map(staged if inputs is outputs else host_buffer, outputs)]
                after = partial(copy_back, outputs, targets, after)
            sources = targets if inputs is outputs else [*map(staged, inputs)]
            begin, port = getattr(self._transport, operation), emulation.active
            if port is None:
                job = begin(targets, sources, blocking, *arguments)
            elif operation in ("send", "recv"):
                job = getattr(self._emulator, operation)(port, *targets, *sources, *arguments)
            else:
                begin = partial(begin, targets, sources, True, *arguments)
                job = self._emulator.collective(port, call, begin, blocking)
        if counter is not None and operation == "send":
            counter.begin_send()
            after = counter.end_send
        elif counter is not None and operation in ("all_gather", "gather", "recv"):
            after = partial(_both, after, counter.arrive)
        work = Work(job, outputs, after)
        if blocking or job is None:
            work.result()
        if counter is not None:
            counter.unblock(start)
        return work

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Work:
        if hasattr(opts, "asyncOp"):
            op = opts.reduceOp.op
        else:
            tensors = [tensors] if isinstance(tensors, Tensor) else tensors
            op, opts = dist.ReduceOp.SUM if opts is None else getattr(opts, "op", opts), None
        if tensors[0].is_sparse:
            return self._reduce_sparse(tensors, op)
        if len(tensors) == 1 and opts and not opts.asyncOp and self._reduce_now(tensors, op):
            return _ENDED
        if op == dist.ReduceOp.PREMUL_SUM:
            raise ValueError("PREMUL_SUM is NCCL's alone: multiply first, and use SUM")
        if len(tensors) > 1 and len({tensor.dtype for tensor in tensors}) > 1:
            raise ValueError("tensors that are reduced together must have one dtype")
        work = self._start("all_reduce", tensors, tensors, opts, op)
        if opts and opts.asyncOp and len(tensors) == 1 and _is_a_lone_number(tensors[0]):
            self._lent.append(work)
        return work

    allreduce_coalesced = allreduce

    def reduce_in_place(self, tensors: list[Tensor], op: Any, async_op: bool) -> Work | None:
        """As `dist.all_reduce`, for many tensors of one dtype. Shared memory packs none."""
        if async_op:
            return self.allreduce(tensors, op)
        if not self._reduce_now(tensors, op):
            self.allreduce(tensors, op).wait()
        return None

    def _reduce_now(self, tensors: list[Tensor], op: Any) -> bool:
        """All-reduce tensors of one dtype where they lie, or say that shared memory cannot.

        This is the short way for the commonest call, whose time is mostly Python's.
        """
        if self._shm is None or emulation.active or not all(map(is_plain, tensors)):
            return False
        if (counter := meter.active) is None:
            return self._shm.reduce_now(tensors, op) is not None
        counter.end_decoding()
        start = counter.now()
        if (size := self._shm.reduce_now(tensors, op)) is not None:
            counter.count(("all_reduce", size, self._size - 1), self._name)
            counter.unblock(start)
        return size is not None

    def _reduce_sparse(self, tensors: list[Tensor], op: Any) -> Work:
        if self._transport is None:
            return Work(None, tensors)
        coalesced = tensors[0].coalesce()
        call = "all_gather", coalesced.indices().nbytes + coalesced.values().nbytes, self._size - 1
        if meter.active is not None:
            meter.active.count(call, self._name)
        begin, port = partial(self._transport.gloo.allreduce, tensors, op), emulation.active
        return Work(
            self._emulator.collective(port, call, begin, False) if port else begin(), tensors
        )

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        if len(outputs[0]) != self._size:
            raise ValueError(f"all_gather needs {self._size} outputs, not {len(outputs[0])}")
        return self._start("all_gather", outputs[0], inputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        if output.dtype != input.dtype or output.numel() != self._size * input.numel():
            raise ValueError(f"the output must hold {self._size} inputs, and have their dtype")
        whole = (
            output if self._transport is None and output.is_contiguous() else host_buffer(output)
        )
        parts = list(whole.detach().view(self._size, input.numel()))
        after = None if whole is output else partial(copy_back, [output], [whole])
        work = self._start("all_gather", parts, [input], opts, after=after)
        return Work(work, [output])

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        if not 0 <= opts.rootRank < self._size:
            raise ValueError(f"there is no rank {opts.rootRank} in a group of {self._size}")
        inputs = tensors if opts.rootRank == self._rank else []
        return self._start("broadcast", tensors, inputs, opts, opts.rootRank)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
        after: After | None = None,
    ) -> Work:
        receives = _split_bytes(output, output_rows, self._size)
        sends = _split_bytes(input, input_rows, self._size)
        # The cost model takes equal parts, so count the size that has as much leaving this rank.
        leaving = sum(sends) - sends[self._rank]
        counted = ("all_to_all", leaving * self._size // max(self._size - 1, 1), self._size - 1)
        return self._start(
            "all_to_all", [output], [input], opts, receives, sends, counted=counted, after=after
        )

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        whole = [torch.cat([tensor.detach().reshape(-1) for tensor in inputs[0]])]
        mine = whole[0].split([tensor.numel() for tensor in inputs[0]])[self._rank]
        counted = ("reduce_scatter", whole[0].nbytes, self._size - 1)
        after = partial(copy_back, outputs, [mine])
        op = opts.reduceOp.op
        work = self._start("all_reduce", whole, whole, opts, op, counted=counted, after=after)
        return Work(work, outputs)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        counted = self._to_root("reduce", tensors, opts)
        return self._start("reduce", tensors, tensors, opts, opts, counted=counted)

    def _to_root(self, kind: str, inputs: list[Tensor], opts: Any) -> tuple[str, int, int]:
        """The root's own part goes nowhere."""
        return kind, 0 if opts.rootRank == self._rank else inputs[0].nbytes, self._size - 1

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        parts, counted = outputs[0] if outputs else [], self._to_root("gather", inputs, opts)
        return self._start("gather", parts, inputs, opts, opts, counted=counted)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        return self._start("scatter", outputs, inputs[0] if inputs else [], opts, opts)

    def barrier(self, opts: Any = None) -> Work:
        return self._start("barrier", [], [], opts)

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        counted = ("send", tensors[0].nbytes, 1)
        return self._start("send", [], tensors, None, peer, tag, counted=counted)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        return self._start("recv", tensors, [], None, peer, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, ANYONE, tag)

    # The names that older versions of torch call.
    _allgather_base = all_gather_single
    alltoall_base = all_to_all_single
