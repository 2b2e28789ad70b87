"""The 3x3 convolution, by Winograd's method on the CPU."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast.common.errors import InputError
from fsl_fast.ops import limits
from fsl_fast.ops.dispatch import define, use_kernel
from fsl_fast.ops.maps import Pool, allocate_convolution_gradients, check_ending, ending, new_maps


def conv3x3(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    slope: float = 1.0,
    pool: Pool = "none",
) -> Tensor:
    """leaky_relu(max_pool(conv2d(x, weight, bias, padding=1) + skip), slope); by default, the convolution alone.

    Differentiable in all four tensors. Where no gradient is wanted, the whole is one pass.

    Args:
        x, weight: [B,C,H,W] and [K,C,3,3]. The kernel reads channels-last tensors in place, and returns one.
        bias, skip: [K] and [B,K,H,W].
        pool: 2x2 max pooling, which drops a last odd row and column ("floor") or keeps them ("ceil"); or
            3x3 at stride 2 with padding 1 ("overlapping").

    >>> y = conv3x3(torch.randn(8, 3, 32, 32), torch.randn(64, 3, 3, 3), slope=0.1, pool="floor")
    """
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        half = torch.get_autocast_dtype(x.device.type)
        x, weight, skip = x.to(half), weight.to(half), None if skip is None else skip.to(half)
    _check(x, weight, bias)
    check_ending([x.shape[0], weight.shape[0], *x.shape[2:]], skip, slope, pool)
    tensors = [tensor for tensor in (x, weight, bias, skip) if tensor is not None]
    if not use_kernel("conv3x3", x, weight, bias, skip, slope=slope, pool=pool):
        return ending(F.conv2d(x, weight, None if bias is None else bias.to(x.dtype), padding=1), skip, slope, pool)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return ending(operator(x, weight, bias), skip, slope, pool)
    return fused_operator(x, weight, bias, skip, slope, pool)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if x.ndim != 4 or weight.shape[1:] != (x.shape[1], 3, 3) or weight.numel() == 0:
        raise InputError(f"x must be [B,C,H,W] and weight [K,C,3,3], not {list(x.shape)} and {list(weight.shape)}.")
    if not x.dtype.is_floating_point or x.dtype != weight.dtype:
        raise InputError(f"x and weight must share a floating-point dtype, not {x.dtype} and {weight.dtype}.")
    limits.check_layer(x.shape[0] * x.shape[2] * x.shape[3], x.shape[1], weight.shape[0], taps=9)
    if bias is not None and bias.shape != weight.shape[:1]:
        raise InputError(f"bias must be [{weight.shape[0]}], not {list(bias.shape)}.")


def allocate(
    x: Tensor, weight: Tensor, bias: Tensor | None, skip: Tensor | None = None, slope: float = 1.0, pool: str = "none"
) -> Tensor:
    return new_maps(x, [x.shape[0], weight.shape[0], *x.shape[2:]], pool)


operator = define("conv3x3", "(Tensor x, Tensor weight, Tensor? bias) -> Tensor", allocate)
fused_operator = define(
    "conv3x3_fused", "(Tensor x, Tensor weight, Tensor? bias, Tensor? skip, float slope, str pool) -> Tensor", allocate
)
backward_operator = define(
    "conv3x3_backward",
    "(Tensor grad, Tensor x, Tensor weight, bool wants_x, bool wants_weight) -> (Tensor, Tensor)",
    allocate_convolution_gradients,
)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    wants_x, wants_weight, *wants_bias = ctx.needs_input_grad
    if torch.is_grad_enabled():  # a second derivative will follow
        geometry = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
        dx, dweight, _ = torch.ops.aten.convolution_backward(
            grad, x, weight, None, *geometry, [wants_x, wants_weight, False]
        )
    else:
        dx, dweight = backward_operator(grad, x, weight, wants_x, wants_weight)
    return dx if wants_x else None, dweight if wants_weight else None, grad.sum((0, 2, 3)) if any(wants_bias) else None


torch.library.register_autograd(operator, _backward, setup_context=_save)
