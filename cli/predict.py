"""`aggbench predict`."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from aggbench.analysis import reader
from aggbench.analysis.advice import Advice
from aggbench.analysis.predict import forecast, output, recordings, to_target, to_target_output
from aggbench.analysis.predict.prediction import Scenario
from aggbench.analysis.text import printable
from aggbench.errors import InputError
from aggbench.network import LOCAL, TRANSPORTS, Cluster
from aggbench_cli.options import (
    FILE,
    LINK,
    NOT_NEGATIVE,
    PREDICTED_WORLD_SIZE,
    Name,
    format_option,
    gpu_bytes_per_s,
    memory_bandwidth_option,
    on_a_cluster,
    step_time_option,
    target_loss_option,
)

Document = dict[str, Any]

#: What each option sets in a `Cluster`.
_CLUSTER_FIELDS = {key: [key] for key in ("ranks_per_host", "host_link", "stragglers", "transport")}
_CLUSTER_FIELDS["network"] = ["curves", "link", "ranks_per_host", "transport"]
_MOST_RANKS = 2**16
_LINKS = ("1gbit", "10gbit", "100gbit")


def _measured_sizes(cluster: Cluster, has_link: bool) -> list[int]:
    """As many hosts as each of the `--network` files had. A link is there for two at least."""
    hosts = {max(curve.layout.hosts, 1 + has_link) for curve in cluster.curves}
    return [min(max(2, count * cluster.ranks_per_host), _MOST_RANKS) for count in sorted(hosts)]


def _by_kind(paths: Sequence[Path]) -> tuple[Document | None, Document | None, list[Document]]:
    """The result of `run`, that of `train` or `advise`, and the recordings."""
    documents = [*map(reader.read, paths)]
    runs, trainings, recorded = (
        [each for each in documents if each["kind"] == kind] for kind in ("run", "train", "record")
    )
    if runs[1:] or len(trainings) + bool(recorded) > 1:
        raise InputError(
            "predict takes the steps from one file of train or from recordings, and the cost of a "
            "step from at most one file of run: leave out the others"
        )
    return next(iter(runs), None), next(iter(trainings), None), recorded


def _as_advised(
    advice: Advice, asked: Scenario, cluster: Cluster, links: Sequence[str], device: str | None
) -> Scenario:
    """What was not asked for stays as it was for the advice."""
    if advice.recommended is None:
        warnings.warn("that search concluded nothing, so its ranking is incomplete", stacklevel=1)
    known, source = advice.scenario, click.get_current_context().get_parameter_source
    keys = [
        key
        for option, keys in _CLUSTER_FIELDS.items()
        for key in keys
        if source(option) is not ParameterSource.DEFAULT
    ]
    own = replace(known.clusters[0], **{key: getattr(cluster, key) for key in keys})
    linked = [own.with_links([link])[-1] for link in dict.fromkeys(links)]
    return replace(
        asked,
        world_sizes=asked.world_sizes or known.world_sizes,
        clusters=[own] * bool(cluster.between or not links) + linked,
        step_time_s=asked.step_time_s or known.step_time_s,
        gpu_bytes_per_s=asked.gpu_bytes_per_s or (None if device else known.gpu_bytes_per_s),
        overlap=known.overlap,
    )


@click.command(context_settings={"show_default": True})
@click.argument("file", metavar="FILE...", type=FILE, nargs=-1, required=True)
@click.option(
    "--world-size",
    "world_sizes",
    type=PREDICTED_WORLD_SIZE,
    metavar="N",
    multiple=True,
    help="* Ranks to predict for. By default, those of the --network files, or of the run.",
)
@click.option(
    "--link",
    "links",
    type=LINK,
    multiple=True,
    help=f"* Each host's link, as for run. With no --network, by default {', '.join(_LINKS)}.",
)
@on_a_cluster
@click.option(
    "--transport",
    type=Name(TRANSPORTS),
    help="Whose algorithms carry the calls. By default that of the --network files, nccl for a "
    "GPU, or else the run's.",
)
@step_time_option
@target_loss_option
@click.option(
    "--device",
    type=Name(["cpu", "cuda"]),
    help="With cuda, compute times from a CPU become an estimate for a GPU. By default, the run's.",
)
@memory_bandwidth_option
@click.option(
    "--compute-scale",
    type=NOT_NEGATIVE,
    default=1,
    help="Multiplies the compute times: 0.1 for a device that is ten times as fast.",
)
@click.option("--compute-from", type=FILE, help="Take compute times from this run, as on a GPU.")
@click.option(
    "--max-error",
    type=NOT_NEGATIVE,
    help="Recommend nothing with a larger error: for gradients, the accumulated one.",
)
@format_option
def predict(
    file: tuple[Path, ...],
    world_sizes: tuple[int, ...],
    links: tuple[str, ...],
    cluster: Cluster,
    transport: str | None,
    device: str | None,
    memory_bits_per_s: float | None,
    compute_from: Path | None,
    target_loss: float | None,
    style: str,
    **circumstances: Any,
) -> None:
    """Predict for another cluster the time of a step, or the time to a loss, with its range.

    It measures nothing. Options marked * can be repeated, and the rankings are their product. For
    a file of advise, the defaults are what advise was given.

    \b
    FILE...                    ranks by
    a result of run            the time to aggregate; with --step-time, a whole step
    one of train or advise     the time to the target: measured steps x predicted step
    files of training.record   the same, by their training loss in 20 stretches
    either, and one of run     their steps, with the bytes and encoding of that run

    Two steps whose ranges overlap are a tie. By step time, the lead goes to the strategy with the
    least error among those that are 10% ahead of allreduce and behind no other. It never goes to
    one whose error is unknown on that many ranks, or was measured on random numbers.

    JSON has predictions, recommendations, assumptions and warnings, and CSV has the predictions.
    For a run or one recording, step_s, step_low_s and step_high_s are the time to aggregate, and
    end_to_end_s is the whole step. Otherwise step_s is the whole step. steps and time_to_target_s
    are null where the target was not reached.
    """
    if LOCAL in links:
        raise click.BadParameter(
            "local is no network: give one such as 1gbit.", param_hint="--link"
        )
    run, training, recorded = _by_kind(file)
    timed = reader.read(compute_from) if compute_from else None
    keeps = bool(transport or cluster.curves)
    scenario = Scenario(
        list(world_sizes) or _measured_sizes(cluster, bool(links)),
        cluster.with_links(links or _LINKS * (not cluster.curves)) or [cluster],
        gpu_bytes_per_s=gpu_bytes_per_s(device, memory_bits_per_s),
        **circumstances,
    )
    if training and "advice" in training:
        scenario, keeps = _as_advised(Advice(training), scenario, cluster, links, device), True
    if timed and timed["kind"] != "run":
        raise InputError(
            f"--compute-from needs a result of run, and this is one of {timed['kind']}"
        )
    cases = (timed or run or training or recorded[0])["cases"]
    if device == "cpu" and cases and all(case["device"] != "cpu" for case in cases):
        raise click.BadParameter("these times are a GPU's: run on the CPU.", param_hint="--device")
    if target_loss is not None and not (training or recorded):
        raise InputError("--target-loss needs losses: give a file of train or of training.record")
    if target_loss is not None and training:
        training = to_target.with_target(training, target_loss)

    is_one_recording = len(recorded) == 1 and run is None
    if is_one_recording:
        scenario = replace(
            scenario, step_time_s=scenario.step_time_s or recordings.step_time_s(recorded[0])
        )
        run = recordings.as_run(recorded[0])
    if recorded and (
        not is_one_recording or target_loss is not None or recordings.has_losses(recorded[0])
    ):
        training = recordings.as_training(recorded, target_loss)
    learning = to_target.rankings(training, scenario, run, timed, keeps) if training else []
    if run is None or (learning and not is_one_recording):
        if scenario.max_error is not None:
            raise InputError("--max-error is for a result of run: here the loss itself decides")
        click.echo(to_target_output.render(learning, style), nl=False)
        return
    rankings = forecast.forecast(run, scenario, timed, keeps)
    click.echo(output.render(rankings, run, style, learning), nl=False)
    for refusal in output.refusals(rankings) if style == "csv" else ():
        click.echo(printable(f"Warning: {refusal}"), err=True)
