"""Keeping a recording's file up to date, from a thread, so that no step waits for the disk."""

import itertools
import os
import shlex
import sys
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from aggbench.analysis import results
from aggbench.errors import InputError
from aggbench.launcher import machine

_EVERY_S = 2


def claim(path: Path) -> results.ResultFile:
    """A new file: the path, or if that exists the first of `run-2.json`, `run-3.json` and so on."""
    if path.is_dir() or not path.name:
        raise InputError(f"{path} is a folder: pass record a file, such as {path / 'run.json'}")
    about = {"machine_info": machine.machine_info(), "commit_info": machine.commit_info()}
    document = results.new_document("record", shlex.join(["python", *sys.argv]), **about)
    for number in itertools.count(1):
        name = path if number == 1 else path.with_stem(f"{path.stem}-{number}")
        try:
            if not os.path.lexists(name):
                return results.ResultFile(name, document, force=False)
        except InputError as error:
            if not os.path.lexists(name):  # Or else another job has just taken it.
                cause = str(error).partition(". Pass")[0]
                raise InputError(f"{cause}. Pass record another path") from None
    raise AssertionError


class Writer:
    """`case` gives the result so far, or None if there is no news."""

    def __init__(self, file: results.ResultFile, case: Callable[[], dict[str, Any] | None]) -> None:
        self.file, self._case, self._has_warned = file, case, False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="aggbench-record", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._closing.wait(_EVERY_S):
            self.write(self._case())

    def write(self, case: dict[str, Any] | None) -> None:
        if case is not None and (problem := self.file.put(0, case)) and not self._has_warned:
            self._has_warned = True
            warnings.warn(problem, stacklevel=1)

    def stop(self) -> None:
        self._closing.set()
        self._thread.join()
