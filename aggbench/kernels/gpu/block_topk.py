"""The largest magnitudes of each block. A program finds the k-th bit by bit, in its registers."""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from aggbench.kernels import block_topk
from aggbench.kernels.block_topk import Run
from aggbench.kernels.gpu.primitives import magnitudes


@triton.jit
def _choose(data, table, values, places, CLEAR: tl.constexpr, BLOCK: tl.constexpr):
    row, within = table + 4 * tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    block, mask, k = data + tl.load(row) + within, within < tl.load(row + 2), tl.load(row + 3)
    given = tl.load(block, mask=mask, other=0.0)
    sizes, limit = tl.where(mask, magnitudes(given), -1), tl.full([], 0, tl.int32)
    for shift in range(31):
        guess = limit | (0x40000000 >> shift)
        limit = tl.where(tl.sum((sizes >= guess).to(tl.int32)) >= k, guess, limit)
    above, tied = sizes > limit, sizes == limit
    chosen = above | (tied & (tl.cumsum(tied.to(tl.int32), 0) <= k - tl.sum(above.to(tl.int32))))
    slots = tl.load(row + 1) + tl.cumsum(chosen.to(tl.int32), 0) - 1
    tl.store(values + slots, given, mask=chosen)
    tl.store(places + slots, within, mask=chosen)
    if CLEAR:
        tl.store(block, 0.0, mask=chosen)


@lru_cache(1024)
def _table(runs: tuple[Run, ...], device: torch.device) -> Tensor:
    return torch.tensor(block_topk.table(runs), device=device)


def choose(data: Tensor, runs: tuple[Run, ...], clear: bool) -> tuple[Tensor, Tensor]:
    values, table = data.new_empty(block_topk.count(runs)), _table(runs, data.device)
    places = torch.empty_like(values, dtype=torch.int32)
    block = triton.next_power_of_2(max(128, *(run.length for run in runs)))
    _choose[len(table),](data, table, values, places, clear, block, num_warps=8)
    return values, places
