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
    help="Ranks, for the topologies.",
)
def listing(what: str | None, world_size: int) -> None:
    """Show the strategies with their options and the models, or the topologies."""
    if what == "topologies":
        from aggbench.analysis import topologies

        blocks = topologies.describe(world_size)
    else:
        from aggbench.bench import catalog

        blocks = catalog.strategies() if what != "models" else []
        blocks += catalog.models() if what != "strategies" else []
    click.echo("\n\n".join(map(text.plain, blocks)))
