"""Running cases with progress, saving after each, and printing the result however that ends."""

import shlex
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from aggbench.analysis import formats, results
from aggbench_cli.progress import Progress

Entries = Generator[dict[str, Any], None, None]


def run_and_save(
    kind: str,
    cases: Sequence[object],
    start: Callable[[Callable[[str], None]], Entries],
    output: Path | None,
    style: str,
    **about: Any,
) -> None:
    """`start(on_progress)` gives the cases' entries. Exits with 1 if one failed or was lost."""
    from aggbench.bench import machine

    about |= {"machine_info": machine.machine_info(), "commit_info": machine.commit_info()}
    document = results.new_document(kind, shlex.join(["aggbench", *sys.argv[1:]]), **about)
    file = results.ResultFile(output, document)
    try:
        with Progress(len(cases)) as progress, closing(start(progress.note)) as entries:
            for case in cases:
                progress.begin(str(case))
                if warning := file.add(next(entries)):
                    click.echo(f"Warning: {warning}", err=True)
    finally:
        click.echo(formats.render(document, style), nl=False)
        click.echo(f"Saved {file.saved} of {len(cases)} cases to {file.path}", err=True)
    if file.saved < len(cases) or any(case["status"] == "failed" for case in document["cases"]):
        sys.exit(1)
