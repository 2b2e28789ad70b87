"""An own backbone: four stages of depthwise separable convolutions.

fsl-fast train --plugin separable_backbone.py --backbone separable:width=48 --data miniimagenet --out runs/separable
"""

from itertools import pairwise

from torch import nn

import fsl_fast
from fsl_fast.backbones import Staged


def stage(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, inputs, 3, stride=2, padding=1, groups=inputs, bias=False),
        nn.Conv2d(inputs, outputs, 1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


@fsl_fast.register("separable")
class Separable(Staged):
    """A `Staged` is a chain of stages. Heads may read each one's map, and the vector is the last map's mean."""

    def __init__(self, *, width: int = 32) -> None:
        widths = [3, width, 2 * width, 4 * width, 8 * width]
        super().__init__([stage(*pair) for pair in pairwise(widths)])
