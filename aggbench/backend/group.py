"""The `aggbench` backend: a process group that counts calls and passes them to a transport."""

import warnings
from collections import deque
from contextvars import ContextVar
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import torch_private
from aggbench.backend import checks, emulation, functional, meter, overloads
from aggbench.backend.base import NAME
from aggbench.backend.derived import DerivedCalls
from aggbench.backend.gloo import GlooTransport
from aggbench.backend.overloads import DEFAULTS
from aggbench.backend.shm.mailbox import ANYONE
from aggbench.backend.shm.segment import UnavailableError, ranks_by_host
from aggbench.backend.shm.transport import ShmTransport
from aggbench.backend.staging import (
    After,
    copy_back,
    host_buffer,
    is_plain,
    overlap,
    share_storage,
    staged,
)
from aggbench.backend.two_level import TwoLevelTransport
from aggbench.backend.work import CallOptions, Work
from aggbench.errors import InputError
from aggbench.network.trace import POINT_TO_POINT, ROOTED, Call

#: `auto`, `shm` or `gloo`, for the groups that this process makes from now on.
preference = "auto"

#: The name of a group on which this thread's calls are refused, and the message for that.
forbidden = ContextVar[tuple[str, str] | None]("forbidden", default=None)

_ENDED = Work(None, [])


def register_backend() -> None:
    dist.Backend.register_backend(NAME, _create, devices=["cpu", "cuda"])


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> "Group":
    if others := torch_private.requested_backends() - {NAME}:
        raise InputError(
            f"{NAME} cannot share a group with {' and '.join(sorted(others))}, which torch would "
            f"drop. Use the backend '{NAME}', which takes CUDA tensors through the host, or "
            "'cpu:gloo,cuda:nccl'"
        )
    functional.install()
    return Group(_connect(store, rank, size, timeout) if size > 1 else None, store, timeout)


def _connect(store: dist.Store, rank: int, size: int, timeout: timedelta) -> GlooTransport:
    # Under torchrun the store outlives a group, and a new group must not read the old one's keys.
    store = dist.PrefixStore(str(store.add(f"generation/{rank}", 1)), store)
    if preference != "gloo":
        hosts = ranks_by_host(store, rank, size)
        # To ask for shared memory is an error if no two of the job's ranks can have it.
        insists = preference == "shm" and len(hosts) == size and not dist.is_initialized()
        try:
            if len(hosts) == 1 or insists:
                return ShmTransport(store, rank, size, timeout)
            if len(hosts) < size:
                return TwoLevelTransport(store, rank, size, timeout, hosts)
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


def _report_end(counter: meter.Meter, index: int, call: Call, work: Work) -> None:
    is_from_anyone = call.kind == "recv" and call.peer is None
    counter.end(index, call.kind, work._source_rank() if is_from_anyone else None)


def _is_detached_scalar(tensor: Tensor) -> bool:
    """To keep one alive keeps no larger storage and no graph."""
    is_scalar = tensor.numel() == 1 and type(tensor) is Tensor and not tensor.requires_grad
    return is_scalar and tensor.untyped_storage().nbytes() == tensor.nbytes


