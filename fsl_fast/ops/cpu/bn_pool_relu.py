"""Launches csrc/cpu/bn_pool_relu.h."""

from __future__ import annotations

import torch
from torch import Tensor

from fsl_fast.ops import native
from fsl_fast.ops.bn_pool_relu import allocate, allocate_gradients
from fsl_fast.ops.cpu.launching import pixels, vector
from fsl_fast.ops.dispatch import as_dtype, kernel


@kernel("bn_pool_relu", "cpu")
def bn_pool_relu(
    z: Tensor, gamma: Tensor, beta: Tensor, skip: Tensor | None, slope: float, pool: str, eps: float
) -> tuple[Tensor, ...]:
    widened = as_dtype(z, torch.float32)
    y, mean, var = allocate(widened, gamma, beta, skip, slope, pool, eps)
    inputs = pixels(widened), vector(gamma), vector(beta), eps, pixels(skip), slope, pool != "none"
    native.call("bn_pool_relu", *inputs, pixels(y), mean, var)
    return as_dtype(y, z.dtype), mean, var


@kernel("bn_pool_relu_backward", "cpu")
def bn_pool_relu_backward(
    grad: Tensor,
    z: Tensor,
    gamma: Tensor,
    beta: Tensor,
    skip: Tensor | None,
    slope: float,
    pool: str,
    eps: float,
    *statistics: Tensor,
) -> tuple[Tensor, ...]:
    widened = as_dtype(z, torch.float32)
    dz, dgamma, dbeta, dskip = allocate_gradients(grad, widened, gamma, beta, skip)
    inputs = pixels(widened), vector(gamma), vector(beta), eps, pixels(skip), slope, pool != "none"
    outputs = pixels(dz), pixels(dskip), dgamma, dbeta
    native.call("bn_pool_relu_backward", pixels(grad), *inputs, *map(vector, statistics), *outputs)
    return as_dtype(dz, z.dtype), dgamma, dbeta, as_dtype(dskip, z.dtype)
