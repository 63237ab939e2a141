"""Codes of 1 to 4 bits that say in which bin each element lies, and stand for a table's values.

Each 64 elements take a 64-bit word for each bit of their codes, with the highest bit's first.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from aggbench.kernels import blocks, simd
from aggbench.kernels.simd import Value

WORD = 64


def code_bytes(size: int, bits: int) -> int:
    return blocks.count(size, WORD) * 8 * bits


def _shifts(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.uint8, device=like.device)


def pack(codes: Tensor, bits: int) -> Tensor:
    """The bytes of a flat tensor of uint8 codes."""
    planes = blocks.rows(codes, WORD)[:, None] >> _shifts(bits, codes).flip(0)[:, None] & 1
    return (planes.view(-1, 8) << _shifts(8, codes)).sum(1, dtype=torch.uint8)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """The codes, up to a multiple of 64."""
    planes = (packed[:, None] >> _shifts(8, packed) & 1).view(-1, bits, WORD)
    return (planes << _shifts(bits, packed).flip(0)[:, None]).sum(1, dtype=torch.uint8).view(-1)


def _pick(table: Sequence[Value], masks: Sequence[Value]) -> Value:
    """In each lane, the entry whose index has those bits, from the highest down."""
    if not masks:
        return table[0]
    half = len(table) // 2
    return masks[0].select(_pick(table[half:], masks[1:]), _pick(table[:half], masks[1:]))


@simd.unrolled
def encode_word(codes_at: Value, values_at: Value, edges_at: Value, bits: Value) -> None:
    """Find the bins of 64 values by binary search among 2^bits − 1 rising edges."""
    for count in range(1, 5):
        with bits.if_equal(count):
            edges = [(edges_at + 4 * i).load_float() for i in range(2**count - 1)]
            for quarter in range(4):
                values, masks = (values_at + simd.BYTES * quarter).load(), list[Value]()
                for plane in range(count):
                    step = 2 ** (count - plane)
                    masks.append(values > _pick(edges[step // 2 - 1 :: step], masks))
                    (codes_at + (8 * plane + 2 * quarter)).store(masks[-1])


@simd.unrolled
def decode_word(values_at: Value, codes_at: Value, table_at: Value, bits: Value) -> None:
    """Write the table's entries for 64 codes."""
    for count in range(1, 5):
        with bits.if_equal(count):
            table = [(table_at + 4 * i).load_float() for i in range(2**count)]
            for quarter in range(4):
                masks = [(codes_at + (8 * i + 2 * quarter)).load_mask() for i in range(count)]
                (values_at + simd.BYTES * quarter).store(_pick(table, masks))
