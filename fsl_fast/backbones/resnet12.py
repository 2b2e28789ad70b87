"""The two ResNet12s: the projector paper's (Lee et al. 2019) and MCT's (Kye et al. 2020)."""

from __future__ import annotations

from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from fsl_fast.backbones.base import Staged
from fsl_fast.backbones.layers import ConvBN, DropBlock, draw_convolutions
from fsl_fast.common.options import Fraction


class Block(nn.Module):
    def __init__(self, main: list[ConvBN], skip: ConvBN, drop: nn.Module) -> None:
        super().__init__()
        self.first, self.second, self.third = main
        self.skip, self.drop = skip, drop

    def forward(self, x: Tensor) -> Tensor:
        return self.drop(self.third(self.second(self.first(x)), self.skip(x)))


def resnet12(*, dropout: Fraction = 0.1) -> Staged:
    blocks = []
    for index, (inputs, width) in enumerate(pairwise([3, 64, 160, 320, 640])):
        main = [ConvBN(before, width, slope=0.1) for before in (inputs, width)]
        main.append(ConvBN(width, width, slope=0.1, pool="floor"))
        drop = nn.Dropout(dropout) if index < 2 else DropBlock(dropout)
        blocks.append(Block(main, ConvBN(inputs, width, 1), drop))
    network = Staged(blocks)
    draw_convolutions(network)
    return network


def resnet12_mct(*, dropout: Fraction = 0.1) -> Staged:
    blocks = []
    for inputs, width in pairwise([3, 64, 128, 256, 512]):
        layer = partial(ConvBN, outputs=width, bias=True, eps=2e-5)
        main = [layer(inputs, slope=0.0), layer(width, slope=0.0), layer(width, slope=0.0, pool="ceil")]
        skip = layer(inputs)
        for unit in (*main, skip):
            nn.init.kaiming_normal_(unit.conv.weight, nonlinearity="linear")
            nn.init.zeros_(unit.get_parameter("conv.bias"))
        blocks.append(Block(main, skip, nn.Dropout(dropout)))
    return Staged(blocks)
