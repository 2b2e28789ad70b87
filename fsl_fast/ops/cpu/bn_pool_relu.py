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
    inputs = pixels(widened), vector(gamma), vector(beta), eps
    if pool == "overlapping":
        native.call("bn_overlap_relu", *inputs, slope, pixels(y), mean, var)
    else:
        native.call("bn_pool_relu", *inputs, pixels(skip), slope, pool != "none", pixels(y), mean, var)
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
    inputs, saved = (pixels(grad), pixels(widened), vector(gamma), vector(beta), eps), map(vector, statistics)
    if pool == "overlapping":
        native.call("bn_overlap_relu_backward", *inputs, slope, *saved, pixels(dz), dgamma, dbeta)
    else:
        outputs = pixels(dz), pixels(dskip), dgamma, dbeta
        native.call("bn_pool_relu_backward", *inputs, pixels(skip), slope, pool != "none", *saved, *outputs)
    return as_dtype(dz, z.dtype), dgamma, dbeta, as_dtype(dskip, z.dtype)
