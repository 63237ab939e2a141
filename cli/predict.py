"""`aggbench predict`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from aggbench import units
from aggbench.analysis import reader
from aggbench.analysis.predict import forecast, output, recordings
from aggbench.analysis.predict.prediction import Scenario
from aggbench.analysis.text import printable
from aggbench.network import LOCAL, TRANSPORTS, Cluster
from aggbench.network.link import parse_rate
from aggbench_cli.options import (
    FILE,
    LINK,
    NOT_NEGATIVE,
    Name,
    Parsed,
    format_option,
    on_a_cluster,
)

_MOST_RANKS = 2**16
_LINKS = ("1gbit", "10gbit", "100gbit")
_GPU_BYTES_PER_S = 2e12


def _measured_sizes(cluster: Cluster, has_link: bool) -> list[int]:
    """As many hosts as each of the `--network` files had. A link is there for two at least."""
    hosts = {max(curve.layout.hosts, 1 + has_link) for curve in cluster.curves}
    return [min(max(2, count * cluster.ranks_per_host), _MOST_RANKS) for count in sorted(hosts)]


def _gpu_bytes_per_s(device: str | None, bits_per_s: float | None) -> float | None:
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
    return units.parse_seconds(text, needs_unit=False)


@click.command(context_settings={"show_default": True})
@click.argument("file", type=FILE)
@click.option(
    "--world-size",
    "world_sizes",
    type=click.IntRange(2, _MOST_RANKS),
    metavar="N",
    multiple=True,
    help="* Ranks to predict for. By default, those of the --network files, or of the run.",
)
@click.option(
    "--link",
    "links",
    type=LINK,
    multiple=True,
    help=f"* Each host's link, as for run. With no --network, by default {', '.join(_LINKS)}.",
)
@on_a_cluster
@click.option(
    "--transport",
    type=Name(TRANSPORTS),
    help="Whose algorithms carry the calls. By default that of the --network files, nccl for a "
    "GPU, or else the run's.",
)
@click.option(
    "--step-time",
    "step_time_s",
    type=Parsed("time|file", _step_time_s),
    help="Your forward and backward pass, such as 0.2 or 200ms, or a file of training.record that "
    "has measured it, to rank end to end.",
)
@click.option(
    "--device",
    type=Name(["cpu", "cuda"]),
    help="With cuda, compute times from a CPU become an estimate for a GPU. By default, the run's.",
)
@click.option(
    "--memory-bandwidth",
    "memory_bits_per_s",
    type=Parsed("rate", parse_rate),
    help="Of that GPU, such as 3.35TB/s. By default 2TB/s.",
)
@click.option(
    "--compute-scale",
    type=NOT_NEGATIVE,
    default=1,
    help="Multiplies the compute times: 0.1 for a device that is ten times as fast.",
)
@click.option("--compute-from", type=FILE, help="Take compute times from this run, as on a GPU.")
@click.option(
    "--max-error",
    type=NOT_NEGATIVE,
    help="Recommend nothing with a larger error: for gradients, the accumulated one.",
)
@format_option
def predict(
    file: Path,
    world_sizes: tuple[int, ...],
    links: tuple[str, ...],
    cluster: Cluster,
    transport: str | None,
    device: str | None,
    memory_bits_per_s: float | None,
    compute_from: Path | None,
    style: str,
    **circumstances: Any,
) -> None:
    """Predict from a run which strategy wins on another cluster, and how sure that is.

    The file may be one of training.record. Options marked * can be repeated, and the rankings are
    their product.
    """
    if LOCAL in links:
        raise click.BadParameter(
            "local is no network: give one such as 1gbit.", param_hint="--link"
        )
    if circumstances["step_time_s"] == 0:
        raise click.BadParameter("it must be above 0.", param_hint="--step-time")
    scenario = Scenario(
        list(world_sizes) or _measured_sizes(cluster, bool(links)),
        cluster.with_links(links or _LINKS * (not cluster.curves)) or [cluster],
        gpu_bytes_per_s=_gpu_bytes_per_s(device, memory_bits_per_s),
        **circumstances,
    )
    document, timed = reader.read(file), reader.read(compute_from) if compute_from else None
    if document["kind"] == "record":
        step_time_s = scenario.step_time_s or recordings.step_time_s(document)
        document, scenario = recordings.as_run(document), replace(scenario, step_time_s=step_time_s)
    if device == "cpu" and all(case["device"] != "cpu" for case in (timed or document)["cases"]):
        raise click.BadParameter("these times are a GPU's: run on the CPU.", param_hint="--device")
    rankings = forecast.forecast(document, scenario, timed, bool(transport or cluster.curves))
    click.echo(output.render(rankings, document, style), nl=False)
    for refusal in output.refusals(rankings) if style == "csv" else ():
        click.echo(printable(f"Warning: {refusal}"), err=True)
