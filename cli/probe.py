"""`aggbench probe`."""

import click

from aggbench.analysis.text import paragraph
from aggbench.network import Link
from aggbench_cli.options import BACKEND, LINK, WORLD_SIZE, Name, timeout_option
from aggbench_cli.rendezvous import joined


@click.command(context_settings={"show_default": True})
@click.option(
    "--world-size",
    type=WORLD_SIZE,
    metavar="N",
    help="Ranks to start. By default 2; under torchrun, mpirun or srun, their ranks.",
)
@click.option("--backend", type=BACKEND, default="auto", help="What carries the tensors.")
@click.option("--link", type=LINK, default="local", help="Probe an emulated link instead.")
@timeout_option
@click.option(
    "--format", "style", type=Name(["table", "json"]), default="table", help="Of the output."
)
def probe(world_size: int | None, backend: str, link: str, timeout_s: float, style: str) -> None:
    """Measure a group's latency and bandwidth, and print the --link that reproduces them.

    Start it under torchrun, mpirun or srun on the hosts that you will train on.
    """
    from aggbench.bench.probe import probe
    from aggbench.launcher.pool import RankError

    with joined() as site:
        (size,) = site.world_sizes([world_size] if world_size else [])
        try:
            found = probe(site, size, backend, Link.parse(link), timeout_s)
        except RankError as error:
            raise click.ClickException(paragraph(error.summary)) from None
        if site.is_leader:
            click.echo(found.render(style, site.hosts, link), nl=False)
