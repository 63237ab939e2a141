"""A reduce-scatter of compressed shards, which takes the place of FSDP2's own."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.codecs.base import Codec, CodecState
from aggbench.codecs.quantized import Half, Quantizer
from aggbench.kernels import flags

# After each message, the float32 that its sender divided by. It is NaN if the data was not finite.
_FACTOR_BYTES = 4


def suits(codec: Codec) -> bool:
    """Whether a codec can encode any stretch of a tensor on its own."""
    return isinstance(codec, Half | Quantizer) and codec._is_fused


def reduce_scatter(
    output: Tensor, data: Tensor, codec: Codec, state: CodecState, group: dist.ProcessGroup
) -> Tensor:
    """Return the ranks' sum of this rank's shard of `data`, in float32 or wider.

    Each other rank's shard is encoded once, and this rank's own is not. If any rank's data is not
    finite, all get NaN. `data` may be changed, and the result may be in `output`'s memory.
    """
    rank, wide = group.rank(), torch.promote_types(data.dtype, torch.float32)
    shards = data.view(group.size(), -1).to(wide)
    total = (output if output.dtype == wide else torch.empty_like(shards[0])).copy_(shards[rank])
    shrinks = isinstance(codec, Half) and codec.dtype == torch.float16
    factor = _factor(shards, torch.finfo(torch.float16).max if shrinks else math.inf)
    flags.fill_unless(flags.of(factor.isfinite()), shards, 0)
    if shrinks:
        shards /= factor.nan_to_num(1)

    messages = {
        owner: codec.encode(shard, state._inner(str(owner), shard.shape))[0]
        for owner, shard in enumerate(shards)
        if owner != rank
    }
    like = next(iter(messages.values()))
    end = -(-like.nbytes // _FACTOR_BYTES) * _FACTOR_BYTES
    sent = like.new_zeros(len(shards), end + _FACTOR_BYTES, dtype=torch.uint8)
    for owner, message in messages.items():
        sent[owner, : like.nbytes] = message.view(torch.uint8)
    sent.view(torch.float32)[:, -1] = factor
    dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)

    factors = received.view(torch.float32)[:, -1]
    for sender in messages:
        theirs = (received[sender, : like.nbytes].view(like.dtype),)
        if shrinks:
            total.addcmul_(theirs[0], factors[sender])
        else:
            codec.decode_and_add(theirs, total)
    return flags.fill_unless(flags.of(factors.isfinite().all()), total, math.nan)


def _factor(data: Tensor, limit: float) -> Tensor:
    """The least power of two, from 1 up, that brings the data within a limit."""
    largest = torch.stack(data.aminmax()).abs().amax()
    factor = (largest / limit).log2().ceil().clamp(min=0).exp2()
    return torch.where(largest.isfinite(), factor, math.nan)
