"""Options and their types that several commands share."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from pathlib import Path
from typing import Any

import click

from aggbench import units
from aggbench.analysis import reader
from aggbench.analysis.formats import FORMATS
from aggbench.analysis.predict import recordings
from aggbench.analysis.text import printable
from aggbench.errors import InputError, choose, number_in
from aggbench.network import LOCAL, TRANSPORTS, Cluster, Link
from aggbench.network.link import parse_rate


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


class Number(click.ParamType):
    """A number in an interval such as `(0, 1]`; click's own range lets NaN through."""

    name = "number"

    def __init__(self, interval: str) -> None:
        self._interval = interval

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            return number_in("it", click.FLOAT.convert(value, param, ctx), self._interval)
        except InputError as error:
            self.fail(str(error), param, ctx)


class Parsed(click.ParamType):
    """What a parser makes of the text."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(str(value))
        except InputError as error:
            self.fail(printable(str(error)), param, ctx)


POSITIVE, NOT_NEGATIVE = Number("(0, 1e6]"), Number("[0, 1e6]")
FILE = click.Path(path_type=Path)
DEVICE = Name(["cpu", "cuda"])
BACKEND = Name(["auto", "shm", "gloo", "nccl"])
LINK = Parsed("link", lambda text: str(Link.parse(text) or LOCAL))
WORLD_SIZE = click.IntRange(1, 1024)
MOST_STEPS = 10**9
SEED = click.IntRange(0, 2**32 - 1)

PREDICTED_WORLD_SIZE = click.IntRange(2, 2**16)

_GPU_BYTES_PER_S = 2e12
_CLUSTER_KEYS = ("network", "ranks_per_host", "host_link", "stragglers")

format_option = click.option(
    "--format", "style", type=Name(FORMATS), default="table", help="The output's format."
)
timeout_option = click.option(
    "--timeout",
    "timeout_s",
    type=POSITIVE,
    default=120,
    help="Seconds after which a step counts as hung.",
)


memory_bandwidth_option = click.option(
    "--memory-bandwidth",
    "memory_bits_per_s",
    type=Parsed("rate", parse_rate),
    help="Your GPU's, for --device cuda, such as 3.35TB/s. By default 2TB/s.",
)
target_loss_option = click.option(
    "--target-loss",
    type=Number("[-1e100, 1e100]"),
    help="The loss to reach. By default, 2% above allreduce's final loss with the same seed; for "
    "advise, at least 95% of the way to it.",
)


def gpu_bytes_per_s(device: str | None, bits_per_s: float | None) -> float | None:
    """The memory bandwidth of the GPU to estimate for, from `--device` and `--memory-bandwidth`."""
    if bits_per_s is not None and not 8e9 <= bits_per_s <= 8e15:
        raise click.BadParameter(
            "give 1GB/s to 1000TB/s, such as 3.35TB/s.", param_hint="--memory-bandwidth"
        )
    if bits_per_s and device == "cpu":
        raise click.UsageError("--memory-bandwidth is a GPU's: leave out --device cpu.")
    return bits_per_s / 8 if bits_per_s else _GPU_BYTES_PER_S if device == "cuda" else None


def _step_time_s(text: str) -> float:
    if text.lower().endswith(".json") or os.path.isfile(text):  # noqa: PTH113 - It never raises.
        return recordings.step_time_s(reader.read(Path(text)))
    if not 1e-9 <= (seconds := units.parse_seconds(text, needs_unit=False)) <= 1e6:
        raise InputError("it must be above 0, and at most 1e6 seconds")
    return seconds


step_time_option = click.option(
    "--step-time",
    "step_time_s",
    type=Parsed("time|file", _step_time_s),
    help="Your step without communication, with all its forward and backward passes: 0.2, 200ms, "
    "or a file of training.record that has measured it.",
)


def stacked(command: Callable[..., Any], options: list[Any]) -> Callable[..., Any]:
    for option in reversed(options):
        command = option(command)
    return command


def reading_results(command: Callable[..., Any]) -> Callable[..., Any]:
    """The arguments of the commands that take result files and filters."""
    options = [
        click.argument("files", metavar="FILE...", type=FILE, nargs=-1, required=True),
        click.option(
            "--strategy",
            "strategies",
            metavar="SPEC",
            multiple=True,
            help="* Keep only these: a name, a spec, or a pattern such as 'topk*'.",
        ),
        click.option(
            "--model", "models", metavar="MODEL", multiple=True, help="* Keep only these."
        ),
    ]
    return stacked(command, options)


def on_a_cluster(command: Callable[..., Any]) -> Callable[..., Any]:
    """The options that describe a cluster, apart from `--link`. The command gets a `cluster`.

    It has no link of its own, so `cluster.with_links(links)` gives the clusters to work on. The
    command's `--seed` and `--transport`, if it has them, apply to it too.
    """

    @wraps(command)
    def with_cluster(**given: Any) -> Any:
        described = {key: given.pop(key) for key in _CLUSTER_KEYS}
        described |= {key: given[key] for key in ("seed", "transport") if key in given}
        return command(cluster=Cluster.parse(**described), **given)

    options = [
        click.option(
            "--network",
            type=FILE,
            metavar="FILE",
            multiple=True,
            help="Measured times: the output of nccl-tests or of probe. Repeat it for more scales.",
        ),
        click.option(
            "--ranks-per-host",
            type=click.IntRange(1, 65_536),
            metavar="N",
            help="They share their host's link. By default 1, or as in the --network files.",
        ),
        click.option(
            "--host-link", type=LINK, help="What joins the ranks of a host. By default it is free."
        ),
        click.option(
            "--stragglers",
            metavar="SPREAD",
            default="0",
            show_default=False,
            help="How much the ranks' compute times vary from step to step, such as 10%.",
        ),
    ]
    return stacked(with_cluster, options)


def saving(command: Callable[..., Any]) -> Callable[..., Any]:
    """The options of the commands that save a result."""
    options = [
        click.option(
            "--output", type=FILE, metavar="FILE", help="By default, a new file under results/."
        ),
        click.option("--force", is_flag=True, help="Replace the output file if it exists."),
        format_option,
    ]
    return stacked(command, options)


def measuring(command: Callable[..., Any]) -> Callable[..., Any]:
    """The options of the commands that start ranks and save a result."""
    options = [
        click.option(
            "--world-size",
            "world_sizes",
            type=WORLD_SIZE,
            metavar="N",
            multiple=True,
            help="* Ranks to start. By default 2; under torchrun, mpirun or srun, their ranks.",
        ),
        click.option(
            "--backend",
            "backends",
            type=BACKEND,
            multiple=True,
            default=["auto"],
            help="* What carries the tensors.",
        ),
        click.option(
            "--link",
            "links",
            type=LINK,
            multiple=True,
            help="* A link between hosts to emulate: 1gbit, or with a one-way latency 100mbit,5ms. "
            "By default local, which is none.",
        ),
        on_a_cluster,
        click.option(
            "--transport",
            type=Name(TRANSPORTS),
            help="Whose algorithms the emulated links carry. By default, the backend's.",
        ),
        click.option(
            "--threads",
            type=click.IntRange(1, 1024),
            metavar="N",
            help="Per rank. By default, the cores shared equally.",
        ),
        timeout_option,
        click.option("--no-baseline", is_flag=True, help="Do not add allreduce."),
        saving,
    ]
    return stacked(command, options)
