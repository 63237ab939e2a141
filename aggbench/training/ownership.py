"""Which of a model's parameters an optimizer wrapper answers for, and who has the others."""

import warnings
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from aggbench import comm
from aggbench.aggregators import schedule
from aggbench.aggregators.base import Aggregation
from aggbench.errors import InputError
from aggbench.packing import dtensors

_CALLS_PER_CHECK = 16  # It walks the model.
_wrappers = WeakSet["Ownership"]()
_ddp_models = WeakSet[DistributedDataParallel]()


def _note_ddp(parent: nn.Module, name: str, child: nn.Module) -> None:
    if isinstance(parent, DistributedDataParallel):
        _ddp_models.add(parent)


# A model does not know that DDP has wrapped it, as a trainer does after the optimizer is made.
nn.modules.module.register_module_module_registration_hook(_note_ddp)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def require_in_model(parameters: list[Tensor], model: nn.Module) -> None:
    known = {*map(id, dtensors.named_parameters(model).values())}
    if strays := [parameter for parameter in parameters if id(parameter) not in known]:
        raise InputError(
            f"the optimizer has a parameter of shape {list(strays[0].shape)} that is not in "
            "the model, so it would drift apart: put all that is trained in one module"
        )


class Ownership:
    """A wrapper's parameters, checked against the model, DDP and the process's other wrappers."""

    def __init__(self, optimizer: Optimizer, model: nn.Module, strategy: Aggregation) -> None:
        self._optimizer, self._model, self._strategy = optimizer, model, strategy
        self._known: list[int] = []
        self._calls = 0
        require_in_model(parameters_of(optimizer), model)
        counts_calls = schedule.lets_ranks_drift(strategy) or schedule.cycle(strategy) > 1
        counts_calls |= schedule.warm_up_cycles(strategy) > 0
        if counts_calls and any(other._strategy is strategy for other in self._disjoint()):
            raise InputError(
                f"another wrapper has this {type(strategy).__name__}, which would count each step "
                "twice: give each wrapper a strategy of its own, or the spec"
            )
        _wrappers.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _known=[])
        _wrappers.add(self)

    def _ids(self) -> list[int]:
        return [*map(id, parameters_of(self._optimizer))]

    def _disjoint(self) -> list["Ownership"]:
        """A wrapper with some of the same parameters is one that this has replaced."""
        mine = {*self._ids()}
        return [other for other in _wrappers if mine.isdisjoint(other._ids())]

    def of_other_wrappers(self) -> set[int]:
        return {each for other in self._disjoint() for each in other._ids()}

    def claim(self, optimizer: Optimizer) -> set[int]:
        """The ids of the optimizer's parameters, which are checked whenever they have changed."""
        self._optimizer = optimizer
        if (ids := self._ids()) != self._known:
            require_in_model(parameters_of(optimizer), self._model)
            self._known, self._claimed, self._calls = ids, {*ids}, 0
        if self._calls % _CALLS_PER_CHECK == 0 and comm.world_size(group=self._strategy.group) > 1:
            self._warn_of_others()
        self._calls += 1
        return self._claimed

    def _warn_of_others(self) -> None:
        in_ddp = {
            id(parameter)
            for ddp in _ddp_models
            if getattr(ddp, "require_forward_param_sync", False)
            for parameter in ddp.parameters()
        }
        if in_ddp & self._claimed:
            warnings.warn(
                "this optimizer's model is in DistributedDataParallel, so DDP all-reduces every "
                "gradient as well and nothing is saved: under Trainer, Accelerate or Lightning, "
                "use aggbench.integrations in place of this wrapper. Elsewhere, leave out DDP",
                stacklevel=5,
            )
        owned = in_ddp.union(*(wrapper._ids() for wrapper in _wrappers))
        named = dtensors.named_parameters(self._model).items()
        if strays := [name for name, p in named if p.grad is not None and id(p) not in owned]:
            warnings.warn(
                f"{strays[0]!r} has a gradient and is in no wrapped optimizer, so it is not "
                "aggregated: wrap the optimizer that trains it too, or freeze it",
                stacklevel=5,
            )
