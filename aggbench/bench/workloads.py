"""What `--model` and `--size` name, and how a rank builds it."""

import contextlib
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from aggbench import files, units
from aggbench.bench import sampling
from aggbench.bench.models import BUILT_IN, checkpoint, pretrained
from aggbench.errors import InputError, choose, summarize
from aggbench.packing.model import unwrap

Loss = Callable[[nn.Module, int], Tensor]


@dataclass(frozen=True)
class Workload:
    """A model by its `--model` text, or one flat tensor of `size_bytes`.

    `synthetic` says that the gradients are random numbers, for want of a loss. `frozen` counts
    the elements that are not trained, which `elements` leaves out. With a `sample`, only layers of
    the shapes `stand_ins` are built, and `edges` counts the whole model's rows and columns. `names`
    are those of the parameters that are built.
    """

    name: str
    tensors: int
    elements: int
    synthetic: bool
    size_bytes: int | None = None
    frozen: int = 0
    sample: float | None = None
    stand_ins: tuple[sampling.Shape, ...] = ()
    names: tuple[str, ...] = field(default=(), repr=False)
    edges: int = 0

    @property
    def built_elements(self) -> int:
        return sum(map(math.prod, self.stand_ins)) or self.elements

    @classmethod
    def of_size(cls, size_bytes: int, itemsize: int) -> "Workload":
        name = units.size_name(size_bytes)
        if size_bytes < itemsize:
            raise InputError(f"--size {name} is less than one element: give at least {itemsize}")
        return cls(name, 1, size_bytes // itemsize, True, size_bytes, names=("flat",))

    @classmethod
    def of_model(cls, text: str, sample: float | None = None) -> "Workload":
        """Looks at the model without allocating it, where it can."""
        is_path = ":" in text or text.lower().endswith(checkpoint.SUFFIXES)
        if not is_path and (text.endswith(".py") or Path(text).is_file()):
            raise InputError(
                f"cannot use {text} as a model: write file.py:factory, or give a checkpoint that "
                f"ends in {', '.join(checkpoint.SUFFIXES)}"
            )
        if ":" in text and "=" in text.rpartition(":")[2] and not Path(text).exists():
            raise InputError(
                f"a model takes no options: write a factory for {text} that needs none"
            )
        name = text if is_path else choose("model", text, BUILT_IN)
        if name.startswith("hf:"):
            model, synthetic = pretrained.skeleton(name[3:]), False
        else:
            model, loss = _inspect(name)
            synthetic = loss is None
        named = dict(unwrap(model).named_parameters())
        shapes = {key: tuple(p.shape) for key, p in named.items() if p.requires_grad and p.numel()}
        if not shapes:
            raise InputError(f"{name} has no parameters to train: give a model that has some")
        layers = cls.of_shapes(name, shapes, sample)
        if sample is not None:
            return layers
        frozen = sum(p.numel() for p in model.parameters() if not p.requires_grad)
        return replace(layers, synthetic=synthetic, frozen=frozen, stand_ins=(), names=tuple(named))

    @classmethod
    def of_shapes(
        cls, name: str, named: Mapping[str, sampling.Shape], sample: float | None = None
    ) -> "Workload":
        """Random layers with these names and shapes, or a sample of them."""
        shapes, names = tuple(named.values()), tuple(named)
        size = name, len(shapes), sum(map(math.prod, shapes))
        stand_ins = shapes if sample is None else sampling.representatives(shapes, sample)
        names = names if sample is None else tuple(f"layer{i}" for i in range(len(stand_ins)))
        edges = sampling.edges(shapes)
        return cls(*size, True, sample=sample, stand_ins=stand_ins, names=names, edges=edges)

    def build(self) -> tuple[nn.Module, Loss | None]:
        if self.stand_ins:
            shapes = dict(zip(self.names, map(torch.Size, self.stand_ins), strict=True))
            return checkpoint.module_of(shapes), None
        if self.size_bytes is not None:
            return checkpoint.module_of({self.names[0]: torch.Size([self.elements])}), None
        if self.name.startswith("hf:"):
            return pretrained.load(self.name[3:])
        return _factory(self.name)()


def _factory(name: str) -> Callable[[], tuple[nn.Module, Loss | None]]:
    if name.lower().endswith(checkpoint.SUFFIXES):
        shapes = checkpoint.read_shapes(Path(name).expanduser())
        return lambda: (checkpoint.module_of(shapes), None)
    found = files.load(f"aggbench.bench.models.{BUILT_IN[name][0]}" if name in BUILT_IN else name)

    def make() -> tuple[nn.Module, Loss | None]:
        made: Any = found if isinstance(found, nn.Module) or not callable(found) else found()
        model, loss = made if isinstance(made, tuple | list) and len(made) == 2 else (made, None)
        if not isinstance(model, nn.Module) or not (loss is None or callable(loss)):
            raise InputError(
                f"{name} gave a {type(made).__name__}: it must return a torch.nn.Module and a "
                "function loss(module, seed), or the module alone"
            )
        if type(loss).__module__ == nn.MSELoss.__module__:
            raise InputError(
                f"{name} gave a {type(loss).__name__}, which needs data: return a function "
                "loss(module, seed) that makes a batch and scores it"
            )
        if any(map(nn.parameter.is_lazy, model.parameters())):
            if loss is None:
                raise InputError(f"{name} has lazy layers: run a forward pass before returning it")
            loss(model, 0)
        return model, loss

    return make


def _inspect(name: str) -> tuple[nn.Module, Loss | None]:
    with contextlib.redirect_stdout(sys.stderr):
        make = _factory(name)
        # A factory that reads or prints values cannot run on the meta device.
        with contextlib.suppress(Exception), torch.device("meta"):
            return make()
        try:
            return make()
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"calling {name}() failed: {summarize(error)}") from error
