"""Options and their types that several commands share."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from aggbench.analysis.formats import FORMATS
from aggbench.errors import InputError, choose


class Name(click.ParamType):
    """A choice that forgives case, dashes and underscores, and suggests the nearest."""

    name = "name"

    def __init__(self, names: Iterable[str], aliases: Mapping[str, str] | None = None) -> None:
        self._names, self._aliases = list(names), aliases or {}

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return f"[{'|'.join(self._names)}]"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            chosen = choose("value", value, [*self._names, *self._aliases])
        except InputError as error:
            self.fail(str(error), param, ctx)
        return self._aliases.get(chosen, chosen)


class Positive(click.ParamType):
    """A number above zero and within reason; click's own range lets NaN through."""

    name = "number"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        number = click.FLOAT.convert(value, param, ctx)
        if math.isnan(number) or not 0 < number <= 1e6:
            self.fail(f"{value} is not a number above 0 and at most 1,000,000.", param, ctx)
        return float(number)


WORLD_SIZE = click.IntRange(1, 1024)
SEED = click.IntRange(0, 2**32 - 1)


def measuring(command: Callable[..., Any]) -> Callable[..., Any]:
    """The options of the commands that start ranks and save a result."""
    options = [
        click.option(
            "--world-size",
            "world_sizes",
            type=WORLD_SIZE,
            metavar="N",
            multiple=True,
            default=[2],
            help="* Ranks to start.",
        ),
        click.option(
            "--backend",
            "backends",
            type=Name(["auto", "shm", "gloo", "nccl"]),
            multiple=True,
            default=["auto"],
            help="* What carries the tensors.",
        ),
        click.option(
            "--threads",
            type=click.IntRange(1, 1024),
            metavar="N",
            help="Per rank. By default, the cores shared equally.",
        ),
        click.option(
            "--timeout",
            "timeout_s",
            type=Positive(),
            default=120,
            help="Seconds after which a step counts as hung.",
        ),
        click.option("--no-baseline", is_flag=True, help="Do not add allreduce."),
        click.option(
            "--output",
            type=click.Path(path_type=Path),
            metavar="FILE",
            help="By default, a new file under results/.",
        ),
        click.option("--force", is_flag=True, help="Replace the output file if it exists."),
        click.option(
            "--format", "style", type=Name(FORMATS), default="table", help="Of what is printed."
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command
