"""The task `images`: a small CNN on files in the IDX format of MNIST and its kin."""

import gzip
import hashlib
import math
import struct
import zlib
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from aggbench.bench.train.task import Task
from aggbench.errors import InputError

_MOST_BYTES = 2**31


def _find(folder: Path, splits: tuple[str, ...], kind: str) -> Path:
    files = [
        path for path in sorted(folder.iterdir()) if path.is_file() and "idx" in path.name.lower()
    ]
    found = [
        path
        for path in files
        if any(f"{split}-{kind}" in path.name.lower().replace("_", "-") for split in splits)
    ]
    if not found:
        example = f"{splits[0]}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
        raise InputError(f"{folder} has no file like {example}, gzipped or not: check --data")
    if len({path.name.removesuffix(".gz") for path in found}) > 1:
        raise InputError(
            f"{folder} has both {found[0].name} and {found[-1].name}: keep one data set in it"
        )
    return found[0]


def _read(path: Path, dimensions: int) -> Tensor:
    damaged = f"{path} is damaged or not an IDX file of bytes in {dimensions} dimensions"
    try:
        with path.open("rb") as probe:
            zipped = probe.read(2) == b"\x1f\x8b"
        with gzip.open(path) if zipped else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
            size = math.prod(shape)
            if magic != 0x800 + dimensions or not 0 < size < _MOST_BYTES:
                raise InputError(f"{damaged} (its header is wrong): fetch it again")
            data = file.read(size + 1)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise InputError(f"{damaged} ({error}): fetch it again") from None
    if len(data) != size:
        raise InputError(
            f"{damaged} (it does not have the {size:,} bytes that its header gives): fetch it again"
        )
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).view(shape)


def _split(folder: Path, splits: tuple[str, ...]) -> tuple[Tensor, Tensor]:
    paths = _find(folder, splits, "images"), _find(folder, splits, "labels")
    images, labels = _read(paths[0], 3), _read(paths[1], 1)
    if len(images) != len(labels):
        raise InputError(
            f"{paths[0]} has {len(images):,} images and {paths[1].name} {len(labels):,} labels: "
            "use files that belong together"
        )
    return images, labels


class _CNN(nn.Sequential):
    def __init__(self, height: int, width: int, classes: int) -> None:
        super().__init__(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * (height // 4) * (width // 4), 128), nn.ReLU()),
            nn.Linear(128, classes),
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = super().forward(images[:, None] / 80 - 1)
        return scores


def make(folder: Path | None) -> tuple[Task, str]:
    """The task, and a hash of its data. The test split is the held-out one."""
    if folder is None or not folder.is_dir():
        given = "" if folder is None else f"{folder} is not a folder. "
        raise InputError(
            f"{given}--task images needs --data, a folder of IDX files such as Fashion-MNIST's"
        )
    splits = _split(folder, ("train",)), _split(folder, ("t10k", "test"))
    sizes = {tuple(images.shape[1:]) for images, _ in splits}
    if len(sizes) > 1 or min(min(sizes)) < 4:
        raise InputError(
            f"the images in {folder} have the sizes {sorted(sizes)}: use one size, of at least 4 "
            "× 4"
        )
    digest = hashlib.sha256(b"".join(t.numpy().tobytes() for split in splits for t in split))
    height, width = sizes.pop()
    model = _CNN(height, width, 1 + max(int(labels.max()) for _, labels in splits))
    train, validation = (TensorDataset(images, labels.long()) for images, labels in splits)
    optimizer = partial(torch.optim.SGD, lr=0.05, momentum=0.9)
    return Task(
        model, train, validation, nn.functional.cross_entropy, optimizer, 1000, 64
    ), digest.hexdigest()
