"""The parameter shapes in a checkpoint, read without its values and without running its code."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from aggbench.errors import InputError

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")

_NESTS = ("state_dict", "model", "model_state_dict", "module")
_PREFIXES = ("module.", "_orig_mod.")
_STATISTICS = ("running_mean", "running_var")


def module_of(shapes: Mapping[str, torch.Size]) -> nn.Module:
    """A module with no forward pass, whose parameters have these names and random values."""
    module = nn.Module()
    for name, shape in shapes.items():
        # `register_parameter` would refuse the dots.
        module._parameters[name] = nn.Parameter(torch.randn(shape))
    return module


def _safetensors(path: Path) -> dict[str, torch.Size]:
    with safe_open(path, "pt") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return {n: torch.Size(s.get_shape()) for n, s in slices.items() if "F" in s.get_dtype()}


def _pickled(path: Path) -> dict[str, torch.Size]:
    state: Any = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    while isinstance(state, Mapping) and (
        nest := next((key for key in _NESTS if isinstance(state.get(key), Mapping)), None)
    ):
        state = state[nest]
    # Tied weights are saved under each of their names.
    distinct: dict[object, tuple[str, torch.Size]] = {}
    for name, value in state.items() if isinstance(state, Mapping) else ():
        if isinstance(value, Tensor) and value.is_floating_point():
            distinct.setdefault((value.data_ptr() or name, value.shape), (str(name), value.shape))
    return dict(distinct.values())


def read_shapes(path: Path) -> dict[str, torch.Size]:
    """Integer tensors and BatchNorm's statistics are left out, since they have no gradients."""
    if not path.is_file():
        raise InputError(f"there is no checkpoint {path}: give its path from {Path.cwd()}")
    try:
        found = _safetensors(path) if path.suffix.lower() == ".safetensors" else _pickled(path)
    except Exception as error:
        unsafe = "Unsupported global" in str(error) or "TorchScript" in str(error)
        cause = (
            "it holds objects that only code could restore"
            if unsafe
            else "it is damaged, or not a checkpoint"
        )
        raise InputError(
            f"cannot read {path}: {cause}. Save it with torch.save(model.state_dict(), …)"
        ) from None
    for prefix in (*_PREFIXES, *_PREFIXES):
        if all(name.startswith(prefix) for name in found):
            found = {name.removeprefix(prefix): shape for name, shape in found.items()}
    shapes = {name: shape for name, shape in found.items() if not name.endswith(_STATISTICS)}
    if not shapes:
        raise InputError(
            f"{path} has no floating-point tensors at its top or under {' or '.join(_NESTS[:2])}: "
            "save it with torch.save(model.state_dict(), …)"
        )
    return shapes
