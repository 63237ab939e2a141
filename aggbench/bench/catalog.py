"""The tables of `aggbench list`."""

import inspect
import textwrap

from aggbench import specs
from aggbench.aggregators import registry
from aggbench.analysis.text import Table
from aggbench.bench.models import BUILT_IN
from aggbench.bench.workloads import Workload
from aggbench.errors import InputError

_OPTIONS_WIDTH = 76


def strategies() -> list[Table | str]:
    rows, broken = [], []
    for name in registry.names():
        try:
            recipe = registry.Recipe.of(name)
        except InputError as error:
            broken.append(f"The installed strategy {name} does not load: {error}")
            continue
        options = [
            f"{key}={'…' if value is inspect.Parameter.empty else specs.spell(value)}"
            for key, value in recipe.defaults().items()
        ]
        target = getattr(recipe.cls, "target", "grads") or "either"
        first, *others = textwrap.wrap(
            ", ".join(options), _OPTIONS_WIDTH, break_long_words=False
        ) or [""]
        rows += [[name, target, first], *(["", "", line] for line in others)]
    aliases = ", ".join(f"{alias} is {name}" for alias, name in registry.ALIASES.items())
    return [
        Table(
            "Strategies (--strategy NAME:key=value,…)",
            ["name", "for", "options and defaults"],
            rows,
            3,
        ),
        f"Also file.py:Class and package.module:Class. Aliases: {aliases}.",
        *broken,
    ]


def models() -> list[Table | str]:
    rows = [
        [name, about, str((size := Workload.of_model(name)).tensors), f"{size.elements:,}"]
        for name, (_, about) in BUILT_IN.items()
    ]
    return [
        Table("Models (--model NAME)", ["name", "what", "tensors", "parameters"], rows, 2),
        "Also file.py:factory, hf:NAME, and a .safetensors or .pt checkpoint.",
    ]
