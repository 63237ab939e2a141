"""The calls of a process group that can be written in terms of its others."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import torch_private
from aggbench.backend.staging import copy_back
from aggbench.backend.work import Work, joined


@torch_private.never_compiled
class DerivedCalls(dist.ProcessGroup):
    """Without these, torch would hand the calls straight to gloo, uncounted."""

    all_gather_single: Any
    all_to_all_single: Any
    allgather: Any
    reduce_scatter: Any

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return joined([self.all_gather_single(*pair, opts) for pair in pairs], outputs)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        pairs = zip(zip(*outputs, strict=True), inputs, strict=True)
        works = [self.allgather([list(parts)], [mine], opts) for parts, mine in pairs]
        return joined(works, [part for parts in outputs for part in parts])

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        receives, sends = ([tensor.numel() for tensor in side] for side in (outputs, inputs))
        whole = torch.cat([tensor.detach().reshape(-1) for tensor in inputs])
        received = outputs[0].new_empty(sum(receives))
        after = partial(copy_back, outputs, list(received.split(receives)))
        work = self.all_to_all_single(received, whole, receives, sends, opts, after)
        return Work(work, outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self.reduce_scatter(
            [output], [list(input.reshape(self.size(), output.numel()))], opts
        )

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return joined([self.reduce_scatter_single(*pair, opts) for pair in pairs], outputs)

    # The names that older versions of torch call.
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
