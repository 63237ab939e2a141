"""The options that say what to train, which `train` and `advise` share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from aggbench_cli.options import MOST_STEPS, Name, stacked, target_loss_option


def on_a_task(command: Callable[..., Any]) -> Callable[..., Any]:
    options = [
        click.option(
            "--task",
            default="text",
            metavar="TASK",
            help="text is a byte-level transformer of 255,000 parameters under AdamW, and images "
            "a small CNN under SGD. hf:NAME is a causal language model under AdamW; with no "
            "weights it starts at random. file.py:factory is a function that returns an "
            "aggbench.Task.",
        ),
        click.option(
            "--data",
            type=click.Path(path_type=Path),
            help="A text file, by default Python's standard library: its first 64 MiB, or 2 "
            "million characters for hf:NAME. For images, a folder of IDX files named like MNIST's.",
        ),
        click.option(
            "--steps",
            type=click.IntRange(1, MOST_STEPS),
            metavar="N",
            help="By default, the task's.",
        ),
        click.option(
            "--batch-size",
            type=click.IntRange(1, 2**20),
            metavar="N",
            help="Per rank. By default, the task's.",
        ),
        click.option(
            "--accumulation-steps",
            "--gradient-accumulation-steps",
            "accumulation_steps",
            type=click.IntRange(1, 2**16),
            metavar="N",
            default=1,
            help="Batches in a step, whose gradients are averaged.",
        ),
        click.option(
            "--dtype",
            type=Name(["float32", "bfloat16"], {"fp32": "float32", "bf16": "bfloat16"}),
            help="Of the weights and gradients. By default, the task's.",
        ),
        click.option(
            "--lora-rank",
            type=click.IntRange(1, 4096),
            metavar="N",
            help="For hf:NAME, train LoRA adapters on all linear layers, and not the weights. It "
            "needs peft.",
        ),
        click.option(
            "--skew",
            is_flag=True,
            help="Give the ranks shards that differ: by label, or by place in the data.",
        ),
        target_loss_option,
    ]
    return stacked(command, options)
