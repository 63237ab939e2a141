"""`aggbench check`."""

import sys
from collections import Counter
from contextlib import redirect_stdout

import click

from aggbench import specs
from aggbench.analysis.text import paragraph
from aggbench_cli.options import DEVICE, POSITIVE


@click.command(context_settings={"show_default": True})
@click.option(
    "--strategy",
    "strategies",
    metavar="SPEC",
    multiple=True,
    required=True,
    help="The strategy to test, written as for run. It can be repeated.",
)
@click.option(
    "--world-size",
    "world_sizes",
    type=click.IntRange(2, 32),
    metavar="N",
    multiple=True,
    help="The number of ranks. It can be repeated. By default 2, 3, and 4 as two hosts, and also "
    "5 for a strategy that talks only to neighbours.",
)
@click.option(
    "--timeout", type=POSITIVE, default=10, help="Seconds after which a step counts as hung."
)
@click.option("--device", type=DEVICE, default="cpu", help="Where the models are.")
def check(
    strategies: tuple[str, ...], world_sizes: tuple[int, ...], timeout: float, device: str
) -> None:
    """Test a strategy on real ranks: its claims, awkward models and values, groups, and DDP.

    For example: aggbench check --strategy examples/median.py:Median

    The properties cover layouts, ops, unusual parameters, infinity and NaN, resuming from a
    checkpoint, memory growth, two hosts, a subgroup, and training with attach and
    AggregatingOptimizer. Each claim that the strategy declares is tested too. A strategy that
    declares none is told which hold.

    Each property passes, is not applicable, or fails with the smallest example found and a hint.
    The exit status is 1 if any fails. In pytest, aggbench.testing.check runs the same suite.

    All ranks are forked on one machine, so a fault that needs different host names or hash seeds
    goes unseen.
    """
    texts = [spec for text in strategies for spec in specs.expand(text)]
    from aggbench.bench.check.findings import FAILED, NOT_APPLICABLE, NOT_RUN, PASSED
    from aggbench.bench.check.suite import Suite

    with redirect_stdout(sys.stderr):  # Users' files may print as they are imported.
        suites = [
            Suite(text, timeout, device=device, world_size=world_sizes or None) for text in texts
        ]
    failed = False
    for suite in suites:
        click.echo(
            paragraph(f"Checking {suite.recipe} on {', '.join(map(str, suite.sizes))} ranks") + "\n"
        )
        counts = Counter(dict.fromkeys([PASSED, FAILED, NOT_APPLICABLE], 0))
        for finding in suite:
            if finding.status == NOT_RUN:
                counts[f"{NOT_RUN}, since {finding.detail}"] += 1
            else:
                click.echo(finding)
                counts[finding.status] += 1
        tally = ", ".join(f"{count} {status.lower()}" for status, count in counts.items())
        click.echo(f"\n{tally}." + "\n" * (suite is not suites[-1]))
        failed |= counts[FAILED] > 0
    sys.exit(int(failed))
