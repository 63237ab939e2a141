"""`aggbench probe`."""

import json

import click

from aggbench import units
from aggbench.analysis.text import paragraph
from aggbench.network import Link
from aggbench_cli.joining import joined
from aggbench_cli.options import BACKEND, LINK, WORLD_SIZE, Name, timeout_option


@click.command(context_settings={"show_default": True})
@click.option(
    "--world-size",
    type=WORLD_SIZE,
    metavar="N",
    help="Ranks to start. By default 2, or torchrun's.",
)
@click.option("--backend", type=BACKEND, default="auto", help="What carries the tensors.")
@click.option("--link", type=LINK, default="local", help="Probe an emulated link instead.")
@timeout_option
@click.option(
    "--format", "style", type=Name(["table", "json"]), default="table", help="Of the output."
)
def probe(world_size: int | None, backend: str, link: str, timeout_s: float, style: str) -> None:
    """Measure a group's latency and bandwidth, and print the --link that reproduces them.

    Start it under torchrun on the hosts that you will train on.
    """
    from aggbench.bench.probe import probe
    from aggbench.comm.pool import RankError

    with joined() as site:
        (size,) = site.world_sizes([world_size] if world_size else [])
        try:
            found = probe(site, size, backend, Link.parse(link), timeout_s)
        except RankError as error:
            raise click.ClickException(paragraph(error.summary)) from None
        if not site.is_leader:
            return
        if style == "json":
            about = {"link": str(found.link), "hosts": site.hosts, "emulated": link != "local"}
            click.echo(json.dumps(vars(found) | vars(found.link) | about, indent=2))
            return
        where = (
            f"{site.hosts} hosts" if site.hosts > 1 else "one host, with no network between them"
        )
        where = where if link == "local" else f"an emulated link of {link}"
        click.echo(
            paragraph(
                f"{size} ranks on {where} ({found.backend}): an all-reduce takes "
                f"{units.format_seconds(found.small_s)} for 4 B and "
                f"{units.format_seconds(found.large_s)} for "
                f"{units.format_bytes(found.large_bytes)}."
            )
        )
        click.echo(f"\nbandwidth  {units.format_rate(found.link.bits_per_s)}")
        click.echo(f"latency    {units.format_seconds(found.link.latency_s)}, one way")
        click.echo(f"\nTo reproduce it with run, train or predict: --link {found.link}")
