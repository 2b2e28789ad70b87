"""What the ops on maps [B,C,H,W] share: their layout, and the skip, pooling and activation that may end them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast.common.errors import InputError, unknown
from fsl_fast.ops.dispatch import current_backend, has_kernel

# 2x2 max pooling, which drops a last odd row and column ("floor") or keeps them ("ceil"); or a ResNet's first, of
# 3x3 at stride 2 with padding 1.
Pool = Literal["none", "floor", "ceil", "overlapping"]


def kernels_pay(x: Tensor) -> bool:
    """Whether a layer should give these maps to the ops. A GPU, and bfloat16, are better served by torch's own."""
    on_cpu = x.is_cpu and has_kernel("conv3x3", "cpu") and current_backend() != "reference"
    return on_cpu and x.dtype is torch.float32 and x.ndim == 4 and not torch.is_autocast_enabled("cpu")


def ending(y: Tensor, skip: Tensor | None, slope: float, pool: str) -> Tensor:
    """leaky_relu(max_pool(y + skip)), which may overwrite y. A rising activation commutes with the maximum."""
    if skip is not None:
        y = y + skip
    if pool == "overlapping":
        y = F.max_pool2d(y, 3, 2, 1)
    elif pool != "none":
        y = F.max_pool2d(y, 2, ceil_mode=pool == "ceil")
    return y if slope == 1 else F.leaky_relu_(y, slope) if slope else y.relu_()


def check_ending(shape: Sequence[int], skip: Tensor | None, slope: float, pool: str) -> None:
    if pool not in get_args(Pool):
        raise unknown("pool", pool, get_args(Pool))
    if not slope >= 0:
        raise InputError(f"slope must be at least 0, not {slope}.")
    if skip is not None and list(skip.shape) != list(shape):
        raise InputError(f"skip must be {list(shape)}, not {list(skip.shape)}.")
    if min(shape[2:]) < (2 if pool == "floor" else 1):
        raise InputError(f"A map of {shape[2]} x {shape[3]} leaves no output.")


def new_maps(like: Tensor, shape: Sequence[int], pool: str = "none") -> Tensor:
    """Unfilled and channels-last, with the sides that pooling leaves."""
    sides = [side if pool == "none" else (side + (pool != "floor")) // 2 for side in shape[2:]]
    return torch.empty([*shape[:2], *sides], dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def allocate_convolution_gradients(grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    """The gradients of x and weight. The last two options say whether each is wanted; if not, it has no rows."""
    wants_x, wants_weight = options[-2:]
    dx = new_maps(x, [x.shape[0] if wants_x else 0, *x.shape[1:]])
    return dx, new_maps(weight, [weight.shape[0] if wants_weight else 0, *weight.shape[1:]])
