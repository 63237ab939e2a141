"""`aggbench advise`."""

import shlex
import sys
import time
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any

import click

from aggbench import units
from aggbench.analysis import formats, results
from aggbench.analysis.advice import LINES, Advice
from aggbench.analysis.text import printable
from aggbench.errors import InputError
from aggbench.launcher import server
from aggbench.network import LOCAL, TRANSPORTS, Cluster
from aggbench_cli.options import (
    DEVICE,
    LINK,
    POSITIVE,
    PREDICTED_WORLD_SIZE,
    SEED,
    Name,
    Number,
    Parsed,
    gpu_bytes_per_s,
    memory_bandwidth_option,
    on_a_cluster,
    saving,
    step_time_option,
)
from aggbench_cli.progress import Progress
from aggbench_cli.signals import termination_as_interrupt
from aggbench_cli.task_options import on_a_task

_DEFAULT_LINK = "100mbit"
_FRAMEWORKS = Name(LINES, {"fsdp2": "fsdp", "transformers": "trainer"})


def _budget_s(text: str) -> float:
    if not 0 < (seconds := units.parse_duration(text)) <= 1e7:
        raise InputError("it must be above 0, and at most 1e7 seconds")
    return seconds


def _joined(cluster: Cluster, link: str | None) -> tuple[Cluster, list[str]]:
    """The cluster with its link, and a note if that is the default."""
    if link == LOCAL:
        raise click.BadParameter(
            "local is no network: give one such as 1gbit.", param_hint="--link"
        )
    if link and cluster.between:
        raise click.UsageError("--link and --network both describe what joins the hosts: give one.")
    if not link and cluster.curves:
        return cluster, []
    (joined,) = cluster.with_links([link or _DEFAULT_LINK])
    assumed = f"With no --link or --network, the hosts are taken to be joined by {_DEFAULT_LINK}."
    return joined, [assumed] * (not link)


def _conclude(file: results.ResultFile, style: str) -> None:
    click.echo(formats.render(file.document, style), nl=False)
    is_saved = not file.is_behind and (file.saved or "untried" in file.document["advice"])
    click.echo(printable(f"Saved {file.path}") if is_saved else "Nothing was saved.", err=True)


@click.command(context_settings={"show_default": True})
@on_a_task
@click.option(
    "--model",
    metavar="MODEL",
    help="Your real model, as for run, if --task is a small stand-in. It gives the bytes and the "
    "encoding times, and needs --step-time.",
)
@click.option(
    "--sample",
    type=Number("(0, 1]"),
    metavar="SHARE",
    help="The share of the layers on which steps are timed, as for run. By default, what the "
    "budget allows.",
)
@click.option(
    "--strategy",
    "strategies",
    metavar="SPEC",
    multiple=True,
    help="A further strategy to try, as for run. It can be repeated.",
)
@click.option(
    "--world-size",
    type=PREDICTED_WORLD_SIZE,
    metavar="N",
    help="The ranks of your cluster. By default, those of the --network files, or two hosts.",
)
@click.option(
    "--link",
    type=LINK,
    help=f"Each host's link, as for run. With no --network, by default {_DEFAULT_LINK}.",
)
@on_a_cluster
@click.option(
    "--transport",
    type=Name(TRANSPORTS),
    help="Whose algorithms carry the calls. By default that of the --network files, nccl for a "
    "GPU, or else shm.",
)
@step_time_option
@click.option(
    "--device",
    type=DEVICE,
    help="What your cluster trains on; by default cpu, or cuda with a log of NCCL and a "
    "--step-time. With no GPU here, cuda needs --step-time, and encoding times are an estimate.",
)
@memory_bandwidth_option
@click.option(
    "--framework",
    type=_FRAMEWORKS,
    help="What the line to paste is for. By default ddp, or trainer for a --task hf:NAME.",
)
@click.option(
    "--budget",
    "budget_s",
    type=Parsed("time", _budget_s),
    default="10min",
    help="The most time to take, such as 150s or 1h. It ends sooner if nothing else can win.",
)
@click.option(
    "--train-world-size",
    type=click.IntRange(2, 1024),
    metavar="N",
    help="The most ranks to train on here. By default one for each core. More are slower, and "
    "give steps that are nearer to your cluster's.",
)
@click.option("--seed", type=SEED, metavar="N", default=0, help="The first of up to three seeds.")
@click.option(
    "--timeout",
    "timeout_s",
    type=POSITIVE,
    help="Seconds after which a step counts as hung. By default a twentieth of the budget, from 5 "
    "to 120, or more if your steps are slow.",
)
@saving
def advise(
    output: Path | None,
    force: bool,
    style: str,
    cluster: Cluster,
    link: str | None,
    transport: str | None,
    memory_bits_per_s: float | None,
    **options: Any,
) -> None:
    """Find the strategy that reaches your loss soonest on your cluster, and the line to paste.

    Steps to the loss are measured here, and the time of a step is predicted there. It stops at
    once if communication adds under 10% to a step. Otherwise it times a step of each built-in
    family at several settings, alone and between hosts, and trains the most promising first. It
    gives up runs that can no longer win, gives more steps to those that can, and tunes the main
    option and the learning rate. With what is left, it repeats the leaders with other seeds.

    Two times are a tie if they are within 5%, or within the seeds' spread, and then the simpler
    strategy is advised. A change from allreduce must gain 10%.

    JSON has recommended, which is allreduce for "change nothing" and null if nothing could be
    concluded, and ranking. A row of that has spec, steps, step_s and time_to_target_s, which is
    null if the target was not reached. The file that is saved is one of train, for predict and
    report. The exit status is 0 even if some strategy fails.
    """
    began = time.monotonic()
    cluster, notes = _joined(cluster, link)
    if options["step_time_s"] and cluster.curves and cluster.transport == "nccl":
        options["device"] = options["device"] or "cuda"
    estimate = gpu_bytes_per_s(options["device"], memory_bits_per_s)
    results.check_output(output, force)
    server.start()
    from aggbench.bench.advise.advisor import Advisor
    from aggbench.bench.advise.budget import Budget
    from aggbench.bench.advise.question import Question
    from aggbench.launcher import machine

    with termination_as_interrupt():
        with redirect_stdout(sys.stderr):  # Users' files may print as they are imported.
            question = Question.of(cluster, estimate, **options)
        document = results.new_document(
            "train",
            shlex.join(["aggbench", *sys.argv[1:]]),
            machine_info=machine.machine_info(),
            commit_info=machine.commit_info(),
            target_loss=question.target_loss,
            advice=question.to_json() | {"notes": notes},
        )
        document["advice"]["matters"] = Advice(document).could_gain
        with closing(results.ResultFile(output, document, force)) as file:

            def save() -> None:
                if warning := file.save():
                    click.echo(f"Warning: {warning}", err=True)

            progress = Progress(round(question.budget_s), " s")
            budget = Budget(question.budget_s, began, progress)
            try:
                with progress, redirect_stdout(sys.stderr):
                    Advisor(question, document, budget, save).advise()
            except KeyboardInterrupt:
                _conclude(file, style)
                raise
            _conclude(file, style)
    if file.is_behind:
        sys.exit(1)
