"""Option types that several commands share."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import click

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
