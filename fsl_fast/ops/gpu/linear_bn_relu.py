"""Launches kernels/linear_bn_relu.py and its gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fsl_fast.ops.gpu import obstacles
from fsl_fast.ops.gpu.launching import gpu_kernel
from fsl_fast.ops.linear_bn_relu import allocate, allocate_gradients

ORIGIN_ROWS = 256


def _vectors(bias: Tensor | None, gamma: Tensor, beta: Tensor, mean: Tensor, var: Tensor) -> Any:
    bias = torch.zeros_like(gamma) if bias is None else bias
    return tuple(vector.contiguous() for vector in (bias, gamma, beta, mean, var))


@gpu_kernel(obstacles.to_triton)
def linear_bn_relu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
) -> tuple[Tensor, ...]:
    from fsl_fast.kernels.linear_bn_relu import forward

    y, z, mean, var, true_mean = allocate(x, weight)
    if running_mean is not None and running_var is not None:
        mean.copy_(running_mean)
        var.copy_(running_var)
    training = running_mean is None
    # Tensor cores keep about 22 bits of a split float32, and data far from zero spends those on its offset. Taking a
    # sample's mean away first saves them. Half-precision input is multiplied exactly, and would be rounded by this.
    origin = x[:ORIGIN_ROWS].mean(0) if training and x.dtype == torch.float32 else None
    if z.numel():
        vectors = _vectors(bias, gamma, beta, mean, var)
        forward(x.contiguous(), origin, weight.contiguous(), vectors, training, eps, y, z)
    if origin is None:
        true_mean.copy_(mean)
    else:
        torch.addmv(mean, weight, origin, out=true_mean)
    return y, z, mean, var, true_mean


@gpu_kernel(obstacles.to_triton)
def linear_bn_relu_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, gamma: Tensor, beta: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    from fsl_fast.kernels.linear_bn_relu_backward import backward

    z, mean, var, training, eps, wants_x, wants_weight = arguments
    dx, dweight, dbias, dgamma, dbeta = gradients = allocate_gradients(grad, x, weight, wants_x, wants_weight)
    if not z.numel():
        return tuple(gradient.zero_() for gradient in gradients)
    matrices = grad.contiguous(), x.contiguous(), weight.contiguous(), z.contiguous()
    sums = backward(*matrices, _vectors(bias, gamma, beta, mean, var), training, eps, dx, dweight)
    dgamma.copy_(sums[0])
    dbeta.copy_(sums[1])
    if training:  # the batch's mean takes the bias away again
        dbias.zero_()
    else:
        torch.div(dbeta * gamma, (var + eps).sqrt(), out=dbias)
    return gradients
