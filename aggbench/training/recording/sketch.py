"""A few numbers that stand for a model's tensors, in sums and in distances.

The tensors are laid end to end and cut into rows, and the rows are added with random signs. That is
linear, so the ranks' sketches add up to the sketch of their sum, and it keeps a squared norm in
expectation. It is exact for tensors that fit in one row.
"""

import torch
from torch import Tensor

#: A prime, so that a matrix's rows do not fall on each other.
WIDTH = 16_381
_ROWS_AT_ONCE = 64  # Which bounds the copy that widens 16-bit values.
_SIGNS = 65_537


class Sketch:
    """Sketches with one seed can be added and subtracted, if they were given the same shapes."""

    def __init__(self, seed: int, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(seed)
        bits = torch.randint(2, (_SIGNS,), generator=generator, device="cpu", dtype=torch.float32)
        self._signs = bits.mul_(2).sub_(1).to(device)
        self.values = torch.zeros(WIDTH, dtype=torch.float32, device=device)

    def add(self, tensor: Tensor, position: int) -> None:
        """Add a tensor that has so many elements before it."""
        rest = tensor.detach().reshape(-1)
        with torch.autocast(self.values.device.type, enabled=False):
            while len(rest):
                row, column = divmod(position, WIDTH)
                signs = self._signs[row % _SIGNS :][:_ROWS_AT_ONCE]
                width = min(len(rest), WIDTH - column)
                rows = min(len(signs), len(rest) // WIDTH) if width == WIDTH else 1
                block = rest[: rows * width].to(self.values).view(rows, width)
                self.values[column : column + width].addmv_(block.T, signs[:rows])
                rest, position = rest[rows * width :], position + rows * width
