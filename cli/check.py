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
    help="As for run. It can be repeated.",
)
@click.option(
    "--timeout", type=POSITIVE, default=10, help="Seconds after which a step counts as hung."
)
@click.option("--device", type=DEVICE, default="cpu", help="Where the models are.")
def check(strategies: tuple[str, ...], timeout: float, device: str) -> None:
    """Test a strategy on real ranks: awkward models and values, resuming, and its claims."""
    texts = [spec for text in strategies for spec in specs.expand(text)]
    from aggbench.bench.check.suite import FAILED, NOT_APPLICABLE, NOT_RUN, PASSED, Suite

    with redirect_stdout(sys.stderr):  # Users' files may print as they are imported.
        suites = [Suite(text, timeout, device=device) for text in texts]
    failed = False
    for suite in suites:
        click.echo(
            paragraph(f"Checking {suite.recipe} on {', '.join(map(str, suite.sizes))} ranks") + "\n"
        )
        counts = Counter(dict.fromkeys([PASSED, FAILED, NOT_APPLICABLE], 0))
        for finding in suite:
            if finding.detail.startswith(NOT_RUN):
                counts[finding.detail] += 1
            else:
                click.echo(finding)
                counts[finding.status] += 1
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        click.echo(f"\n{tally}." + "\n" * (suite is not suites[-1]))
        failed |= counts[FAILED] > 0
    sys.exit(int(failed))
