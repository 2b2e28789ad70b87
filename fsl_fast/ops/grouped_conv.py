"""The convolution of a stack of episodes, each of which is a group. Only a GPU has a kernel for it."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast.common.errors import InputError
from fsl_fast.ops.dispatch import as_dtype, define, reference_gradients, use_kernel
from fsl_fast.ops.maps import allocate_convolution_gradients, new_maps

# The kernel's offsets have 32 bits, and reach a little past a tensor's end.
MOST_NUMBERS = 2**30


def grouped_conv(x: Tensor, weight: Tensor, groups: int) -> Tensor:
    """conv2d(x, weight, padding="same", groups=groups), in x's dtype. Differentiable.

    Args:
        x: [B,groups*C,H,W]. Like cuDNN, it multiplies float32 in TF32 unless torch is told not to.
        weight: [groups*K,C,s,s], with s odd.

    >>> y = grouped_conv(torch.randn(4, 2 * 8, 21, 21), torch.randn(2 * 16, 8, 3, 3), groups=2)
    """
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(x.device.type))
    square = weight.ndim == 4 and weight.shape[2] == weight.shape[3] and weight.shape[2] % 2 == 1
    if not square or x.ndim != 4 or groups < 1 or x.shape[1] != groups * weight.shape[1] or len(weight) % groups:
        raise InputError(f"x of {list(x.shape)} and weight of {list(weight.shape)} do not make {groups} groups.")
    sizes = x.numel(), x.shape[0] * len(weight) * x.shape[2] * x.shape[3], weight.numel()
    cudnn: Any = torch.backends.cudnn
    suits = min(sizes) > 0 and max(sizes) <= MOST_NUMBERS
    suits = suits and (x.dtype != torch.float32 or cudnn.conv.fp32_precision == "tf32")
    if suits and use_kernel("grouped_conv", x, weight, groups=groups):
        return operator(x, weight, groups)
    return reference(x, weight, groups)


def reference(x: Tensor, weight: Tensor, groups: int) -> Tensor:
    return F.conv2d(x, as_dtype(weight, x.dtype), padding=weight.shape[2] // 2, groups=groups)


def allocate(x: Tensor, weight: Tensor, groups: int) -> Tensor:
    return new_maps(x, [x.shape[0], weight.shape[0], *x.shape[2:]])


operator = define("grouped_conv", "(Tensor x, Tensor weight, int groups) -> Tensor", allocate)
backward_operator = define(
    "grouped_conv_backward",
    "(Tensor grad, Tensor x, Tensor weight, int groups, bool wants_x, bool wants_weight) -> (Tensor, Tensor)",
    allocate_convolution_gradients,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.groups = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():  # a second derivative will follow
        return *reference_gradients(lambda x, weight: reference(x, weight, ctx.groups), ctx.saved_tensors, grad), None
    wants_x, wants_weight, _ = ctx.needs_input_grad
    dx, dweight = backward_operator(grad, *ctx.saved_tensors, ctx.groups, wants_x, wants_weight)
    return dx if wants_x else None, dweight if wants_weight else None, None


torch.library.register_autograd(operator, _backward, setup_context=_save)
