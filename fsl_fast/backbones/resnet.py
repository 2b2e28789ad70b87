"""ResNet10 and ResNet18, of basic blocks (He et al. 2016)."""

from __future__ import annotations

from torch import Tensor, nn

from fsl_fast.backbones.base import Staged
from fsl_fast.backbones.layers import ConvBN, draw_convolutions
from fsl_fast.common.options import Count, Fraction


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = ConvBN(inputs, width, stride=stride, slope=0.0), ConvBN(width, width, slope=0.0)
        self.skip = nn.Identity() if inputs == width else ConvBN(inputs, width, 1, stride=stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), self.skip(x))


def _resnet(stem: nn.Module, depth: int, last_stride: int, dropout: float) -> Staged:
    stages = [stem]
    for inputs, width, stride in [(64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, last_stride)]:
        later = [BasicBlock(width, width, 1) for _ in range(depth - 1)]
        stages.append(nn.Sequential(BasicBlock(inputs, width, stride), *later, nn.Dropout(dropout)))
    network = Staged(stages)
    draw_convolutions(network)
    return network


def resnet10(*, last_stride: Count = 2, dropout: Fraction = 0.0) -> Staged:
    stem = nn.Sequential(ConvBN(3, 64, 7, stride=2, slope=0.0, pool="overlapping"))
    return _resnet(stem, 1, last_stride, dropout)


def resnet18(*, last_stride: Count = 2, dropout: Fraction = 0.0) -> Staged:
    """The few-shot form, whose stem keeps the image's size. ImageNet's is timm/resnet18."""
    return _resnet(nn.Sequential(ConvBN(3, 64, slope=0.0)), 2, last_stride, dropout)
