"""Launches csrc/cpu/conv3x3.h and its gradient."""

from __future__ import annotations

from functools import cache
from math import ceil

import torch
from torch import Tensor

from fsl_fast.ops import native
from fsl_fast.ops.conv3x3 import allocate
from fsl_fast.ops.cpu.launching import pixels, vector
from fsl_fast.ops.dispatch import as_dtype, kernel
from fsl_fast.ops.maps import allocate_convolution_gradients, ending

TILES = range(2, 8)
FEW_CHANNELS = 8


@cache
def tile_for(height: int, width: int, pooled: bool = False) -> int:
    """The side with the least work. The batch has no say, so an image's features do not depend on it."""

    def work(side: int) -> float:
        products = ceil(height / side) * ceil(width / side) * (side + 2) ** 2
        transforms, further_pass = side / 16, 0.5 if pooled and side % 2 else 0
        return products * (1 + transforms + further_pass)

    return min(TILES, key=work)


@kernel("conv3x3", "cpu")
@kernel("conv3x3_fused", "cpu")
def conv3x3(
    x: Tensor, weight: Tensor, bias: Tensor | None, skip: Tensor | None = None, slope: float = 1.0, pool: str = "none"
) -> Tensor:
    tile = tile_for(x.shape[2], x.shape[3], pool != "none")
    if pool == "overlapping" or (pool != "none" and tile % 2):  # a pooling's window would straddle two tiles
        pooled = ending(conv3x3(x, weight, bias, skip), None, slope, pool)
        return pooled.contiguous(memory_format=torch.channels_last)
    widened = as_dtype(x, torch.float32)
    y = allocate(widened, weight, bias, pool=pool)
    tensors = pixels(widened), pixels(weight), False, vector(bias), pixels(skip)
    native.call("conv3x3", *tensors, float(slope), pool != "none", tile, pixels(y))
    return as_dtype(y, x.dtype)


@kernel("conv3x3_backward", "cpu")
def conv3x3_backward(grad: Tensor, x: Tensor, weight: Tensor, wants_x: bool, wants_weight: bool) -> tuple[Tensor, ...]:
    dtype, upstream, tile = x.dtype, pixels(grad), tile_for(*x.shape[2:])
    x, weight = as_dtype(x, torch.float32), as_dtype(weight, torch.float32)
    dx, dweight = allocate_convolution_gradients(grad, x, weight, wants_x, wants_weight)
    if wants_x:
        native.call("conv3x3", upstream, pixels(weight), True, vector(None), pixels(None), 1.0, False, tile, pixels(dx))
    if not wants_weight or len(x) == 0:
        dweight.zero_()
    elif x.shape[1] < FEW_CHANNELS < grad.shape[1]:
        # The kernel's vectors run along its second map's channels. With the maps swapped, each filter comes reversed.
        swapped = x.new_empty(x.shape[1], 3, 3, grad.shape[1])
        native.call("conv3x3_weight_gradient", pixels(x), upstream, tile, swapped)
        dweight.copy_(swapped.permute(3, 0, 1, 2).flip(2, 3))
    else:
        native.call("conv3x3_weight_gradient", upstream, pixels(x), tile, pixels(dweight))
    return as_dtype(dx, dtype), as_dtype(dweight, dtype)
