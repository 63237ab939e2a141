"""`aggbench predict`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from aggbench import units
from aggbench.analysis import reader
from aggbench.analysis.predict import forecast, output
from aggbench.network import Link
from aggbench_cli.options import FILE, LINK, NOT_NEGATIVE, Parsed, format_option

_RANKS = click.IntRange(2, 2**16)


@click.command(context_settings={"show_default": True})
@click.argument("file", type=FILE)
@click.option(
    "--world-size",
    "world_sizes",
    type=_RANKS,
    metavar="N",
    multiple=True,
    help="* Ranks to predict for. By default, those of the file.",
)
@click.option(
    "--link",
    "links",
    type=LINK,
    multiple=True,
    default=["1gbit", "10gbit", "100gbit"],
    help="* Each host's network, as for run.",
)
@click.option(
    "--ranks-per-host",
    type=click.IntRange(1, 1024),
    metavar="N",
    default=1,
    help="They share one link, and talk to each other for free.",
)
@click.option(
    "--step-time",
    "step_time_s",
    type=Parsed("time", partial(units.parse_seconds, needs_unit=False)),
    help="Your forward and backward pass, such as 0.2 or 200ms, for the speed end to end.",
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
    compute_from: Path | None,
    style: str,
    **circumstances: Any,
) -> None:
    """Predict from a run which strategy wins on other networks and with more ranks.

    Options marked * can be repeated, and the rankings are their product.
    """
    networks = [link for text in dict.fromkeys(links) if (link := Link.parse(text))]
    if len(networks) < len(set(links)):
        raise click.BadParameter(
            "local is no network: give one such as 1gbit.", param_hint="--link"
        )
    if circumstances["step_time_s"] == 0:
        raise click.BadParameter("it must be above 0.", param_hint="--step-time")
    document, timed = reader.read(file), reader.read(compute_from) if compute_from else None
    scenario = forecast.Scenario(list(world_sizes), networks, **circumstances)
    rankings = forecast.forecast(document, scenario, timed)
    click.echo(output.render(rankings, document, style), nl=False)
