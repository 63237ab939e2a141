"""A transformer of 1.3 billion parameters, which `--sample` measures without ever allocating it.

aggbench run --model examples/large_model.py:transformer --sample 0.05
"""

from torch import nn


def transformer():
    layers = [nn.TransformerEncoderLayer(2048, 16, 8192) for _ in range(24)]
    return nn.Sequential(nn.Embedding(50257, 2048), *layers)
