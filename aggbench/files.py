"""The files that users point to: reading text and Python code, and writing results."""

import importlib
import importlib.util
import json
import os
import sys
import zlib
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from aggbench.errors import InputError, choose, summarize


def read_text(path: Path, limit_bytes: int) -> str:
    """A text file, in whichever encoding an editor or a spreadsheet saved it."""
    try:
        with path.open("rb") as file:
            is_huge = os.fstat(file.fileno()).st_size > limit_bytes
            data = b"" if is_huge else file.read(limit_bytes + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"cannot read {path}: {reason}. Check the path") from None
    if is_huge or len(data) > limit_bytes:
        raise InputError(
            f"{path} is larger than {limit_bytes:,} bytes: check that it is the right file"
        )
    return data.decode(json.detect_encoding(data), errors="replace")


def replace_whole(path: Path, content: bytes) -> None:
    """Whatever happens, the file has either its old content or the new."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        if draft.exists():
            draft.unlink()


def load(place: str) -> Any:
    """The object at `file.py:name` or `package.module:name`."""
    source, _, name = place.rpartition(":")
    try:
        module = _import_file(source) if source.endswith(".py") else _import_module(source)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot import {source}: {summarize(error)}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [
            k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        meant = choose(f"name in {source}", name, own)
        raise InputError(f"{source} has no {name!r}. Did you mean {meant!r}?") from None


def _import_module(name: str) -> ModuleType:
    # The `aggbench` script, unlike `python -m`, does not look in the working directory.
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(source: str) -> ModuleType:
    path = Path(source).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"there is no file {source}: give its path from {Path.cwd()}")
    name = f"{path.stem}_{zlib.crc32(bytes(path)):08x}".replace(".", "_")
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # The file may import its neighbours.
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
