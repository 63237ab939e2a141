"""A compressor written as a Codec: the elements that stand out, however many those are.

aggbench check --strategy examples/outliers.py:Outliers
aggbench run --strategy 'examples/outliers.py:Outliers:factor=[2,4]' --model mlp
"""

import torch

from aggbench import Codec


class Outliers(Codec):
    def __init__(self, factor=3.0):
        self.factor = factor

    def encode(self, data, state):
        flat = data.flatten()
        sizes = flat.abs()
        limit = torch.minimum(self.factor * sizes.mean(), sizes.max())  # The largest always goes.
        indices = ((sizes >= limit) & (sizes > 0)).nonzero().flatten()
        return flat[indices], indices.int()

    def decode(self, message, like):
        values, indices = message
        return like.new_zeros(like.numel()).index_add_(0, indices, values).view(like.shape)
