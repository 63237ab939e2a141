"""Running cases with progress, saving after each, and printing the result however that ends."""

import hashlib
import json
import shlex
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing, redirect_stdout, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import click

from aggbench.analysis import formats, reader, results
from aggbench.analysis.text import printable
from aggbench.errors import InputError
from aggbench_cli.progress import Progress
from aggbench_cli.rendezvous import joined
from aggbench_cli.signals import termination_as_interrupt

Entries = Generator[dict[str, Any], None, None]


def lists_and_settings(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options that can be repeated, and the others."""
    lists = {key: list(value) for key, value in options.items() if isinstance(value, tuple)}
    # The transport has become a part of the cluster.
    return lists, {key: options[key] for key in options.keys() - {*lists, "transport"}}


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _unfinished(path: Path | None) -> dict[str, Any] | None:
    """The result that is there, if its command was interrupted."""
    with suppress(InputError):
        if path is not None and path.is_file() and "unfinished" in (found := reader.read(path)):
            return found
    return None


def _resume(document: dict[str, Any], earlier: dict[str, Any], path: Path | None) -> None:
    if earlier["unfinished"] != document["unfinished"]:
        raise InputError(
            f"{path} has an unfinished comparison of other runs or data. Resume it with "
            f"{printable(str(earlier.get('command')))}, add --force, or choose another name"
        )
    if earlier.get("machine_info") != document["machine_info"]:
        click.echo(
            f"Warning: {path} was begun on other machines, so its times may not compare", err=True
        )
    click.echo(f"Resuming {path} after {len(earlier['cases'])} cases", err=True)
    document |= {key: earlier[key] for key in ("datetime", "cases") if key in earlier}


def run_and_save(
    kind: str,
    plan: Callable[[Any], Sequence[Any]],
    start: Callable[..., Entries],
    output: Path | None,
    force: bool,
    style: str,
    launches: int = 1,
    resumes: bool = False,
    **about: Any,
) -> None:
    """`start(cases, site, on_progress)` gives the entries of `plan(site)`, once for each launch.

    It may add cases as it goes. If it `resumes`, it is also passed the entries that an interrupted
    run of the same cases has `saved`. Exits with 1 if a case failed or could not be saved.
    """
    from aggbench.launcher import machine

    with joined() as site, termination_as_interrupt(), ExitStack() as files:
        earlier = _unfinished(output) if resumes and site.is_leader and not force else None

        def prepare() -> Sequence[Any]:
            if site.is_leader and not earlier:
                results.check_output(output, force)
            with redirect_stdout(sys.stderr):  # Users' files may print as they are imported.
                return plan(site)

        cases = site.together(prepare)
        site.require_same({f"case {i}": case.fingerprint() for i, case in enumerate(cases, 1)})
        plan_sha256 = _hash([case.identity() for case in cases] + [about]) if resumes else None
        about |= {"machine_info": site.machine_info(), "commit_info": machine.commit_info()}
        document = results.new_document(kind, shlex.join(["aggbench", *sys.argv[1:]]), **about)

        def claim() -> results.ResultFile:
            if resumes:
                document["unfinished"] = plan_sha256
            if earlier:
                _resume(document, earlier, output)
            replaces = force or earlier is not None
            return files.enter_context(closing(results.ResultFile(output, document, replaces)))

        file = site.together(lambda: claim() if site.is_leader else None)
        if resumes:
            start = partial(start, saved=site.from_leader([*document["cases"]]))
        if file is None:
            for _ in start(cases, site, lambda _: None):
                pass
            return
        try:
            progress = Progress(launches * len(cases))
            with progress, closing(start(cases, site, progress.note)) as entries:
                for index, case in chain.from_iterable(enumerate(cases) for _ in range(launches)):
                    progress.begin(str(case), launches * len(cases))
                    entry = next(entries)
                    if index == len(cases) - 1:
                        document.pop("unfinished", None)
                    if warning := file.put(index, entry):
                        click.echo(f"Warning: {warning}", err=True)
        finally:
            click.echo(formats.render(document, style), nl=False)
            saved = f"Saved {file.saved} of {len(cases)} cases to {file.path}"
            click.echo(saved if file.saved else "No case was saved.", err=True)
            if file.saved and "unfinished" in document:
                path = shlex.quote(str(file.path))
                click.echo(f"To resume, run the same command with --output {path}", err=True)
            if file.is_behind and style != "json":
                whole = results.to_json(document)
                click.echo(
                    f"Here is the file that could not be saved:\n{whole}", err=True, nl=False
                )
    if file.is_behind or any(case["status"] == "failed" for case in document["cases"]):
        sys.exit(1)
