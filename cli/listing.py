"""`aggbench list`."""

import click

from aggbench.analysis import text
from aggbench_cli.options import WORLD_SIZE, Name


@click.command("list")
@click.argument("what", type=Name(["strategies", "models", "topologies"]), required=False)
@click.option(
    "--world-size",
    type=WORLD_SIZE,
    metavar="N",
    default=8,
    show_default=True,
    help="The number of ranks for which the topologies are described.",
)
def listing(what: str | None, world_size: int) -> None:
    """List the strategies with their options, the built-in models, or the gossip topologies.

    With no argument it lists the strategies and the models. For each topology it shows the degree,
    which is the most ranks that one sends to in a round, and the spectral gap, which is the share
    of the disagreement that a round removes.

    For example: aggbench list topologies --world-size 16
    """
    if what == "topologies":
        from aggbench.analysis import topologies

        blocks = topologies.describe(world_size)
    else:
        from aggbench.bench import catalog

        blocks = catalog.strategies() if what != "models" else []
        blocks += catalog.models() if what != "strategies" else []
    click.echo("\n\n".join(map(text.plain, blocks)))
