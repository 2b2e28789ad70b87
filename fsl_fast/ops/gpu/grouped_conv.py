"""Launches kernels/grouped_conv.py."""

from __future__ import annotations

from torch import Tensor

from fsl_fast.ops.dispatch import as_dtype
from fsl_fast.ops.gpu import obstacles
from fsl_fast.ops.gpu.launching import channels_last, gpu_kernel
from fsl_fast.ops.grouped_conv import allocate
from fsl_fast.ops.maps import allocate_convolution_gradients


@gpu_kernel(obstacles.to_triton)
def grouped_conv(x: Tensor, weight: Tensor, groups: int) -> Tensor:
    from fsl_fast.kernels.grouped_conv import convolve

    y = allocate(x, weight, groups)
    convolve(channels_last(x), channels_last(as_dtype(weight, x.dtype)), groups, y)
    return y


@gpu_kernel(obstacles.to_triton)
def grouped_conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, groups: int, wants_x: bool, wants_weight: bool
) -> tuple[Tensor, Tensor]:
    from fsl_fast.kernels.grouped_conv import convolve, turned, weight_gradient

    grad = channels_last(grad)
    dx, dweight = allocate_convolution_gradients(grad, x, weight, groups, wants_x, wants_weight)
    if wants_x:
        convolve(grad, turned(channels_last(weight), groups, x.dtype), groups, dx)
    if wants_weight:
        weight_gradient(grad, channels_last(x), groups, dweight)
    return dx, dweight
