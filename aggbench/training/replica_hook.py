"""A strategy between the replicas of an FSDP2 model, during its backward pass."""

import warnings
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from aggbench import torch_private
from aggbench.aggregators import agreement, children, observer
from aggbench.aggregators.base import Aggregation
from aggbench.aggregators.driver import Call, loss_scale
from aggbench.aggregators.plan import Plan
from aggbench.backend import routes
from aggbench.backend.default_group import resolve
from aggbench.errors import InputError
from aggbench.packing import dtensors
from aggbench.packing.layers import Layers
from aggbench.packing.layout import Layout, Pack
from aggbench.packing.model import Gradients, zero_gradient
from aggbench.training.usage import UsedParts, on_any_rank


@dataclass
class _Pass:
    """One backward pass. The sets hold the parameters' indices in the model."""

    call: Call
    waiting: deque[Pack]
    expected: deque[int]
    versions: list[int]
    arrived: set[int] = field(default_factory=set)
    started: set[int] = field(default_factory=set)


@torch_private.never_compiled
class ReplicaHook:
    """Starts each bucket once FSDP2 has reduced its gradients within the replica.

    The buckets are those of `agg_grad(bucket_mb=…)`, and start in one order on all ranks. One
    travels while the backward pass goes on. FSDP2's `set_all_reduce_hook` would give no names or
    shapes, and buckets that change with the parameters that were used.
    """

    def __init__(self, model: nn.Module, agg: Aggregation, bucket_mb: float, scaler: Any) -> None:
        self._model, self._agg, self._scaler = model, agg, scaler
        self._layout, self._modules = Layout(bucket_mb=bucket_mb), dtensors.fsdp_modules(model)
        self._outline: list[tuple[int, bool, torch.dtype]] | None = None
        self._hooked: dict[int, Tensor] = {}
        self._pass: _Pass | None = None
        self._has_compared_weights = False
        children.pass_group_down(agg)
        children.connect(agg)
        self._make_plan()
        lines, digest = self._plan.description(agg, "attach")
        agreement.Agreement().reach(lines, digest, [], agg.group)
        torch_private.after_fsdp_backward(self._modules, self._end)
        model.register_forward_pre_hook(self._drop_failed_pass)

    def _make_plan(self) -> None:
        """Since the last pass, parameters may have been frozen, cast or made by `to_empty`."""
        by_module = [*map(torch_private.sharded_parameters, self._modules)]
        outline = [(id(p), p.requires_grad, p.dtype) for own in by_module for p in own]
        if outline == self._outline:
            return
        gradients = Gradients(self._model)
        self._outline, self._members = outline, gradients.members
        # A backward pass ends with a module after those inside it, and after the later ones.
        turns = {id(p): -turn for turn, own in enumerate(by_module) for p in own}
        present = [int(p.requires_grad and id(p) in turns) for p in self._members]
        self._plan, self._parts = Plan(self._agg, gradients, self._layout), UsedParts()
        self._indices = {id(p): index for index, p in enumerate(self._members) if present[index]}
        self._order = sorted(
            self._indices.values(), key=lambda i: (turns[id(self._members[i])], -i)
        )
        places = {index: place for place, index in enumerate(self._order)}
        packs = self._plan.packs(self._agg, present)
        self._last = {pack: max(pack.indices, key=places.__getitem__) for pack in packs}
        self._packs = sorted(packs, key=lambda pack: places[self._last[pack]])
        packed = {index for pack in self._packs for index in pack.indices}
        self._empty = [index for index in self._indices.values() if index not in packed]
        self._hooked = {id(p): p for p in self._members if id(p) in self._hooked}
        for key in self._indices.keys() - self._hooked.keys():
            parameter = self._hooked[key] = self._members[self._indices[key]]
            parameter.register_post_accumulate_grad_hook(
                torch_private.unsaved_hook(lambda arrived: self._arrive(arrived))
            )

    def _drop_failed_pass(self, *_: object) -> None:
        if torch_private.backward_pass() is None:  # Activation checkpointing runs forward in one.
            self._pass = None

    def _begin(self) -> _Pass | None:
        """The pass that is running, or None if it only accumulates."""
        if self._pass is None and torch_private.reduces_between_replicas(self._modules):
            self._make_plan()
            agg, driver = self._agg, self._agg._agg_driver
            state = driver.state_for(agg, self._model, "grads")
            driver.require_in_step(agg, state)
            self._plan.begin(state, resolve(agg.group).size())
            with observer.aggregating(agg, self._model):
                scale = loss_scale(agg, self._scaler)
                call = Call(agg, state, "avg", scale=scale, async_op=routes.has_link(agg.group))
            self._pass = _Pass(call, deque(self._packs), deque(self._order), self._versions())
        return self._pass

    def _versions(self) -> list[int]:
        return [torch_private.version_of(self._members[index]) for index in self._order]

    def _arrive(self, parameter: Tensor) -> None:
        if (now := self._begin()) is None or (index := self._indices.get(id(parameter))) is None:
            return
        if index in now.started:
            raise InputError(
                f"FSDP2 reduced the gradient of {self._plan.entries[index].name!r} twice in one "
                "backward pass: use aggbench.training.AggregatingOptimizer in place of attach"
            )
        now.arrived.add(index)
        # A bucket waits for all earlier parameters, and not only its own. A replica's ranks have
        # different buckets, and could otherwise wait for each other through another replica.
        while now.waiting and now.expected[0] in now.arrived:
            if now.expected.popleft() == self._last[now.waiting[0]]:
                with observer.aggregating(self._agg, self._model):
                    self._start(now, now.waiting.popleft())

    @torch.no_grad()
    def _start(self, now: _Pass, pack: Pack) -> None:
        now.started.update(pack.indices)
        here = [self._members[index].grad is not None for index in pack.indices]
        if (used := self._parts.of(pack, here, self._agg.group)) is not None:
            grads = [*map(self._gradient, used.indices)]
            sources = [torch.view_as_real(g) if g.is_complex() else g for g in grads]
            now.call.start(Layers(used, sources), Layers.store)

    def _gradient(self, index: int) -> Tensor:
        if (parameter := self._members[index]).grad is None:
            parameter.grad = zero_gradient(parameter, self._plan.entries[index].dtype)
        return torch_private.local_tensor(parameter.grad)

    @torch.no_grad()
    def _end(self) -> None:
        if (now := self._begin()) is None:
            return
        self._pass = None
        dropped = any(self._members[index].grad is None for index in now.arrived)
        with observer.aggregating(self._agg, self._model):
            while now.waiting:
                self._start(now, now.waiting.popleft())
            now.call.finish()
        self._require_no_step(now, dropped)
        if not self._has_compared_weights:
            self._compare_weights()
        if self._empty:
            # All a replica's ranks must have the same gradients, as clipping communicates on them.
            here = [self._members[index].grad is not None for index in self._empty]
            for index, is_used in zip(self._empty, on_any_rank(here, self._agg.group), strict=True):
                if is_used:
                    self._gradient(index)

    def _require_no_step(self, now: _Pass, dropped: bool) -> None:
        if dropped or self._versions() != now.versions:
            raise InputError(
                "a weight was changed or its gradient dropped during the backward pass, before "
                "the aggregation: step the optimizer after the backward pass, and not in a hook"
            )

    def _compare_weights(self) -> None:
        """Not in `attach`, since the weights may be initialized or loaded after that."""
        self._has_compared_weights = True
        mine = [agreement.signature(self._members[index]) for index in self._order]
        if any(theirs != mine for theirs in routes.gather_objects(mine, self._agg.group)):
            warnings.warn(
                "the replicas have different weights, and equal gradients will keep them apart: "
                "build them all from one seed or checkpoint, since attach does not broadcast",
                stacklevel=2,
            )
