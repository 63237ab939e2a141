"""The calls of a process group that can be written in terms of its others."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from aggbench import torch_private
from aggbench.backend import checks, overloads
from aggbench.backend.base import GroupBase
from aggbench.backend.overloads import DEFAULTS
from aggbench.backend.staging import copy_back
from aggbench.backend.work import Work, joined


@torch_private.never_compiled
class DerivedCalls(GroupBase):
    """Without these, torch would hand the calls straight to gloo, uncounted."""

    _all_to_all: Any
    all_gather_single: Any
    allgather: Any
    reduce_scatter: Any

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = DEFAULTS
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return joined([self.all_gather_single(*pair, opts) for pair in pairs], outputs)

    def allgather_coalesced(
        self, output_lists: list[list[Tensor]], input_list: list[Tensor], opts: Any = DEFAULTS
    ) -> Work:
        pairs = zip(zip(*output_lists, strict=True), input_list, strict=True)
        works = [self.allgather([list(parts)], [mine], opts) for parts, mine in pairs]
        return joined(works, [part for parts in output_lists for part in parts])

    @overloads.also(overloads.all_to_all_single)
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = DEFAULTS,
    ) -> Work:
        work: Work = self._all_to_all(output, input, output_split_sizes, input_split_sizes, opts)
        return work

    def alltoall(
        self, output_tensors: list[Tensor], input_tensors: list[Tensor], opts: Any = DEFAULTS
    ) -> Work:
        sides = output_tensors, input_tensors
        for side in sides:
            checks.one_for_each_rank("all_to_all", side, self._size)
        checks.one_dtype("all_to_all", [*output_tensors, *input_tensors])
        receives, sends = ([tensor.numel() for tensor in side] for side in sides)
        whole = torch.cat([tensor.detach().reshape(-1) for tensor in input_tensors])
        received = whole.new_empty(sum(receives))
        after = partial(copy_back, output_tensors, list(received.split(receives)))
        work: Work = self._all_to_all(received, whole, receives, sends, opts, after, output_tensors)
        return work

    def reduce_scatter_single(
        self, outputTensor: Tensor, inputTensor: Tensor, opts: Any = DEFAULTS
    ) -> Work:
        output, input = outputTensor, inputTensor
        if input.numel() != self._size * output.numel():
            raise ValueError(f"the input must hold {self._size} outputs")
        parts = list(input.detach().reshape(self._size, output.numel()))
        work: Work = self.reduce_scatter([output], [parts], opts)
        return work

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = DEFAULTS
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return joined([self.reduce_scatter_single(*pair, opts) for pair in pairs], outputs)

    # The names that older versions of torch call.
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    alltoall_base = all_to_all_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
