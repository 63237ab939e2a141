"""A strategy's state for `torch.distributed.checkpoint`."""

import io
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from aggbench import comm, torch_private
from aggbench.aggregators import children, resharding, schedule
from aggbench.aggregators.agreement import signature
from aggbench.aggregators.base import Aggregation
from aggbench.aggregators.driver import TARGETS
from aggbench.aggregators.resharding import Resharding, Saved
from aggbench.backend import default_group, routes
from aggbench.errors import InputError, require_state
from aggbench.packing import dtensors
from aggbench.packing.dtensors import Region
from aggbench.packing.model import Weights, unwrap

_VERSION, _KIND = 1, "DistributedState"
# torch.distributed.checkpoint reads only the keys that it is asked for, and refuses one that is
# missing. So all checkpoints have the same keys, which any number of ranks can divide among them.
_SLOTS = 1024


class DistributedState:
    """A strategy's state for `save`, `async_save` and `load` of `torch.distributed.checkpoint`.

    It loads into a strategy that has not run. On the same ranks the run goes on bit for bit. On
    more or fewer, on another mesh, or on other hosts under `hierarchical`, the state is resharded:

    - Residuals, the velocity of `topk:momentum=` and your own floating tensors that are shaped like
      the bucket become their mean over the old replicas. So the next averages owe what they owed.
    - The anchor and momentum of `diloco` and `localsgd` keep their values.
    - The queries of `powersgd` are reset, unless the rank has a shard that an old rank had.
    - The state of a neighbour-only strategy, such as `choco` or `pushsum`, is reset, since it
      describes the old neighbours.
    - Anything else in `bucket.state`, `layer_states` or your own `state_dict` stays if the old
      ranks agreed on it, or else is reset. A bucket's state is reset on other shards too.

    Children are treated alike at any depth, and one warning names all that was reset. Each old
    rank's state is read once, and one tensor at a time is summed over the ranks.

    Under a strategy for weights, save each replica's model and optimizer under a key of its own,
    since they differ and torch stores a key only once. With more replicas than before, let replica
    `i` load the key of `i % old_count`. A rank that gets other weights back than were saved is
    warned in its first forward pass, unless it is sharded otherwise than before.

    All the strategy's ranks, and those of their meshes, must save and load together. Strategies on
    other groups need other keys. `async_save` communicates from another thread, so give it a
    `process_group` of its own if the strategy or FSDP2 uses the default group meanwhile.

    Args:
        strategy: a strategy, such as `attach` returns, or an `AggregatingOptimizer`'s `agg`. With
            that wrapper, load after making it, and pass `optimizer.optimizer` to `get_state_dict`
            and `set_state_dict`.
        model: the model that it aggregates, which may be plain, in DDP or in FSDP2.

    Examples:
        >>> import torch
        >>> import torch.distributed.checkpoint as dcp
        >>> import aggbench
        >>> from aggbench.training import DistributedState
        >>> model, old = torch.nn.Linear(8, 1), aggbench.create("topk:ratio=0.25")
        >>> model(torch.ones(8)).backward()
        >>> _ = old.agg_grad()(model)
        >>> _ = dcp.save({"strategy": DistributedState(old, model)}, checkpoint_id="step-1")
        >>> new = aggbench.create("topk:ratio=0.25")
        >>> dcp.load({"strategy": DistributedState(new, model)}, checkpoint_id="step-1")
        >>> new.state_dict()["grads"]["calls"]
        1
    """

    def __init__(self, strategy: Aggregation, model: nn.Module) -> None:
        if not isinstance(strategy, Aggregation):
            raise TypeError(
                f"expected a strategy and then a model, but got {type(strategy).__name__} first: "
                "pass what attach returned, or the optimizer wrapper's agg"
            )
        self._strategy, self._model = strategy, unwrap(model)

    def state_dict(self) -> dict[str, Any]:
        """Give this rank's part of a checkpoint, in format version 1.

        torch reads only the keys that it is asked for, so every checkpoint has the same 1,024,
        which is the most ranks that it can hold.

        Returns:
            This rank's share of the keys. The first has its state, and the rest say whose they are.
        """
        ranks, strategy = _Ranks(self._strategy, self._model), self._strategy
        state, weights = strategy.state_dict(), self._weights()
        is_for_weights = bool(strategy._agg_driver.states["weights"].calls)
        differ = is_for_weights and any(map(schedule.lets_ranks_drift, children.family(strategy)))
        record = {
            "version": _VERSION,
            "kind": _KIND,
            "state": state,
            "regions": {name: (*region,) for name, region in self._regions(weights).items()},
            "placement": self._placement(ranks),
            "with_buffers": not {*strategy._agg_driver.states["weights"].shapes}
            <= {*weights.parameters},
            "signatures": _signatures(self._model) if differ else None,
        }
        torch.save(record, file := io.BytesIO())
        writer = comm.rank()
        slots: dict[str, Any] = {
            str(slot): (writer,) for slot in range(ranks.index, _SLOTS, ranks.count)
        }
        # A tuple is stored whole, whatever its size was when the load was planned.
        data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
        return slots | {str(ranks.index): (writer, data)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load this rank's part of a checkpoint. All ranks call this, as torch's `load` does.

        Args:
            state_dict: this rank's keys, as they were read.
        """
        strategy, ranks = self._strategy, _Ranks(self._strategy, self._model)
        if not isinstance(state_dict, Mapping) or not isinstance(
            state_dict.get(str(ranks.index)), tuple
        ):
            raise InputError(
                "this is not this rank's part of a DistributedState: pass the DistributedState "
                "itself to torch.distributed.checkpoint.load"
            )
        slots = [state_dict[str(slot)] for slot in range(ranks.index, _SLOTS, ranks.count)]
        found = ranks.gather([*{(slot[0], len(slot) > 1) for slot in slots}])
        if {writer for writer, _ in found} != {writer for writer, has_state in found if has_state}:
            raise InputError(
                "several groups of ranks saved their strategies under one key, and have "
                "overwritten each other: give each group's DistributedState a key of its own"
            )
        writers, readers = {writer for writer, _ in found}, {*ranks.gather([comm.rank()])}
        if len(writers) == len(readers) and writers != readers:
            warnings.warn(
                f"the ranks {sorted(readers)} are loading the state of the ranks {sorted(writers)}."
                " If both groups saved a strategy, give each one's DistributedState its own key",
                stacklevel=2,
            )
        # As torch.distributed.checkpoint itself does, it trusts the file.
        read = partial(torch.load, map_location="cpu", weights_only=False)
        records = [read(io.BytesIO(slot[1].numpy().data)) for slot in slots if len(slot) > 1]
        for header in ranks.gather([{k: r[k] for k in ("version", "kind")} for r in records]):
            require_state(header, _VERSION, _KIND)
        with default_group.group_of_one():
            children.connect(strategy)
        regions = self._regions(weights := self._weights())
        here = [
            Saved(record["state"], {name: Region(*r) for name, r in record["regions"].items()})
            for record in records
        ]
        placements = [record["placement"] for record in records]
        is_same = placements == [self._placement(ranks)] and all(
            regions.get(name, region) == region for name, region in here[0].regions.items()
        )
        signatures = [record["signatures"] for record in records]
        if all(ranks.gather([is_same])):
            strategy.load_state_dict(here[0].state)
        else:
            with_buffers = any(ranks.gather([record["with_buffers"] for record in records]))
            self._reshard(ranks, here, weights, with_buffers)
            # Any old replica's weights will do. Those of other shards cannot be compared.
            held = ranks.gather([*zip((s.regions for s in here), signatures, strict=True)])
            signatures = [theirs for old, theirs in held if old == regions]
        if any(signatures):
            handles: list[RemovableHandle] = []
            check = partial(_warn_of_other_weights, signatures, handles)
            handles.append(self._model.register_forward_pre_hook(check, prepend=True))

    def _reshard(
        self, ranks: "_Ranks", here: list[Saved], weights: Weights, with_buffers: bool
    ) -> None:
        strategy, regions = self._strategy, self._regions(weights)
        outlines = ranks.gather([Saved(resharding.outline(s.state), s.regions) for s in here])
        shapes = {
            target: {
                entry.name: entry.wire_shape
                for entry in weights.entries
                if not entry.is_buffer or (with_buffers and target == "weights")
            }
            for target in TARGETS
        }
        merging = Resharding(regions, ranks.gather([regions]), shapes, ranks.add_up)
        strategy.load_state_dict(merging.state_dict(strategy, outlines, here))
        state, parameters = strategy._agg_driver.states["weights"], weights.parameters
        # Frozen weights that all ranks shared are recognized by what this rank has of them.
        state.frozen = {n: signature(p) for n, p in parameters.items() if n in state.frozen}
        if merging.reset:
            warnings.warn(
                f"this state was saved on {len(outlines)} ranks and is loaded on {ranks.count}, "
                "arranged otherwise. Some of it cannot carry over, and starts afresh: "
                f"{', '.join(sorted(merging.reset))}. For an exact resume, use the same ranks",
                stacklevel=3,
            )

    def _weights(self) -> Weights:
        return Weights(self._model, buffers=True)

    def _regions(self, weights: Weights) -> dict[str, Region]:
        return dict(zip(weights.names, map(Region.of, weights.members), strict=True))

    def _placement(self, ranks: "_Ranks") -> list[Any]:
        """What must be as it was for a rank to go on with its own state, beside its regions."""
        hosts = [each._agg_hosts for each in children.family(self._strategy)]
        return [ranks.places, [each.size for each in hosts if each is not None]]


class _Ranks:
    """All that hold the model: the strategy's ranks, and those of their replicas' meshes."""

    def __init__(self, strategy: Aggregation, model: nn.Module) -> None:
        self._groups: list[dist.ProcessGroup] = []
        parameters = dtensors.named_parameters(model).values()
        if default_group.exists():
            own, meshes = default_group.resolve(strategy.group), dtensors.meshes(parameters)
            members = sorted(dist.get_process_group_ranks(own))
            self._groups = meshes[0].get_all_groups() if meshes else []
            if not meshes or dtensors.ranks_of(meshes[0]) != members:
                dtensors.require_replicas(parameters, own)
                self._groups.insert(0, own)
        self.places = [(group.rank(), group.size()) for group in self._groups]
        self.index, self.count = 0, 1
        for rank, size in self.places:
            self.index, self.count = self.index * size + rank, self.count * size
        if self.count > _SLOTS:
            raise InputError(
                f"a DistributedState holds the states of {_SLOTS} ranks, and there are "
                f"{self.count}: save each rank's strategy.state_dict() with torch.save"
            )

    def gather(self, mine: list[Any]) -> list[Any]:
        """All ranks' lists joined, in one order."""
        for group in reversed(self._groups):
            mine = [item for part in routes.gather_objects(mine, group) for item in part]
        return mine

    def add_up(self, tensor: Tensor) -> Tensor:
        for group in self._groups:
            comm.all_reduce(tensor, inplace=True, group=group)
        return tensor


def _signatures(model: nn.Module) -> list[int]:
    return [*map(signature, dtensors.named_parameters(model).values())]


@torch_private.never_compiled
def _warn_of_other_weights(
    saved: list[list[int]], handles: list[RemovableHandle], model: nn.Module, _: object
) -> None:
    """Before the first forward pass, since the weights may be loaded after the strategy."""
    handles.pop().remove()
    if _signatures(model) not in saved:
        warnings.warn(
            "this rank's weights are not those that its strategy was saved with. Under a strategy "
            "for weights the replicas differ, and torch.distributed.checkpoint stores a key only "
            "once: save each replica's model and optimizer under a key of its own",
            stacklevel=2,
        )
