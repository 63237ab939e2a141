"""`aggbench run`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from aggbench.launcher import server
from aggbench.network import Cluster
from aggbench_cli.options import DEVICE, MOST_STEPS, POSITIVE, SEED, Name, Number, measuring
from aggbench_cli.run_and_save import lists_and_settings, run_and_save

_DTYPES = Name(
    ["float32", "float16", "bfloat16", "float64"],
    {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64"},
)
_OPS = Name(
    ["avg", "sum", "min", "max", "custom_avg"], {"avg_world": "avg", "avg_custom": "custom_avg"}
)


def _shards(text: str) -> int | str:
    if text.strip().lower() == "all":
        return "all"
    if not text.strip().isdecimal() or not int(text):
        raise click.BadParameter(f"{text!r} is no number of ranks: give one from 1 up, or all")
    return int(text)


@click.command(context_settings={"show_default": True})
@click.option(
    "--strategy",
    "strategies",
    metavar="SPEC",
    multiple=True,
    help="* A name, file.py:Class or module:Class, with :key=value,… after it. A list is a "
    "sweep: 'topk:ratio=[0.001,0.01]'. By default, four compressors.",
)
@click.option(
    "--model",
    "models",
    metavar="MODEL",
    multiple=True,
    help="* A built-in name, file.py:factory, a .safetensors or .pt checkpoint, or hf:NAME. By "
    "default, resnet18.",
)
@click.option(
    "--size",
    "sizes",
    metavar="SIZE",
    multiple=True,
    help="* In place of a model, one flat tensor: 1MiB, 100MB, or the fourfold sweep 4KiB..64MiB.",
)
@click.option(
    "--layout",
    "layouts",
    type=Name(["layer", "packed", "bucketed"]),
    multiple=True,
    default=["packed"],
    help="* How the model is handed to a strategy.",
)
@click.option(
    "--dtype",
    "dtypes",
    type=_DTYPES,
    multiple=True,
    default=["float32"],
    help="* Of the weights and gradients.",
)
@click.option(
    "--device",
    "devices",
    type=DEVICE,
    multiple=True,
    default=["cpu"],
    help="* The device of the weights and gradients.",
)
@click.option(
    "--target", type=Name(["grads", "weights"]), help="By default, what each is made for."
)
@click.option("--op", type=_OPS, default="avg", help="custom_avg divides by twice the ranks.")
@click.option(
    "--kernels",
    type=Name(["fused", "torch"]),
    default="fused",
    help="torch runs the built-in strategies on plain torch ops.",
)
@click.option(
    "--bucket-mb", type=POSITIVE, default=25, help="MiB in a bucket of the layout bucketed."
)
@click.option(
    "--iters",
    type=click.IntRange(1, MOST_STEPS),
    metavar="N",
    help="Timed samples. By default as many as fit in 0.4 s, from 10 (5 on a link) to 200.",
)
@click.option(
    "--warmup",
    type=click.IntRange(0, MOST_STEPS),
    metavar="N",
    default=3,
    help="Untimed steps before them.",
)
@click.option(
    "--seed",
    type=SEED,
    metavar="N",
    default=0,
    help="For the weights, the batches and the stragglers.",
)
@click.option(
    "--sample",
    type=Number("(0, 1]"),
    metavar="SHARE",
    help="For a model too big to load: measure this share of its layers, and extrapolate.",
)
@click.option(
    "--shards",
    type=_shards,
    metavar="N|all",
    help="Shard the model as FSDP2 does, among so many ranks of each replica, and count its calls.",
)
@click.option(
    "--repeat",
    type=click.IntRange(1, 1000),
    metavar="N",
    default=1,
    help="Time all cases in so many fresh launches, which lets compare tell noise from change.",
)
@measuring
def run(
    output: Path | None,
    force: bool,
    style: str,
    no_baseline: bool,
    repeat: int,
    cluster: Cluster,
    **options: Any,
) -> None:
    """Time the aggregation of strategies on real processes, print a table and save a result file.

    Options marked * can be repeated, and the cases are their product, of at most 10,000. With
    --link local, --host-link and --stragglers still hold. Memory is in the CSV and the JSON only.

    The file is saved after each case. A case that raises, dies or hangs is recorded as failed, and
    the rest go on. So is one whose result is not finite, or that claims to be exact and is not. One
    that cannot do the op or the target is skipped. Refused are a workload that would not fit in
    memory, and a strategy whose own warm-up and period take over 100,000 steps.

    A built-in model has random weights and a seeded batch. hf:NAME has its pretrained weights, and
    English text or random images; it needs the extra hf, and runs no code from the hub. A
    checkpoint is read with weights_only, and may be nested under state_dict or model. Its integer
    tensors and BatchNorm statistics are left out.

    With --sample, bytes that follow the layers' shapes, as powersgd's do, are corrected where that
    is possible, and warned of. Times are scaled by the elements.
    """
    server.start()
    from aggbench.bench import cases, runner

    lists, shared = lists_and_settings(options)
    lists["settings"] = cases.Settings(**shared)
    plan = partial(cases.plan, **lists, baseline=not no_baseline, cluster=cluster)
    run_and_save("run", plan, partial(runner.run, launches=repeat), output, force, style, repeat)
