"""Listing a model's parameters. torch's generators would take half of a call's time in Python."""

from typing import Any

from torch import Tensor, nn


def _by_torch(model: nn.Module) -> tuple[list[str], list[Tensor]]:
    named = dict(model.named_parameters())
    return list(named), list(named.values())


def parameters_of(model: nn.Module) -> tuple[list[str], list[Tensor]]:
    """The names and the tensors that `named_parameters` gives."""
    if getattr(model.named_parameters, "__func__", None) is not nn.Module.named_parameters:
        return _by_torch(model)
    names, members, seen, usual = [], [], {id(None)}, nn.Module.named_modules
    prefixes, waiting = [""], list[Any]([model])
    while waiting:
        prefix, module = prefixes.pop(), waiting.pop()
        if id(module) in seen:
            continue
        if type(module).named_modules is not usual:
            return _by_torch(model)
        seen.add(id(module))
        for name, parameter in module._parameters.items():
            if id(parameter) not in seen:
                seen.add(id(parameter))
                names.append(prefix + name)
                members.append(parameter)
        if children := module._modules:
            for name, child in reversed(children.items()):
                prefixes.append(f"{prefix}{name}.")
                waiting.append(child)
    return names, members
