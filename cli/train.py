"""`aggbench train`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from aggbench.launcher import server
from aggbench.network import Cluster
from aggbench_cli.options import DEVICE, MOST_STEPS, POSITIVE, SEED, Name, measuring
from aggbench_cli.run_and_save import lists_and_settings, run_and_save
from aggbench_cli.task_options import on_a_task


@click.command(context_settings={"show_default": True})
@click.option(
    "--strategy",
    "strategies",
    metavar="SPEC",
    multiple=True,
    help="* As for run. By default, four compressors.",
)
@on_a_task
@click.option(
    "--max-steps",
    type=click.IntRange(1, MOST_STEPS),
    metavar="N",
    help="A strategy that is short of the target trains again for longer, up to so many steps.",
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

    Options marked * can be repeated, and the runs are their product. The same command and
    --output resume a comparison that was interrupted; it cannot tell if you have edited a strategy.

    The learning rate rises over the first 5% of the steps, and then falls linearly to zero. Under
    topk:momentum, SGD's own momentum is turned off. Under demo the optimizer becomes plain SGD,
    and in place of SGD's own rate it gets 0.001.

    The ranks' averaged model is evaluated on held-out data 21 times, with the clock stopped. Steps,
    time and bytes to the target are interpolated. With --max-steps, a strategy that falls short
    trains again from the start, at its best rate and 1.5 times as long. Two times that differ by
    less than the sum of their standard deviations over the seeds are a tie. A run whose loss is not
    finite, or 100 times the first, has diverged, and the exit status stays 0.

    Steps and bytes do not depend on timing, so they can be measured on many more ranks than cores.
    """
    server.start()
    from aggbench.bench.train import cases, runner

    lists, shared = lists_and_settings(options)
    lists |= {"seeds": range(seed, seed + seeds), "settings": cases.Settings(**shared)}
    plan = partial(cases.plan, **lists, baseline=not no_baseline, cluster=cluster)
    start = partial(runner.run, target_loss=target_loss)
    about = {"target_loss": target_loss, "max_steps": shared["max_steps"]}
    run_and_save("train", plan, start, output, force, style, resumes=True, **about)
