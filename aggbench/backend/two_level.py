"""The transport for several ranks on each of several hosts: shared memory within, gloo between."""

import copy
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import torch_private
from aggbench.backend.gloo import GlooTransport, Tensors
from aggbench.backend.shm.segment import UnavailableError
from aggbench.backend.shm.sequencer import Sequencer
from aggbench.backend.shm.transport import ShmTransport
from aggbench.backend.staging import as_bytes, concatenated
from aggbench.backend.work import CallOptions, Work

# A rail would refuse another dtype on some ranks only, in mid-call, and leave the rest waiting.
# The whole group's gloo refuses it on all ranks alike.
_REDUCED_BY_GLOO = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
}


class TwoLevelTransport(GlooTransport):
    """A rail is the ranks that have the same place on their hosts, and has a gloo of its own.

    The smallest host decides how many rails there are. Calls that two levels would not shorten,
    and those that need a rail for a rank that has none, go to the gloo of the whole group. Raises
    `UnavailableError` on every rank unless the ranks of each host can share memory.

    Args:
        hosts: each host's ranks.
    """

    name = "shm+gloo"

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta, hosts: list[list[int]]
    ) -> None:
        self._hosts, self._rails = hosts, [*zip(*hosts, strict=False)]
        self._places = {r: (h, i) for h, ranks in enumerate(hosts) for i, r in enumerate(ranks)}
        self._host, self._place = self._places[rank]
        self._are_equal = len(self._rails) * len(hosts) == size
        self._within = self._share_memory(store, timeout)
        super().__init__(store, rank, size, timeout)
        self._rail: GlooTransport | None = None
        if self._place < len(self._rails):
            rail = dist.PrefixStore(f"rail/{self._place}", store)
            self._rail = GlooTransport(rail, self._host, len(hosts), timeout)
        self._sequencer = Sequencer()

    def _share_memory(self, store: dist.Store, timeout: timedelta) -> ShmTransport | None:
        """A rank that is alone on its host has nobody to share it with."""
        within, verdict, neighbors = None, "", self._hosts[self._host]
        try:
            if len(neighbors) > 1:
                host = dist.PrefixStore(f"host/{self._host}", store)
                within = ShmTransport(host, self._place, len(neighbors), timeout)
        except UnavailableError as error:
            verdict = self._on_this_host(error)
        if self._place == 0:
            store.set(f"verdict/{self._host}", verdict)
        verdicts = store.multi_get([f"verdict/{host}" for host in range(len(self._hosts))])
        if any(verdicts):
            if within is not None:
                within.close()
            raise UnavailableError(next(filter(None, verdicts)).decode())
        return within

    def _on_this_host(self, error: Exception) -> str:
        return f"on the host of the ranks {self._hosts[self._host]}, counted there from 0: {error}"

    def for_control(self) -> "TwoLevelTransport":
        other, flat = copy.copy(self), super().for_control()
        other.gloo, other._sequencer = flat.gloo, Sequencer()
        other._within = self._within and self._within.for_control()
        other._rail = self._rail and self._rail.for_control()
        return other

    def drain(self) -> None:
        self._sequencer.drain()

    def close(self) -> None:
        if self._within is not None:
            self._within.close()
        self._sequencer.close()

    def _start(self, steps: Callable[[CallOptions], None], options: CallOptions) -> Any:
        """The steps of one collective end before those of the next begin, on all ranks alike."""
        # Only the whole group's gloo hears of `set_timeout`.
        each = CallOptions(True, SimpleNamespace(timeout=options.timeout or self.group_timeout()))
        return self._sequencer.start(partial(self._run, steps, each), options.blocking)

    def _run(self, steps: Callable[[CallOptions], None], options: CallOptions) -> None:
        try:
            with torch.inference_mode():
                steps(options)
        except BaseException as error:
            # The other hosts would take this rank's next call for the rest of this one.
            if self._within is not None:
                self._within.give_up(error)
            raise

    def _in_host(self, operation: str, *arguments: Any) -> None:
        if self._within is not None:
            try:
                Work(getattr(self._within, operation)(*arguments), []).result()
            except dist.DistBackendError as error:
                raise dist.DistBackendError(self._on_this_host(error)) from None

    def _on_rail(self, operation: str, *arguments: Any) -> None:
        if self._rail is not None:
            Work(getattr(self._rail, operation)(*arguments), []).result()

    def _all_reduce(self, tensor: Tensor, options: CallOptions, op: Any) -> Any:
        """Each rail carries an equal share of the host's total."""
        if tensor.dtype not in _REDUCED_BY_GLOO:
            return super()._all_reduce(tensor, options, op)
        shards = [*tensor.detach().view(-1).tensor_split(len(self._rails))]
        shards += [shards[0][:0]] * (len(self._hosts[self._host]) - len(shards))
        mine = [shards[self._place]]

        def steps(options: CallOptions) -> None:
            self._in_host("reduce_scatter", mine, shards, options, op)
            if mine[0].numel():
                self._on_rail("all_reduce", mine, mine, options, op)
            self._in_host("all_gather", shards, mine, options)

        return self._start(steps, options)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Tensors, options: CallOptions, op: Any
    ) -> Any:
        """Each rank reduces, for its host, the parts of the ranks on its rail."""
        rounds_twice = op == dist.ReduceOp.AVG and not outputs[0].is_floating_point()
        if not self._are_equal or rounds_twice:
            return super().reduce_scatter(outputs, inputs, options, op)

        def steps(options: CallOptions) -> None:
            by_rail = [concatenated([inputs[rank] for rank in rail]) for rail in self._rails]
            reduced = torch.empty_like(by_rail[self._place])
            self._in_host("reduce_scatter", [reduced], by_rail, options, op)
            parts = reduced.split([inputs[rank].numel() for rank in self._rails[self._place]])
            self._on_rail("reduce_scatter", outputs, [*parts], options, op)

        return self._start(steps, options)

    def all_gather(self, outputs: Tensors, inputs: Tensors, options: CallOptions) -> Any:
        """A message comes to a host once, on its sender's rail."""
        if not self._are_equal or {part.nbytes for part in outputs} != {inputs[0].nbytes}:
            return super().all_gather(outputs, inputs, options)

        def steps(options: CallOptions) -> None:
            shape = len(self._rails), len(self._hosts), inputs[0].nbytes
            by_rail = [*torch.empty(shape, dtype=torch.uint8, device="cpu")]
            self._on_rail("all_gather", [*by_rail[self._place]], inputs, options)
            self._in_host("all_gather", by_rail, [by_rail[self._place]], options)
            targets = [as_bytes(outputs[rank]) for rail in self._rails for rank in rail]
            torch_private.foreach_copy_(targets, [part for parts in by_rail for part in parts])

        return self._start(steps, options)

    def broadcast(self, outputs: Tensors, inputs: Tensors, options: CallOptions, root: int) -> Any:
        """Along the root's rail, and from there through each host."""
        host, place = self._places[root]
        if place >= len(self._rails):
            return super().broadcast(outputs, inputs, options, root)

        def steps(options: CallOptions) -> None:
            if place == self._place:
                self._on_rail("broadcast", outputs, inputs, options, host)
            self._in_host("broadcast", outputs, inputs, options, place)

        return self._start(steps, options)

    def _reduce(self, tensor: Tensor, options: CallOptions, op: Any, root: int) -> Any:
        """The way of a broadcast, backwards."""
        host, place = self._places[root]
        if place >= len(self._rails) or tensor.dtype not in _REDUCED_BY_GLOO:
            return super()._reduce(tensor, options, op, root)

        def steps(options: CallOptions) -> None:
            self._in_host("reduce", [tensor], [tensor], options, op, place)
            if place == self._place:
                self._on_rail("reduce", [tensor], [tensor], options, op, host)

        return self._start(steps, options)

    def barrier(self, _: Tensors, __: Tensors, options: CallOptions) -> Any:
        def steps(options: CallOptions) -> None:
            self._in_host("barrier", [], [], options)
            if self._place == 0:
                self._on_rail("barrier", [], [], options)
            self._in_host("barrier", [], [], options)

        return self._start(steps, options)
