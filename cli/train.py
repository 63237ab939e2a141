"""`aggbench train`."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import click

from aggbench.launcher import server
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
    help="text, images, hf:NAME for a causal language model, or file.py:factory for a "
    "function that returns an aggbench.Task.",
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
    "--max-steps",
    type=click.IntRange(1, MOST_STEPS),
    metavar="N",
    help="A strategy that is short of the target trains again for longer, up to so many steps.",
)
@click.option(
    "--batch-size",
    type=click.IntRange(1, 2**20),
    metavar="N",
    help="Per rank. By default, the task's.",
)
@click.option(
    "--accumulation-steps",
    "--gradient-accumulation-steps",
    "accumulation_steps",
    type=click.IntRange(1, 2**16),
    metavar="N",
    default=1,
    help="Batches in a step, whose gradients are averaged.",
)
@click.option(
    "--dtype",
    type=Name(["float32", "bfloat16"], {"fp32": "float32", "bf16": "bfloat16"}),
    help="Of the weights and gradients. By default, the task's.",
)
@click.option(
    "--lora-rank",
    type=click.IntRange(1, 4096),
    metavar="N",
    help="For hf:NAME, train LoRA adapters on all linear layers, and not the weights.",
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

    Options marked * can be repeated, and the runs are their product. The same command and
    --output resume a comparison that was interrupted.
    """
    if target_loss is not None and not math.isfinite(target_loss):
        raise click.BadParameter("it must be a finite number.", param_hint="--target-loss")
    server.start()
    from aggbench.bench.train import cases, runner

    lists, shared = lists_and_settings(options)
    lists |= {"seeds": range(seed, seed + seeds), "settings": cases.Settings(**shared)}
    plan = partial(cases.plan, **lists, baseline=not no_baseline, cluster=cluster)
    start = partial(runner.run, target_loss=target_loss)
    about = {"target_loss": target_loss, "max_steps": shared["max_steps"]}
    run_and_save("train", plan, start, output, force, style, resumes=True, **about)