@torch_private.never_compiled
class Group(DerivedCalls):
    """The methods are those that torch.distributed and DDP call, under torch's names."""

    def __init__(
        self,
        transport: GlooTransport | None,
        store: dist.Store | None = None,
        timeout: timedelta = dist.default_pg_timeout,
    ) -> None:
        """A group of one has no transport."""
        super().__init__(transport, store, timeout)
        self._shm = transport if isinstance(transport, ShmTransport) else None
        self._emulator = emulation.Emulator(transport)
        # Under `join`, DDP keeps only the C++ half of a scalar's handle, and waits on it later.
        self._scalar_handles: deque[Work] = deque(maxlen=64)
        self._last_reduced: Call | None = None  # To make one anew takes a microsecond.
        self.shares_memory = self._shm is not None
        self.threads = self._shm.threads if self._shm else 1

    @cached_property
    def control(self) -> "Group":
        """The group for control messages, whose calls are counted under this one's name."""
        control = Group(self._transport and self._transport.for_control())
        control.setGroupName(self._name)
        return control

    def shutdown(self) -> None:
        """Collectives in flight end first, as on gloo, since another rank may wait for them."""
        self._emulator.drain()
        if self._transport is not None:
            self._transport.drain()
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
        after: After | None = None,
        result: list[Tensor] | None = None,
    ) -> Work:
        """Count an operation, put its tensors where a transport can reach them, and start it."""
        if (refusal := forbidden.get()) and refusal[0] == self._name:
            raise InputError(refusal[1])
        counter, port = meter.active, emulation.active
        if port is not None:
            port.straggler.lag()
        if counter is not None:
            counter.end_decoding()
            start = counter.now()
        options = CallOptions(opts is not None and not opts.asyncOp, opts)
        if outputs and inputs:
            checks.one_dtype(operation, outputs if inputs is outputs else [*outputs, *inputs])
        if counter is not None or port is not None:
            call, payload = self._describe(operation, outputs, inputs, arguments)
        if self._transport is None:
            job, after = None, self._copy_to_itself(operation, outputs, inputs, after)
        else:
            targets, sources = self._stage(outputs, inputs)
            if targets is not outputs:
                after = partial(copy_back, outputs, targets, after)
            begin = getattr(self._transport, operation)
            if port is None:
                job = begin(targets, sources, options, *arguments)
            elif operation in POINT_TO_POINT:
                job = getattr(self._emulator, operation)(port, call, *targets, *sources, *arguments)
            else:
                begin = partial(begin, targets, sources, CallOptions(True, opts), *arguments)
                job = self._emulator.collective(port, call, begin, options)
        if counter is not None and operation in ("all_gather", "gather", "recv"):
            after = partial(_both, after, counter.arrive)
        work = Work(job, result := outputs if result is None else result, after)
        if options.blocking or job is None:
            work._settle()
        elif torch_private.graphs_take_unfinished_results():
            for tensor in result:
                torch_private.register_work(tensor, work)
        if counter is not None:
            self._count(counter, call, payload, None if options.blocking else work)
            counter.unblock(start)
        return work

    @cached_property
    def _members(self) -> tuple[tuple[int, ...], int]:
        """Its ranks in the default group and its stream, both as a trace has them."""
        if self._size == 1:
            return (dist.get_rank(),), 0
        ranks = dist.get_process_group_ranks(torch_private.named_group(self._name))
        return tuple(ranks), meter.stream_of(self._name, is_control=self._store is None)

    def _call(self, kind: str, size: int, peer: int = ANYONE, tag: int = 0) -> Call:
        ranks, stream = self._members
        # The transport refuses a peer that is not in the group.
        known = ranks[peer] if 0 <= peer < self._size else None
        return Call(kind, size, ranks, known, 0, stream, tag)

    def _describe(
        self, operation: str, outputs: list[Tensor], inputs: list[Tensor], arguments: Any
    ) -> tuple[Call, int]:
        """The call that a transport's arguments amount to, and the bytes that it hands over."""
        sizes = [tensor.nbytes for tensor in inputs or outputs]
        if operation == "all_to_all":
            arriving, leaving = (meter.evened(parts, self._rank) for parts in arguments)
            return self._call(operation, max(arriving, leaving)), leaving
        if operation == "reduce_scatter":
            return self._call(operation, size := meter.evened(sizes, self._rank)), size
        if operation in POINT_TO_POINT:
            return self._call(operation, sizes[0], *arguments), sizes[0]
        size = outputs[0].nbytes * self._size if operation == "scatter" else sum(sizes)
        root = arguments[-1] if operation in ROOTED else ANYONE
        call = self._call(operation.removeprefix("monitored_"), size, root)
        return call, meter.handed_over(call, call.ranks[self._rank])

    def _count(
        self, counter: meter.Meter, call: Call, payload: int, in_flight: Work | None
    ) -> None:
        index = counter.count(call, self._name, payload)
        if in_flight is not None:
            counter.launch(index, call.kind, in_flight)
            in_flight.report_end = partial(_report_end, counter, index, call)

    def _stage(
        self, outputs: list[Tensor], inputs: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """What a transport may write and read: plain tensors, of which it overwrites no other."""
        targets = outputs
        if not all(map(is_plain, outputs)):
            targets = [*map(staged if inputs is outputs else host_buffer, outputs)]
        if inputs is outputs:
            return targets, targets
        sources = inputs if all(map(is_plain, inputs)) else [*map(staged, inputs)]
        if (
            targets
            and sources
            and overlap(targets, sources)
            and not self._is_in_place(targets, sources)
        ):
            targets = [*map(torch.empty_like, targets)]
        return targets, sources

    def _is_in_place(self, targets: list[Tensor], sources: list[Tensor]) -> bool:
        """Whether all that overlaps is a gather's or a scatter's own part, with its own place."""
        mine = self._rank % len(sources)
        return (
            len(targets) * len(sources) == self._size
            and sources[mine].data_ptr() == targets[self._rank % len(targets)].data_ptr()
            and not overlap(targets, sources[:mine] + sources[mine + 1 :])
        )

    @staticmethod
    def _copy_to_itself(
        operation: str, outputs: list[Tensor], inputs: list[Tensor], after: After | None
    ) -> After | None:
        """All that an operation does in a group of one."""
        if operation in ("send", "recv"):
            raise ValueError("a group of one has no other rank to send to or receive from")
        if inputs is outputs or not outputs:
            return after
        (output,), (input,) = outputs, inputs
        checks.same_size(operation, output, input)
        if share_storage(output, input):
            if output.data_ptr() == input.data_ptr() and is_plain(output) and is_plain(input):
                return after
            inputs = [input.detach().clone()]
        return partial(copy_back, outputs, inputs, after)

    def allreduce(
        self,
        tensors: Any = None,
        opts: Any = None,
        timeout: timedelta | None = None,
        *,
        tensor: Tensor | None = None,
        op: Any = None,
    ) -> Work:
        """It takes its own short forms, since a decorator would slow the commonest call."""
        if not hasattr(opts, "asyncOp"):
            given = tensors if tensor is None else tensor
            tensors, opts = overloads.allreduce(given, opts if op is None else op, timeout)
        if len(tensors) != 1:
            checks.one_tensor("allreduce", tensors)
        op = opts.reduceOp.op
        if not (opts.asyncOp or tensors[0].is_sparse) and self._reduce_now(tensors, op, opts):
            return _ENDED
        work = self._all_reduce(tensors, op, opts)
        if opts.asyncOp and not tensors[0].is_sparse and _is_detached_scalar(tensors[0]):
            self._scalar_handles.append(work)
        return work

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = DEFAULTS) -> Work:
        if not tensors or any(tensor.is_sparse for tensor in tensors):
            raise ValueError("allreduce_coalesced needs one or more tensors, all of them dense")
        if not overlap([*filter(is_plain, tensors)], []):
            return self._all_reduce(tensors, opts.reduceOp.op, opts)
        checks.reducible(tensors[0], op := opts.reduceOp.op)
        copies = [tensor.detach().clone() for tensor in tensors]
        after = partial(copy_back, tensors, copies)
        return self._start("all_reduce", copies, copies, opts, op, after=after, result=tensors)

    def reduce_in_place(self, tensors: list[Tensor], op: Any, async_op: bool) -> Work | None:
        """As `dist.all_reduce`, for many tensors of one dtype. Shared memory packs none."""
        if async_op:
            return self._all_reduce(tensors, op, None)
        if not self._reduce_now(tensors, op, None):
            self._all_reduce(tensors, op, None).wait()
        return None

    def _all_reduce(self, tensors: list[Tensor], op: Any, opts: Any) -> Work:
        checks.reducible(tensors[0], op)
        if tensors[0].is_sparse:
            return self._reduce_sparse(tensors, op, CallOptions(False, opts))
        return self._start("all_reduce", tensors, tensors, opts, op)

    def _reduce_now(self, tensors: list[Tensor], op: Any, opts: Any) -> bool:
        """All-reduce tensors of one dtype where they lie, or say that shared memory cannot.

        This is the short way for the commonest call, whose time is mostly Python's.
        """
        if self._shm is None or emulation.active or not all(map(is_plain, tensors)):
            return False
        if (refusal := forbidden.get()) and refusal[0] == self._name:
            return False
        if (counter := meter.active) is None:
            return self._shm.reduce_now(tensors, op, opts) is not None
        counter.end_decoding()
        start = counter.now()
        if (size := self._shm.reduce_now(tensors, op, opts)) is not None:
            if (call := self._last_reduced) is None or call.bytes != size:
                call = self._last_reduced = self._call("all_reduce", size)
            counter.count(call, self._name, size)
            counter.unblock(start)
        return size is not None

    def _reduce_sparse(self, tensors: list[Tensor], op: Any, options: CallOptions) -> Work:
        if op != dist.ReduceOp.SUM:
            raise ValueError("sparse tensors can only be summed: use SUM, or to_dense()")
        if self._transport is None:
            return Work(None, tensors)
        coalesced = tensors[0].coalesce()
        size = coalesced.indices().nbytes + coalesced.values().nbytes
        begin, port = partial(self._transport.sum_sparse, tensors, options), emulation.active
        if port is not None:
            call = self._call("all_gather", size)
            begin = partial(self._emulator.collective, port, call, begin, options)
        work = Work(begin(), tensors)
        if meter.active is not None:
            self._count(meter.active, self._call("all_gather", size), size, work)
        return work

    @overloads.also(overloads.allgather)
    def allgather(
        self, output_tensors: list[list[Tensor]], input_tensors: list[Tensor], opts: Any = DEFAULTS
    ) -> Work:
        checks.one_tensor("allgather", input_tensors)
        checks.one_for_each_rank("all_gather", output_tensors[0], self._size)
        return self._start("all_gather", output_tensors[0], input_tensors, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = DEFAULTS) -> Work:
        if output.dtype != input.dtype or output.numel() != self._size * input.numel():
            raise ValueError(f"the output must hold {self._size} inputs, and have their dtype")
        whole = (
            output if self._transport is None and output.is_contiguous() else host_buffer(output)
        )
        parts = list(whole.detach().view(self._size, input.numel()))
        after = None if whole is output else partial(copy_back, [output], [whole])
        return self._start("all_gather", parts, [input], opts, after=after, result=[output])

    @overloads.also(overloads.broadcast)
    def broadcast(self, tensors: list[Tensor], opts: Any = DEFAULTS) -> Work:
        checks.one_tensor("broadcast", tensors)
        checks.rank_exists(root := opts.rootRank, self._size)
        outputs, inputs = ([], tensors) if root == self._rank else (tensors, [])
        return self._start("broadcast", outputs, inputs, opts, root, result=tensors)

    def _all_to_all(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any,
        after: After | None = None,
        result: list[Tensor] | None = None,
    ) -> Work:
        receives = checks.split_bytes(output, output_rows, self._size)
        sends = checks.split_bytes(input, input_rows, self._size)
        outputs = [output]
        # Shared memory trades equal parts in place.
        inputs = outputs if self._shm and output is input and receives == sends else [input]
        arguments = "all_to_all", outputs, inputs, opts, receives, sends
        return self._start(*arguments, after=after, result=result)

    @overloads.also(overloads.reduce_scatter)
    def reduce_scatter(
        self, output_tensors: list[Tensor], input_tensors: list[list[Tensor]], opts: Any = DEFAULTS
    ) -> Work:
        checks.one_tensor("reduce_scatter", output_tensors)
        checks.one_for_each_rank("reduce_scatter", parts := input_tensors[0], self._size)
        checks.same_size("reduce_scatter", output_tensors[0], parts[self._rank])
        checks.reducible(output_tensors[0], op := opts.reduceOp.op)
        return self._start("reduce_scatter", output_tensors, parts, opts, op)

    @overloads.also(overloads.reduce)
    def reduce(self, tensors: list[Tensor], opts: Any = DEFAULTS) -> Work:
        checks.one_tensor("reduce", tensors)
        checks.rank_exists(root := opts.rootRank, self._size)
        checks.reducible(tensors[0], op := opts.reduceOp.op)
        return self._start("reduce", tensors, tensors, opts, op, root)

    @overloads.also(overloads.gather)
    def gather(
        self, output_tensors: list[list[Tensor]], input_tensors: list[Tensor], opts: Any = DEFAULTS
    ) -> Work:
        checks.one_tensor("gather", input_tensors)
        checks.rank_exists(root := opts.rootRank, self._size)
        parts = self._parts_at_root("gather", output_tensors, root)
        return self._start("gather", parts, input_tensors, opts, root)

    @overloads.also(overloads.scatter)
    def scatter(
        self, output_tensors: list[Tensor], input_tensors: list[list[Tensor]], opts: Any = DEFAULTS
    ) -> Work:
        checks.one_tensor("scatter", output_tensors)
        checks.rank_exists(root := opts.rootRank, self._size)
        parts = self._parts_at_root("scatter", input_tensors, root)
        return self._start("scatter", output_tensors, parts, opts, root)

    def _parts_at_root(self, kind: str, lists: list[list[Tensor]], root: int) -> list[Tensor]:
        if root != self._rank:
            return []
        checks.one_for_each_rank(kind, parts := lists[0] if lists else [], self._size)
        return parts

    @overloads.also(overloads.barrier)
    def barrier(self, opts: Any = DEFAULTS) -> Work:
        return self._start("barrier", [], [], opts)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        opts = overloads.options(timeout)
        opts.asyncOp = False
        self._start("monitored_barrier", [], [], opts, timeout, wait_all_ranks)

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        checks.one_tensor("send", tensors)
        return self._start("send", [], tensors, None, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Work:
        checks.one_tensor("recv", tensors)
        return self._start("recv", tensors, [], None, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, ANYONE, tag)

    # The name that older versions of torch call.
    _allgather_base = all_gather_single
