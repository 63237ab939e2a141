"""Mixed precision that belongs to the model rather than to the calling thread."""

from functools import cache, wraps
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from aggbench import trees
from aggbench.errors import InputError
from aggbench.packing.model import unwrap

M = TypeVar("M", bound=nn.Module)


@cache
def _mixed(base: Any, dtype: torch.dtype | None) -> Any:
    """A subclass, since `DataParallel`'s replicas would share a method bound to the instance."""

    @wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A replica has no parameters, and its inputs tell the device.
        found = chain(self.parameters(), (leaf for _, leaf in trees.leaves((args, kwargs))))
        kind = next((each.device.type for each in found if isinstance(each, Tensor)), "cpu")
        with torch.autocast(kind, dtype):
            return base.forward(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (base, dtype), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "_before_autocast": base}
    if getattr(base, "cls_to_become", None):  # A lazy layer changes its class on the first call.
        members["cls_to_become"] = _mixed(base.cls_to_become, dtype)
    return type(base.__name__, (base,), members)


def _blank(base: Any, dtype: torch.dtype | None) -> Any:
    return base.__new__(_mixed(base, dtype))


def autocast_forward(model: M, dtype: torch.dtype | None = None) -> M:
    """Make a model's forward pass enter `torch.autocast` itself.

    Autocast is a setting of one thread. `DataParallel` passes on to its threads whether it is
    enabled, but not its dtype, so `with torch.autocast("cuda", torch.bfloat16)` around it runs in
    float16. Without threads, that `with` is all you need.

    Args:
        model: a module that is neither traced nor scripted. It is changed in place.
        dtype: `torch.float16` or `torch.bfloat16`; by default torch's own choice for the device.

    Returns:
        The same model.

    Examples:
        >>> import torch
        >>> from aggbench.training import autocast_forward
        >>> model = autocast_forward(torch.nn.Linear(2, 1), torch.bfloat16)
        >>> model(torch.ones(1, 2)).dtype
        torch.bfloat16
    """
    if dtype not in (None, torch.float16, torch.bfloat16):
        raise InputError(f"dtype must be torch.float16 or torch.bfloat16, not {dtype!r}")
    inner: Any = unwrap(model)
    if isinstance(inner, torch.fx.GraphModule | torch.jit.ScriptModule):
        raise InputError("a traced or scripted model cannot be changed: put it in an nn.Sequential")
    inner.__class__ = _mixed(getattr(inner, "_before_autocast", inner.__class__), dtype)
    return model
