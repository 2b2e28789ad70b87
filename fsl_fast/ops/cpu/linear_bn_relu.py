"""Launches csrc/cpu/linear_bn_relu.h."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fsl_fast.ops import native
from fsl_fast.ops.cpu.launching import floats
from fsl_fast.ops.dispatch import as_dtype, kernel
from fsl_fast.ops.linear_bn_relu import allocate, allocate_gradients

# Up to this many weights stay in cache, and memory traffic bounds a linear layer, so the kernel multiplies each block
# of rows while it has it. Beyond that the products bound it, and torch's are as fast as any.
NARROW_WEIGHT = 128 * 128


def _or_zeros(bias: Tensor | None, gamma: Tensor) -> Tensor:
    return torch.zeros_like(gamma) if bias is None else bias


@kernel("linear_bn_relu", "cpu")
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
    inputs = floats(x, weight, _or_zeros(bias, gamma), gamma, beta)
    origin = _far_origin(inputs[0]) if running_mean is None else None
    if origin is not None:
        inputs[0] = inputs[0] - origin
    y, z, mean, var, true_mean = allocate(*inputs)
    if running_mean is not None and running_var is not None:
        mean.copy_(running_mean)
        var.copy_(running_var)
    fused = weight.numel() <= NARROW_WEIGHT
    if not fused:
        torch.mm(inputs[0], inputs[1].T, out=z)
    native.call("linear_bn_relu", *inputs, running_mean is None, eps, fused, y, z, mean, var)
    true_mean.copy_(mean if origin is None else torch.addmv(mean, inputs[1], origin))
    return as_dtype(y, x.dtype), z, mean, var, true_mean


def _far_origin(x: Tensor) -> Tensor | None:
    """The mean of the first rows, if it dwarfs their spread. Only then is it worth a pass to take it away."""
    sample = x[:8]
    origin = sample.mean(0)
    return origin if origin.norm().item() > 4 * torch.dist(sample, origin).item() else None


@kernel("linear_bn_relu_backward", "cpu")
def linear_bn_relu_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, gamma: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    *saved, training, eps, wants_x, wants_weight = arguments
    dtype = x.dtype
    grad, x, weight, *_ = inputs = floats(grad, x, weight, _or_zeros(bias, gamma), gamma, *saved)
    dx, dweight, *vectors = allocate_gradients(grad, x, weight, wants_x, wants_weight)
    fused = weight.numel() <= NARROW_WEIGHT
    dz = grad.new_empty((0, 0) if fused else grad.shape)
    native.call("linear_bn_relu_backward", *inputs, training, eps, fused, dz, dx, dweight, *vectors)
    if wants_x and not fused:
        torch.mm(dz, weight, out=dx)
    if wants_weight and not fused:
        torch.mm(dz.T, x, out=dweight)
    return as_dtype(dx, dtype), as_dtype(dweight, dtype), *vectors
