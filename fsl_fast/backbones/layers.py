"""Layers that the papers' backbones share."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from fsl_fast import ops
from fsl_fast.ops.maps import Pool, ending, kernels_pay

FEWEST_PIXELS = 9  # on a smaller map, transforming the weights can cost more than the products save
FEWEST_GROUP_CHANNELS = 32  # cuDNN has kernels of its own for narrower groups


def is_plain_3x3(conv: nn.Conv2d) -> bool:
    geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode
    return geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros")


def has_wide_groups(conv: nn.Conv2d) -> bool:
    """And keeps the map's size, as most convolutions of a stack of episodes do."""
    size = conv.kernel_size[0]
    geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.padding_mode, size % 2
    keeps_size = geometry == ((size, size), (1, 1), (size // 2, size // 2), (1, 1), "zeros", 1)
    return keeps_size and 1 < conv.groups <= conv.out_channels // FEWEST_GROUP_CHANNELS


class Conv(nn.Conv2d):
    """A convolution that takes our kernels where they are faster, and can end as `ops.conv3x3` does."""

    def forward(self, x: Tensor, skip: Tensor | None = None, slope: float = 1.0, pool: Pool = "none") -> Tensor:
        if kernels_pay(x) and is_plain_3x3(self) and x.shape[2] * x.shape[3] >= FEWEST_PIXELS:
            return ops.conv3x3(x, self.weight, self.bias, skip, slope, pool)
        return ending(self.convolve(x, self.bias), skip, slope, pool)

    def convolve(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if not (x.is_cuda and has_wide_groups(self)):
            return self._conv_forward(x, self.weight, bias)
        y = ops.grouped_conv(x, self.weight, self.groups)
        return y if bias is None else y.add_(bias[:, None, None])


def use_winograd(network: nn.Module) -> None:
    """Turn another library's 3x3 convolutions into ours, with their weights and names as they are."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and is_plain_3x3(layer) and layer.in_channels > 3:  # a bare stem gains nothing
            layer.__class__ = Conv


class ConvBN(nn.Module):
    """Convolution and BN, then a skip connection, pooling, and a leaky ReLU, of which a `slope` of 1 is none."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int = 3,
        *,
        stride: int = 1,
        bias: bool = False,
        eps: float = 1e-5,
        slope: float = 1.0,
        pool: Pool = "none",
    ) -> None:
        super().__init__()
        self.conv = Conv(inputs, outputs, size, stride, size // 2, bias=bias)
        self.bn: nn.BatchNorm2d | None = nn.BatchNorm2d(outputs, eps=eps)
        self.slope, self.pool = slope, pool

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        if (bn := self.bn) is None:
            return self.conv(x, skip, self.slope, self.pool)
        if not (bn.training and bn.momentum is not None and bn.num_batches_tracked is not None):
            return ending(bn(self.conv(x)), skip, self.slope, self.pool)
        # The batch's mean takes the bias away again, and cuDNN would spend three passes over the maps on it.
        left_out = self.conv.bias if x.is_cuda else None
        z = self.conv(x) if left_out is None else self.conv.convolve(x, None)
        if not (z.is_cuda or kernels_pay(z)):
            return ending(bn(z), skip, self.slope, self.pool)
        bn.num_batches_tracked.add_(1)
        vectors = bn.weight, bn.bias, bn.running_mean, bn.running_var
        y = ops.bn_pool_relu(z, *vectors, skip, self.slope, self.pool, bn.momentum, bn.eps)
        if left_out is not None and bn.running_mean is not None:
            bn.running_mean.data.add_(left_out.detach(), alpha=bn.momentum)
        return y

    def fold(self) -> None:
        """Make BN part of the convolution, for inference."""
        if (bn := self.bn) is not None:
            assert bn.running_mean is not None and bn.running_var is not None
            statistics = bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias
            self.conv.weight, self.conv.bias = fuse_conv_bn_weights(self.conv.weight, self.conv.bias, *statistics)
            self.bn = None


class DropBlock(nn.Module):
    """Zeroes whole squares (Ghiasi et al. 2018), at a rate that rises over the first 40,000 training steps."""

    SIDE = 5
    RAMP = 40_000
    steps: Tensor

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.rate == 0:
            return x
        self.steps += 1
        height, width = x.shape[2:]
        side = min(self.SIDE, height, width)
        rows, columns = height - side + 1, width - side + 1
        chance = self.rate * (self.steps / self.RAMP).clamp(max=1) * height * width / (side**2 * rows * columns)
        corners = torch.rand(*x.shape[:2], rows, columns, device=x.device) < chance
        kept = 1 - F.max_pool2d(F.pad(corners.float(), [side - 1] * 4), side, stride=1)
        return x * (kept * (kept.numel() / kept.sum().clamp(min=1))).to(x.dtype)


def draw_convolutions(network: nn.Module) -> None:
    """N(0, 2/fan_out), the start of the projector paper's ResNets."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")
