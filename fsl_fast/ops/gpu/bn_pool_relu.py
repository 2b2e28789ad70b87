"""Launches kernels/bn_pool_relu.py."""

from __future__ import annotations

from torch import Tensor

from fsl_fast.ops.bn_pool_relu import allocate, allocate_gradients
from fsl_fast.ops.gpu import obstacles
from fsl_fast.ops.gpu.launching import channels_last, gpu_kernel


def _window_side(pool: str) -> int:
    return 1 if pool == "none" else 2


@gpu_kernel(obstacles.to_triton)
def bn_pool_relu(
    z: Tensor, gamma: Tensor, beta: Tensor, skip: Tensor | None, slope: float, pool: str, eps: float
) -> tuple[Tensor, ...]:
    from fsl_fast.kernels.bn_pool_relu import forward, statistics

    y, mean, var = allocate(z, gamma, beta, skip, slope, pool, eps)
    z, skip = channels_last(z), None if skip is None else channels_last(skip)
    statistics(z, mean, var)
    forward(z, skip, (gamma.contiguous(), beta.contiguous(), mean, var), slope, _window_side(pool), eps, y)
    return y, mean, var


@gpu_kernel(obstacles.to_triton)
def bn_pool_relu_backward(
    grad: Tensor,
    z: Tensor,
    gamma: Tensor,
    beta: Tensor,
    skip: Tensor | None,
    slope: float,
    pool: str,
    eps: float,
    mean: Tensor,
    var: Tensor,
) -> tuple[Tensor, ...]:
    from fsl_fast.kernels.bn_pool_relu import backward

    gradients = allocate_gradients(grad, z, gamma, beta, skip)
    maps = channels_last(grad), channels_last(z), None if skip is None else channels_last(skip)
    layer = gamma.contiguous(), beta.contiguous(), mean.contiguous(), var.contiguous()
    backward(*maps, layer, slope, _window_side(pool), eps, *gradients)
    return gradients
