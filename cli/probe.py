"""`aggbench probe`."""

import tempfile
from dataclasses import replace
from pathlib import Path

import click

from aggbench.analysis.results import check_output
from aggbench.analysis.text import paragraph
from aggbench.errors import InputError
from aggbench.files import replace_whole
from aggbench.network import Cluster, Link, curve_files
from aggbench_cli.options import BACKEND, FILE, LINK, WORLD_SIZE, Name, on_a_cluster, timeout_option
from aggbench_cli.rendezvous import joined


def _save(path: Path, content: str | None) -> None:
    """With no content, only find out whether the file could be written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
        else:
            replace_whole(path, content.encode())
    except OSError as error:
        raise InputError(
            f"cannot write to {path}: {error.strerror}. Pass another --output"
        ) from None


@click.command(context_settings={"show_default": True})
@click.option(
    "--world-size",
    type=WORLD_SIZE,
    metavar="N",
    help="Ranks to start. By default 2; under torchrun, mpirun or srun, their ranks.",
)
@click.option("--backend", type=BACKEND, default="auto", help="What carries the tensors.")
@click.option(
    "--output",
    type=FILE,
    metavar="FILE",
    help="Time every collective, between hosts and within one, and save it for --network.",
)
@click.option("--force", is_flag=True, help="Replace the output file if it exists.")
@click.option("--link", type=LINK, default="local", help="Probe an emulated link instead.")
@on_a_cluster
@timeout_option
@click.option(
    "--format", "style", type=Name(["table", "json"]), default="table", help="The output's format."
)
def probe(
    world_size: int | None,
    backend: str,
    output: Path | None,
    force: bool,
    link: str,
    cluster: Cluster,
    timeout_s: float,
    style: str,
) -> None:
    """Measure a network's latency and bandwidth, and print the --link that reproduces them.

    Start it under torchrun, mpirun or srun on the hosts that you will train on. For example: srun
    --nodes 2 --ntasks-per-node 8 aggbench probe --output cluster.json

    It times all-reduces of rising size, up to 64 MiB or until a call takes 0.2 s more than four of
    the smallest. It prints the --link and --ranks-per-host on which the smallest and the largest
    call take as long as they did.

    With --output it also times all-gather, reduce-scatter, all-to-all, broadcast and send, on all
    ranks and within one host. An all-reduce with one rank on each host shows whether ranks have
    links of their own. Pass the saved file to another command as --network.

    Given --link or --network, it probes that emulated cluster instead. It has never run on NCCL.
    """
    from aggbench.bench.probe import probe
    from aggbench.launcher.pool import RankError

    emulated = replace(cluster, link=Link.parse(link))
    if emulated.is_free and emulated.ranks_per_host > 1:
        raise click.UsageError("probe finds the hosts itself: leave out --ranks-per-host.")
    with joined() as site:

        def check() -> None:
            if output is not None and site.is_leader:
                check_output(output, force)
                _save(output, None)

        (size,) = site.world_sizes([world_size] if world_size else [])
        site.require_same({"--output": output is not None, "the cluster": emulated.in_words()})
        site.together(check)
        try:
            found = probe(site, size, backend, emulated, timeout_s, output is not None)
        except RankError as error:
            raise click.ClickException(paragraph(error.summary)) from None
        if site.is_leader:
            if output is not None:
                _save(output, curve_files.to_text(found.curves, found.summary(emulated)))
            click.echo(found.render(style, emulated, output), nl=False)
