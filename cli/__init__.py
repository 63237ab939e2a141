"""The command line. Commands import torch only once their options have been read."""

import signal
import sys
import warnings
from typing import Any

try:
    import click

    from aggbench import __version__
    from aggbench.analysis.text import printable
    from aggbench.errors import InputError, LostError
    from aggbench_cli.advise import advise
    from aggbench_cli.check import check
    from aggbench_cli.compare import compare
    from aggbench_cli.listing import listing
    from aggbench_cli.predict import predict
    from aggbench_cli.probe import probe
    from aggbench_cli.report import report
    from aggbench_cli.run import run
    from aggbench_cli.signals import Terminated, interruptible_imports
    from aggbench_cli.train import train
except KeyboardInterrupt:
    sys.exit(128 + signal.SIGINT)


class _BadInput(click.ClickException):
    exit_code = 2


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    click.echo("\n".join(map(printable, f"Warning: {message}".splitlines())), err=True)


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().main(*args, **kwargs)
        except SystemExit as end:
            if supervisor := sys.modules.get(
                "aggbench.launcher.supervisor"
            ):  # To import it takes torch.
                supervisor.exit_past_stuck_threads(end.code if isinstance(end.code, int) else 1)
            raise

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with interruptible_imports(), warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except InputError as error:
            raise _BadInput("\n".join(map(printable, str(error).splitlines()))) from None
        except LostError as error:
            raise click.ClickException(printable(str(error))) from None
        except KeyboardInterrupt as interrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(
                128 + (interrupt.number if isinstance(interrupt, Terminated) else signal.SIGINT)
            )


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="aggbench")
def main() -> None:
    """Measure and check strategies for aggregating PyTorch gradients and weights.

    Exit status: 0 if all is well, 1 if a case or a check failed, a gate tripped or a host was
    lost, 2 for bad usage or input, 130 if interrupted, 143 if terminated.
    """


for command in (advise, run, listing, check, train, compare, predict, probe, report):
    main.add_command(command)
