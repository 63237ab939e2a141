"""Balanced assignment of samples to prototypes."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import comm
from aggbench.backend import routes
from aggbench.errors import InputError, number_in, whole_number


def _peak_and_mass(logs: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Σ exp(logs) = mass · exp(peak). Kept apart, since a large peak would swallow log(mass)."""
    peak = logs.amax(dim, keepdim=True).clamp(min=torch.finfo(logs.dtype).min)
    return peak, (logs - peak).exp_().sum(dim, keepdim=True)


def _over_ranks(logs: Tensor, group: dist.ProcessGroup | None) -> tuple[Tensor, Tensor]:
    """Each prototype's peak and mass, over the samples of all ranks."""
    peak, mass = _peak_and_mass(
        logs if len(logs) else logs.new_full((1, logs.shape[1]), -math.inf), 0
    )
    if comm.world_size(group=group) == 1:
        return peak, mass
    mine = torch.cat([peak, mass]).view(-1).to(routes.device_for(logs.device, group), torch.float64)
    peaks, masses = routes.gather_rows(mine, group).to(logs).chunk(2, dim=1)
    peak = peaks.amax(0, keepdim=True)
    return peak, (masses * (peaks - peak).exp()).sum(0, keepdim=True)


def _normalize(logs: Tensor, peak: Tensor, mass: Tensor) -> None:
    # A mass is at least 1, unless all that it sums is zero and must stay so.
    logs.sub_(peak).sub_(mass.clamp(min=1).log())


@torch.no_grad()
def sinkhorn(
    scores: Tensor,
    epsilon: float = 0.05,
    iterations: int = 3,
    hard: bool = False,
    *,
    dtype: torch.dtype | None = None,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Assign each sample to prototypes, so that all ranks' samples use the prototypes equally.

    **Pass raw scores, with samples as rows.** They are exponentiated here, whereas other versions
    take `exp(scores / epsilon).T`.

        Q = exp(scores / epsilon)
        repeat: scale each column to the same sum over all ranks, then each row to a sum of 1

    It works on logarithms, so no score overflows. A score of −inf forbids that pair, and a sample
    with no other score is spread evenly. A NaN makes every rank's result NaN. This is the
    assignment of SwAV ([Caron et al., 2020](https://arxiv.org/abs/2006.09882)).

    Args:
        scores: (samples, prototypes). The number of samples may differ by rank, and be zero.
        epsilon: the temperature. A lower one gives sharper assignments.
        iterations: how often the columns and rows are scaled.
        hard: give each sample wholly to its best prototype.
        dtype: of the arithmetic and the result: `torch.float32`, or `torch.float64`, which is the
            default only for float64 scores.
        group: the process group, or `None` for the default one.

    Returns:
        This rank's shares, shaped like `scores`. Each row sums to 1.

    Examples:
        Both samples prefer the first prototype, and the one that cares less gives way.

        >>> import torch
        >>> from aggbench.stats import sinkhorn
        >>> sinkhorn(torch.tensor([[0.9, 0.1], [0.6, 0.5]]), hard=True)
        tensor([[1., 0.],
                [0., 1.]])
    """
    if not isinstance(scores, Tensor) or scores.dim() != 2 or not scores.shape[1]:
        raise InputError("scores must be a tensor of shape (samples, prototypes)")
    epsilon = number_in("epsilon", epsilon, "(0, inf)")
    dtype = dtype or torch.promote_types(scores.dtype, torch.float32)
    if dtype not in (torch.float32, torch.float64):
        raise InputError(f"dtype must be torch.float32 or torch.float64, not {dtype!r}")
    largest = torch.finfo(dtype).max / 4
    logs = (scores.to(dtype) / epsilon).clamp_(-largest, largest)
    logs.masked_fill_(scores == -math.inf, -math.inf)
    for _ in range(whole_number("iterations", iterations, 1)):
        _normalize(logs, *_over_ranks(logs, group))
        _normalize(logs, *_peak_and_mass(logs, 1))
    shares = logs.masked_fill_(logs.isneginf().all(1, keepdim=True), 0).softmax(1)
    if not hard:
        return shares
    # Times zero rather than new zeros, so that a NaN stays.
    return (shares * 0).scatter_add_(1, shares.argmax(1, keepdim=True), torch.ones_like(shares))
