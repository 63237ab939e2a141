"""The command line. Commands import torch only once their options have been read."""

import atexit
import os
import sys
import threading
from contextlib import suppress
from typing import Any

import click

from aggbench import __version__
from aggbench.analysis.text import printable
from aggbench.errors import STORE_THREAD, InputError, LostError
from aggbench_cli.check import check
from aggbench_cli.compare import compare
from aggbench_cli.listing import listing
from aggbench_cli.predict import predict
from aggbench_cli.probe import probe
from aggbench_cli.report import report
from aggbench_cli.run import run
from aggbench_cli.train import train


class _BadInput(click.ClickException):
    exit_code = 2


def _exit_past_stuck_threads(status: object) -> None:
    """A thread that returns from torch while Python shuts down aborts the process."""
    if any(thread.name == STORE_THREAD for thread in threading.enumerate()):
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        os._exit(status if isinstance(status, int) else 1)


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().main(*args, **kwargs)
        except SystemExit as end:
            _exit_past_stuck_threads(end.code)
            raise

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            raise _BadInput("\n".join(map(printable, str(error).splitlines()))) from None
        except LostError as error:
            raise click.ClickException(printable(str(error))) from None
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(130)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="aggbench")
def main() -> None:
    """Measure and check strategies for aggregating PyTorch gradients and weights.

    Exit status: 0 if all is well, 1 if a case or a check failed or a gate tripped, 2 for bad
    usage or input.
    """


for command in (run, listing, check, train, compare, predict, probe, report):
    main.add_command(command)
