"""Running cases with progress, saving after each, and printing the result however that ends."""

import shlex
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing, redirect_stdout
from pathlib import Path
from typing import Any

import click

from aggbench.analysis import formats, results
from aggbench_cli.progress import Progress
from aggbench_cli.rendezvous import joined
from aggbench_cli.signals import termination_as_interrupt

Entries = Generator[dict[str, Any], None, None]


def lists_and_settings(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options that can be repeated, and the others."""
    lists = {key: list(value) for key, value in options.items() if isinstance(value, tuple)}
    # The transport has become a part of the cluster.
    return lists, {key: options[key] for key in options.keys() - {*lists, "transport"}}


def run_and_save(
    kind: str,
    plan: Callable[[Any], Sequence[Any]],
    start: Callable[[Any, Any, Callable[[str], None]], Entries],
    output: Path | None,
    force: bool,
    style: str,
    launches: int = 1,
    **about: Any,
) -> None:
    """`start(cases, site, on_progress)` gives the entries of `plan(site)`, once for each launch.

    Exits with 1 if a case failed or could not be saved.
    """
    from aggbench.launcher import machine

    with joined() as site, termination_as_interrupt(), ExitStack() as files:

        def prepare() -> Sequence[Any]:
            if site.is_leader:
                results.check_output(output, force)
            with redirect_stdout(sys.stderr):  # Users' files may print as they are imported.
                return plan(site)

        cases = site.together(prepare)
        site.require_same({f"case {i}": case.fingerprint() for i, case in enumerate(cases, 1)})
        about |= {"machine_info": site.machine_info(), "commit_info": machine.commit_info()}
        document = results.new_document(kind, shlex.join(["aggbench", *sys.argv[1:]]), **about)

        def claim() -> results.ResultFile:
            return files.enter_context(closing(results.ResultFile(output, document, force)))

        file = site.together(lambda: claim() if site.is_leader else None)
        if file is None:
            for _ in start(cases, site, lambda _: None):
                pass
            return
        try:
            progress = Progress(launches * len(cases))
            with progress, closing(start(cases, site, progress.note)) as entries:
                for index, case in [*enumerate(cases)] * launches:
                    progress.begin(str(case))
                    if warning := file.put(index, next(entries)):
                        click.echo(f"Warning: {warning}", err=True)
        finally:
            click.echo(formats.render(document, style), nl=False)
            saved = f"Saved {file.saved} of {len(cases)} cases to {file.path}"
            click.echo(saved if file.saved else "No case was saved.", err=True)
            if file.is_behind and style != "json":
                whole = results.to_json(document)
                click.echo(
                    f"Here is the file that could not be saved:\n{whole}", err=True, nl=False
                )
    if file.is_behind or any(case["status"] == "failed" for case in document["cases"]):
        sys.exit(1)
