"""The task `text`: a small transformer predicts the next byte."""

import hashlib
import sysconfig
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from aggbench.bench.models.gpt import GPT
from aggbench.bench.train.task import Task
from aggbench.errors import InputError

_CONTEXT = 64
_FEWEST_BYTES, _MOST_BYTES = 4096, 2**26
_VALIDATION_WINDOWS = 256


def read(path: Path | None) -> bytes:
    if path is None:
        sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        return b"".join(source.read_bytes() for source in sources)
    try:
        with path.open("rb") as file:
            return file.read(_MOST_BYTES)
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}. For --task text, --data is a text file"
        ) from None


def _loss(scores: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(scores.flatten(0, 1), targets.flatten().long())


def split(windows: Tensor, held_out: int) -> tuple[Tensor, Tensor]:
    """Those to train on, and those to hold out: about so many, and at most a tenth."""
    is_held_out = torch.arange(len(windows)) % max(10, len(windows) // held_out) == 0
    return windows[~is_held_out], windows[is_held_out]


def make(path: Path | None) -> tuple[Task, str]:
    """The task, and a hash of its data. Windows from all through the text are held out."""
    text = read(path)
    if len(text) < _FEWEST_BYTES:
        raise InputError(
            f"{path or 'the standard library'} has {len(text):,} bytes of text: give --data a "
            f"file of at least {_FEWEST_BYTES:,}"
        )
    count = len(text) // (_CONTEXT + 1)
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8)[: count * (_CONTEXT + 1)]
    windows = windows.view(count, -1).int()
    train, validation = (
        TensorDataset(w[:, :-1], w[:, 1:]) for w in split(windows, _VALIDATION_WINDOWS)
    )
    model = GPT(vocabulary=256, context=_CONTEXT, width=96, heads=4, depth=2)
    task = Task(model, train, validation, _loss, partial(torch.optim.AdamW, lr=4e-3), 400, 16)
    return task, hashlib.sha256(text).hexdigest()
