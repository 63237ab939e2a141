"""A decoder-only transformer with GPT-2's layout."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_VOCABULARY = 50257


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.think = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attend(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(mixed.transpose(1, 2).flatten(2))
        return x + self.think(x)


class GPT(nn.Module):
    """The output layer shares the token embedding."""

    def __init__(self, vocabulary: int, context: int, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(vocabulary, width).uniform_(-0.035, 0.035))
        self.positions = nn.Parameter(torch.empty(context, width).uniform_(-0.017, 0.017))
        self.blocks = nn.Sequential(*(_Block(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        x = nn.functional.embedding(tokens, self.tokens) + self.positions[: tokens.shape[1]]
        return self.norm(self.blocks(x)) @ self.tokens.T


def _loss(model: nn.Module, seed: int) -> Tensor:
    # Token frequencies follow Zipf's law, as in text.
    frequencies = 1 / torch.arange(1, _VOCABULARY + 1)
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.multinomial(frequencies, 129, replacement=True, generator=generator)
    return nn.functional.cross_entropy(model(tokens[None, :-1])[0], tokens[1:])


def gpt_small() -> tuple[nn.Module, Callable[[nn.Module, int], Tensor]]:
    return GPT(_VOCABULARY, context=1024, width=768, heads=12, depth=12), _loss
