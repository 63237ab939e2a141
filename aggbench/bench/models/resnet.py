"""ResNets, after He et al., "Deep Residual Learning for Image Recognition", 2015."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_CLASSES = 1000


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            steps = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        else:
            steps = [(inputs, width, 3, stride), (width, width, 3, 1)]
        layers = [layer for step in steps for layer in (*_convolution(*step), nn.ReLU())]
        self.body = nn.Sequential(*layers[:-1])
        reshapes = stride > 1 or inputs != self.outputs
        self.shortcut = nn.Sequential(
            *_convolution(inputs, self.outputs, 1, stride) if reshapes else []
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def _resnet(depths: list[int], bottleneck: bool) -> nn.Module:
    layers, channels = [*_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        for index in range(depth):
            block = _Block(channels, 64 << stage, 2 if stage and not index else 1, bottleneck)
            layers.append(block)
            channels = block.outputs
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, _CLASSES)
    )


def _loss(model: nn.Module, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    # Coarse noise, enlarged: neighbouring pixels are alike, as in photographs.
    coarse = torch.randn(4, 3, 12, 12, generator=generator)
    images = nn.functional.interpolate(coarse, size=96, mode="bilinear")
    labels = torch.randint(_CLASSES, (4,), generator=generator)
    return nn.functional.cross_entropy(model(images), labels)


def resnet18() -> tuple[nn.Module, Callable[[nn.Module, int], Tensor]]:
    return _resnet([2, 2, 2, 2], bottleneck=False), _loss


def resnet50() -> tuple[nn.Module, Callable[[nn.Module, int], Tensor]]:
    return _resnet([3, 4, 6, 3], bottleneck=True), _loss
