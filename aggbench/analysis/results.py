"""Writing result files."""

import hashlib
import itertools
import json
import os
import tempfile
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from aggbench.errors import InputError
from aggbench.files import replace_whole
from aggbench.network import LOCAL, Cluster

SCHEMA_VERSION = 1

#: Every case has these keys, and each is null where it was not measured.
MEASURED_KEYS = (
    "samples_s",
    "median_s",
    "launches",
    "sample_steps",
    "compute_s",
    "decode_s",
    "pipelined_s",
    "comm_s",
    "operations",
    "send_rounds",
    "payload_bytes",
    "wire_bytes",
    "host_link_bytes",
    "trace",
    "unseen",
    "copy_s",
    "relative_error",
    "accumulated_error",
    "disagreement",
    "peak_memory_bytes",
    "peak_device_memory_bytes",
    "period",
    "delay",
    "deferred_bytes",
    "deferred_steps",
    "warning",
    "claims",
    "consensus",
)


def cluster_keys(cluster: Cluster | None) -> dict[str, Any]:
    """The keys of the result file that say what was emulated."""
    if cluster is None:
        return {"link": LOCAL, "cluster": None, "transport": None}
    return {"link": cluster.name, "cluster": cluster.to_json(), "transport": cluster.transport}


def new_document(kind: str, command: str, **about: Any) -> dict[str, Any]:
    now = datetime.now().astimezone().isoformat(timespec="seconds")
    head = {"schema_version": SCHEMA_VERSION, "kind": kind, "datetime": now}
    return head | about | {"command": command, "cases": []}


def to_json(document: dict[str, Any]) -> str:
    """One line for each key of a case, which keeps a file short and its differences legible."""

    def lines(mapping: dict[str, Any], indent: str) -> str:
        items = (
            f"{indent}{json.dumps(k)}: {json.dumps(v, allow_nan=False)}" for k, v in mapping.items()
        )
        return ",\n".join(items)

    head = lines({key: value for key, value in document.items() if key != "cases"}, "  ")
    cases = ",\n".join(f"    {{\n{lines(case, ' ' * 6)}\n    }}" for case in document["cases"])
    return f'{{\n{head},\n  "cases": [\n{cases}\n  ]\n}}\n'


def check_output(path: Path | None, force: bool) -> None:
    """Refuse a place that would lose the results, or an earlier run's."""
    if path is not None and os.path.lexists(path):
        if not path.is_file():
            raise InputError(f"--output {path} is not a regular file: name a file to write")
        if not force:
            raise _taken(path)


def _taken(path: Path) -> InputError:
    return InputError(f"{path} exists: add --force to replace it, or choose another name")


def _digest(path: Path) -> bytes | None:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
    return None


def _create(path: Path) -> bool:
    """Whether this call made the file. Of several processes, only one does."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class ResultFile:
    """A file that is always whole. With no path, it gets a new name under `results/`.

    A new name is claimed at once, by a result with no case, so that another run is refused it.
    """

    def __init__(self, path: Path | None, document: dict[str, Any], force: bool = True) -> None:
        self.document = document
        self.saved, self.is_behind = 0, False
        self.path = path or Path("results")
        self._known: bytes | None = None  # The digest of what the file should hold.
        self._placeholder: tuple[Path, bytes | None] | None = None
        try:
            if path is None:
                self.path = self._new_name(Path("results"))
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if path is None or _create(path):
                self._write()
                self._placeholder = self.path, self._known
            elif force:
                # An earlier run's file is not replaced until there is something to put in it.
                tempfile.TemporaryFile(dir=self.path.resolve().parent).close()
                self._known = _digest(self.path)
            else:
                raise _taken(path)
        except OSError as error:
            raise InputError(
                f"cannot write to {self.path}: {error.strerror}. Pass another --output"
            ) from None

    def _new_name(self, folder: Path) -> Path:
        folder.mkdir(exist_ok=True)
        stem = f"{self.document['kind']}-{datetime.now():%Y%m%d-%H%M%S}"
        for number in itertools.count(1):
            path = folder / f"{stem}{f'-{number}' if number > 1 else ''}.json"
            if _create(path):
                return path
        raise AssertionError

    def _write(self) -> None:
        self.is_behind = True
        content = to_json(self.document).encode()
        replace_whole(self.path, content)
        self._known = hashlib.sha256(content).digest()
        self.saved, self.is_behind = len(self.document["cases"]), False

    def put(self, index: int, case: dict[str, Any]) -> str | None:
        """Save a new case or a newer entry. If that fails, try elsewhere and return a warning."""
        self.document["cases"][index : index + 1] = [case]
        return self.save()

    def save(self) -> str | None:
        """Save the document as it now is, likewise."""
        warning = None
        try:
            if _digest(self.path) not in (None, self._known):
                taken, self.path = self.path, self._new_name(self.path.parent)
                self._known = _digest(self.path)
                warning = f"something else has written {taken}. The results go to {self.path}"
            self._write()
        except OSError as error:
            problem, wanted = f"cannot write to {self.path}: {error.strerror}", self.path
            try:
                self.path = self._new_name(Path(tempfile.gettempdir()))
                self._write()
            except OSError:
                if self.path != wanted:
                    self.path.unlink(missing_ok=True)
                self.path = wanted
                return f"{problem}. Free some space: the next case tries again"
            return f"{problem}. The results go to {self.path} instead"
        return warning

    def close(self) -> None:
        """Give up the name if no case was saved under it."""
        if self._placeholder is not None and _digest(self._placeholder[0]) == self._placeholder[1]:
            with suppress(OSError):
                self._placeholder[0].unlink()
