"""A model of your own: a function that returns the module, and its loss on a seeded batch.

aggbench run --model examples/own_model.py:tagger --strategy topk --strategy powersgd:rank=4
"""

import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5000, 128)
        self.read = nn.LSTM(128, 256, batch_first=True)
        self.tag = nn.Linear(256, 20)

    def forward(self, words):
        return self.tag(self.read(self.embed(words))[0])


def loss(module, seed):
    words = torch.randint(5000, (8, 32), generator=torch.Generator().manual_seed(seed))
    return nn.functional.cross_entropy(module(words).flatten(0, 1), words.flatten() % 20)


def tagger():
    return Tagger(), loss
