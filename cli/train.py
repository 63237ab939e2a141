"""`aggbench train`."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import click

from aggbench.network import Cluster
from aggbench_cli.options import DEVICE, MOST_STEPS, POSITIVE, SEED, Name, measuring
from aggbench_cli.run_and_save import lists_and_settings, run_and_save


@click.command(context_settings={"show_default": True})
@click.option(
    "--strategy",
    "strategies",
    metavar="SPEC",
    multiple=True,
    help="* As for run. By default, four compressors.",
)
@click.option(
    "--task",
    default="text",
    metavar="TASK",
    help="text, images, or file.py:factory for a function that returns an aggbench.Task.",
)
@click.option(
    "--data",
    type=click.Path(path_type=Path),
    help="A text file, by default Python's standard library; or a folder of IDX files.",
)
@click.option(
    "--steps", type=click.IntRange(1, MOST_STEPS), metavar="N", help="By default, the task's."
)
@click.option(
    "--batch-size",
    type=click.IntRange(1, 2**20),
    metavar="N",
    help="Per rank. By default, the task's.",
)
@click.option(
    "--lr",
    "rates",
    type=POSITIVE,
    multiple=True,
    help="* Each strategy is shown at its best. By default, the task's.",
)
@click.option(
    "--seeds",
    type=click.IntRange(1, 1000),
    metavar="N",
    default=1,
    help="Runs of each case, for a spread.",
)
@click.option("--seed", type=SEED, metavar="N", default=0, help="The first of them.")
@click.option("--target-loss", type=float, help="By default, within 2% of allreduce's final loss.")
@click.option(
    "--skew",
    is_flag=True,
    help="Give the ranks shards that differ: by label, or by place in the data.",
)
@click.option(
    "--layout",
    type=Name(["layer", "packed"]),
    default="packed",
    help="How the model is handed to a strategy.",
)
@click.option("--device", type=DEVICE, default="cpu", help="Where the model is.")
@measuring
def train(
    output: Path | None,
    force: bool,
    style: str,
    no_baseline: bool,
    seed: int,
    seeds: int,
    target_loss: float | None,
    cluster: Cluster,
    **options: Any,
) -> None:
    """Train one task from the same start with each strategy, and compare the time to a target.

    Options marked * can be repeated, and the runs are their product.
    """
    if target_loss is not None and not math.isfinite(target_loss):
        raise click.BadParameter("it must be a finite number.", param_hint="--target-loss")
    from aggbench.bench.train import cases, runner

    lists, shared = lists_and_settings(options)
    lists |= {"seeds": range(seed, seed + seeds), "settings": cases.Settings(**shared)}
    plan = partial(cases.plan, **lists, baseline=not no_baseline, cluster=cluster)
    run_and_save("train", plan, runner.run, output, force, style, target_loss=target_loss)
