"""`aggbench run`."""

import shlex
import sys
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any

import click

from aggbench.analysis import results, tables
from aggbench_cli.options import WORLD_SIZE, Name, Positive
from aggbench_cli.progress import progress

_DTYPES = Name(
    ["float32", "float16", "bfloat16", "float64"],
    {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64"},
)
_OPS = Name(
    ["avg", "sum", "min", "max", "custom_avg"], {"avg_world": "avg", "avg_custom": "custom_avg"}
)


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
    help="* In place of a model, one flat tensor: 1MiB, or the sweep 4KiB..64MiB.",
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
    "--world-size",
    "world_sizes",
    type=WORLD_SIZE,
    metavar="N",
    multiple=True,
    default=[2],
    help="* Ranks to start.",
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
    type=Name(["cpu", "cuda"]),
    multiple=True,
    default=["cpu"],
    help="* Where they are.",
)
@click.option(
    "--backend",
    "backends",
    type=Name(["auto", "shm", "gloo", "nccl"]),
    multiple=True,
    default=["auto"],
    help="* What carries them.",
)
@click.option(
    "--target", type=Name(["grads", "weights"]), help="By default, what each strategy is made for."
)
@click.option("--op", type=_OPS, default="avg", help="custom_avg divides by twice the ranks.")
@click.option(
    "--kernels",
    type=Name(["fused", "torch"]),
    default="fused",
    help="torch runs the built-in strategies on plain torch ops.",
)
@click.option(
    "--bucket-mb", type=Positive(), default=25, help="MiB in a bucket of the layout bucketed."
)
@click.option(
    "--threads",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="Per rank. By default, the cores shared equally.",
)
@click.option(
    "--iters",
    type=click.IntRange(min=1),
    metavar="N",
    help="Timed steps. By default, 10 to 200 in a second or two.",
)
@click.option(
    "--warmup",
    type=click.IntRange(min=0),
    metavar="N",
    default=3,
    help="Untimed steps before them.",
)
@click.option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    metavar="N",
    default=0,
    help="For the weights and the batches.",
)
@click.option(
    "--timeout",
    "timeout_s",
    type=Positive(),
    default=120,
    help="Seconds after which a step counts as hung.",
)
@click.option("--no-baseline", is_flag=True, help="Do not add allreduce.")
@click.option(
    "--output",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="By default, a new file under results/.",
)
@click.option("--force", is_flag=True, help="Replace the output file if it exists.")
@click.option(
    "--format", "style", type=Name(tables.FORMATS), default="table", help="Of what is printed."
)
def run(output: Path | None, force: bool, style: str, no_baseline: bool, **options: Any) -> None:
    """Measure strategies on real processes, print a table and save a result file.

    Options marked * can be repeated, and the cases are their product.
    """
    results.check_output(output, force)
    from aggbench.bench import cases, machine, runner

    lists = {key: list(value) for key, value in options.items() if isinstance(value, tuple)}
    settings = cases.Settings(**{key: value for key, value in options.items() if key not in lists})
    with redirect_stdout(sys.stderr):  # Users' files may print as they are imported.
        planned = cases.plan(**lists, settings=settings, baseline=not no_baseline)
    about = {"machine_info": machine.machine_info(), "commit_info": machine.commit_info()}
    document = results.new_document("run", shlex.join(["aggbench", *sys.argv[1:]]), **about)
    file = results.ResultFile(output, document)
    try:
        with progress(len(planned)) as show, closing(runner.run(planned)) as entries:
            for done, case in enumerate(planned):
                show(done, str(case))
                if warning := file.add(next(entries)):
                    click.echo(f"Warning: {warning}", err=True)
    finally:
        click.echo(tables.render(document, style), nl=False)
        click.echo(f"Saved {file.saved} of {len(planned)} cases to {file.path}", err=True)
    if file.saved < len(planned) or any(case["status"] == "failed" for case in document["cases"]):
        sys.exit(1)
