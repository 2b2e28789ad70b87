"""The MLP projector (Bai et al. 2024, "Improving Cross-domain Few-shot Classification with Multilayer Perceptron").

It stands between the backbone and the loss in source training, and nowhere else.
"""

from __future__ import annotations

from torch import Tensor, nn

from fsl_fast import ops
from fsl_fast.common.errors import unknown

PROJECTORS = ("none", "fc", "fc-bn", "fc-relu", "fc-bn-fc", "fc-relu-fc", "fc-bn-relu", "full")


class Projector(nn.Module):
    """W2 ReLU(BN(W1 z + b1)) + b2, or the layers of it that `variant` names. A map's positions are rows of their own.

    `chunked` cuts a map into rows as the published code does: consecutive numbers of the channel-major buffer.
    """

    def __init__(self, variant: str, width: int, chunked: bool = False) -> None:
        super().__init__()
        if variant not in PROJECTORS:
            raise unknown("projector", variant, PROJECTORS)
        layers = ("fc-bn-relu-fc" if variant == "full" else variant).split("-")
        self.first = nn.Linear(width, width) if "fc" in layers else None
        self.bn = nn.BatchNorm1d(width) if "bn" in layers else None
        self.relu = "relu" in layers
        self.second = nn.Linear(width, width) if layers.count("fc") == 2 else None
        self.chunked = chunked

    def forward(self, features: Tensor) -> Tensor:
        if self.chunked and features.ndim == 4:
            return self.project(features.permute(0, 3, 1, 2), features.shape[-1]).permute(0, 2, 3, 1)
        return self.project(features, features.shape[-1])

    def project(self, features: Tensor, width: int) -> Tensor:
        if self.first is None:
            return features
        rows = features.reshape(-1, width)
        if self.bn and self.relu:
            first, bn = self.first, self.bn
            rows = ops.linear_bn_relu(
                rows, first.weight, first.bias, bn.weight, bn.bias, bn.running_mean, bn.running_var, self.training
            )
        else:
            rows = self.first(rows)
            rows = self.bn(rows) if self.bn else rows.relu() if self.relu else rows
        return (self.second(rows) if self.second else rows).reshape(features.shape)
