"""The file that each rank adds to a framework's checkpoint, which holds rank 0's state alone."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from aggbench import comm
from aggbench.backend import routes
from aggbench.errors import InputError, require_state, summarize
from aggbench.integrations.replica import Replica

_VERSION = 1
_read = partial(torch.load, map_location="cpu", weights_only=True)


def file_name(rank: int | str, model_index: int = 0) -> str:
    """The name of a rank's file. Accelerate numbers the files of further models in this way."""
    return f"aggregation{f'_{model_index}' * (model_index > 0)}_rank_{rank}.pt"


def contents(replica: Replica, optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    """What goes in this rank's file. The model must hold the weights that the framework saves."""
    return {
        "version": _VERSION,
        "kind": f"a strategy for {replica.target}",
        "world_size": comm.world_size(),
        "signatures": replica.signatures(),
        **replica.state_dict(optimizers),
    }


class _Found(NamedTuple):
    """What a rank tells the others of its file."""

    problem: str = ""
    is_missing: bool = False
    world_size: int | None = None
    calls: int = 0
    fits_weights: bool = True


def _inspect(replica: Replica, path: str, read: Callable[[str], Any]) -> tuple[Any, _Found]:
    try:
        saved = read(path)
        require_state(saved, _VERSION, saved.get("kind"))
        calls = sum(saved["aggregation"][target]["calls"] for target in ("grads", "weights"))
        fits = replica.signatures([*saved["signatures"]]) == saved["signatures"]
        return saved, _Found("", False, saved["world_size"], calls, fits)
    except FileNotFoundError:
        return None, _Found(f"{path} is missing", is_missing=True)
    except Exception as error:
        return None, _Found(f"{path} cannot be read ({summarize(error).splitlines()[0]})")


def _reason_to_start_afresh(found: list[_Found]) -> str:
    if all(each.is_missing for each in found):
        return "holds no state of a strategy"
    if found[0].world_size not in (None, len(found)):
        return f"was saved by {found[0].world_size} ranks, and there are {len(found)}"
    if not found[0].fits_weights:
        return "has other weights than those that the strategy's state was saved with"
    return ""


def _raise_on_all_ranks(problems: list[str]) -> None:
    if problem := next(filter(None, problems), None):
        raise InputError(
            f"cannot resume: {problem}. To start the strategy afresh from the checkpoint's "
            f"weights, delete its files {file_name('*')}"
        )


def resume(
    replica: Replica, optimizers: Sequence[Optimizer], path: str, read: Callable[[str], Any] = _read
) -> dict[str, Any] | None:
    """Load this rank's file and return it, once the framework has loaded its own. All ranks call.

    Either all ranks resume, or all start the strategy afresh and return None, or all raise.
    """
    saved, mine = _inspect(replica, path, read)
    found = routes.gather_objects(mine, None)
    if reason := _reason_to_start_afresh(found):
        replica.reset()
        if comm.rank() == 0:
            warnings.warn(
                f"the checkpoint {reason}, so {path} is not used: the strategy starts afresh from "
                "the checkpoint's weights and optimizer",
                stacklevel=2,
            )
        return None
    _raise_on_all_ranks([each.problem for each in found])
    if len({(each.calls, each.world_size) for each in found}) > 1:
        _raise_on_all_ranks(["the ranks' files are from different steps or runs"])
    problem = ""
    try:
        require_state(saved, _VERSION, f"a strategy for {replica.target}")
        replica.load_state_dict(saved, optimizers)
    except Exception as error:
        problem = f"{path} does not fit ({summarize(error)})"
    _raise_on_all_ranks(routes.gather_objects(problem, None))
    return dict(saved)
