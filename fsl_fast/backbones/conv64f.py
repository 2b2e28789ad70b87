"""Conv64F: four blocks of convolution, BN, activation and pooling (Vinyals et al. 2016)."""

from __future__ import annotations

from typing import Annotated

from torch import Tensor, nn

from fsl_fast.backbones.base import Staged
from fsl_fast.backbones.layers import ConvBN
from fsl_fast.common.options import Fraction

Pools = Annotated[int, lambda value: value <= 4, "a whole number from 0 to 4"]


class Conv64F(Staged):
    """The first `pools` blocks halve the map. `slope` is that of a leaky ReLU. The vector is the flattened map."""

    def __init__(self, *, slope: Fraction = 0.0, pools: Pools = 4, dropout: Fraction = 0.0) -> None:
        super().__init__(
            [
                nn.Sequential(
                    ConvBN(inputs, 64, bias=True, slope=slope, pool="floor" if block < pools else "none"),
                    nn.Dropout(dropout),
                )
                for block, inputs in enumerate([3, 64, 64, 64])
            ]
        )

    def pool(self, maps: Tensor) -> Tensor:
        return maps.flatten(1)
