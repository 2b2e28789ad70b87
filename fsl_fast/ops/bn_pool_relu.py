"""Batch normalisation in training, with the skip, pooling and activation that follow it, as one op."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast.common.errors import InputError
from fsl_fast.ops import limits
from fsl_fast.ops.dispatch import as_dtype, define, reference_gradients, use_kernel
from fsl_fast.ops.maps import Pool, check_ending, ending, new_maps


def bn_pool_relu(
    z: Tensor,
    gamma: Tensor,
    beta: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    skip: Tensor | None = None,
    slope: float = 0.0,
    pool: Pool = "none",
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """leaky_relu(max_pool(batch_norm(z) + skip), slope), with the batch's own statistics. Differentiable.

    Args:
        z, skip: [B,C,H,W].
        gamma, beta, running_mean, running_var: [C]. The running statistics are updated in place, if given.
        pool: As in `conv3x3`.

    >>> y = bn_pool_relu(torch.randn(8, 64, 32, 32), torch.ones(64), torch.zeros(64), pool="floor")
    """
    vectors = [vector for vector in (gamma, beta, running_mean, running_var) if vector is not None]
    if z.ndim != 4 or not z.dtype.is_floating_point or any(vector.shape != z.shape[1:2] for vector in vectors):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (z, *vectors))
        raise InputError(f"z must be floating-point [B,C,H,W], and the vectors [C], not {z.dtype} {shapes}.")
    if (running_mean is None) != (running_var is None):
        raise InputError("Give both running_mean and running_var, or neither.")
    check_ending(z.shape, skip, slope, pool)
    if z.shape[1] == 0:
        raise InputError(f"z needs at least one channel, and is {list(z.shape)}.")
    pixels = z.shape[0] * z.shape[2] * z.shape[3]
    limits.check_layer(pixels, z.shape[1], z.shape[1], taps=0)
    if pixels < 2:
        raise InputError(f"Expected more than 1 value per channel when training, got z of {list(z.shape)}.")
    if pool == "overlapping" and (skip is not None or not z.is_cpu):  # no kernel has both
        normalised = bn_pool_relu(z, gamma, beta, running_mean, running_var, skip, 1.0, "none", momentum, eps)
        return ending(normalised, None, slope, pool)
    if not use_kernel("bn_pool_relu", z, gamma, beta, running_mean, running_var, skip, slope=slope, pool=pool):
        return ending(F.batch_norm(z, running_mean, running_var, gamma, beta, True, momentum, eps), skip, slope, pool)

    y, mean, var = operator(z, gamma, beta, skip, slope, pool, eps)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(as_dtype(mean, running_mean.dtype), momentum)
        running_var.lerp_(as_dtype(var * (pixels / (pixels - 1)), running_var.dtype), momentum)
    return y


def allocate(
    z: Tensor, gamma: Tensor, beta: Tensor, skip: Tensor | None, slope: float, pool: str, eps: float
) -> tuple[Tensor, ...]:
    """y, and the batch's mean and biased variance."""
    return new_maps(z, z.shape, pool), *[z.new_empty(z.shape[1], dtype=torch.float32) for _ in range(2)]


def allocate_gradients(grad: Tensor, z: Tensor, gamma: Tensor, beta: Tensor, skip: Tensor | None, *_: Any) -> Any:
    """The gradients of z, gamma, beta and skip. The last has no images where there is no skip."""
    dskip = new_maps(z, [0 if skip is None else z.shape[0], *z.shape[1:]])
    return new_maps(z, z.shape), *[z.new_empty(z.shape[1], dtype=torch.float32) for _ in range(2)], dskip


_INPUTS = "Tensor z, Tensor gamma, Tensor beta, Tensor? skip, float slope, str pool, float eps"
operator = define("bn_pool_relu", f"({_INPUTS}) -> (Tensor, Tensor, Tensor)", allocate)
backward_operator = define(
    "bn_pool_relu_backward",
    f"(Tensor grad, {_INPUTS}, Tensor mean, Tensor var) -> (Tensor, Tensor, Tensor, Tensor)",
    allocate_gradients,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[4:]


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 7
    *inputs, mean, var = ctx.saved_tensors
    slope, pool, eps = ctx.settings

    def reference(z: Tensor, gamma: Tensor, beta: Tensor, skip: Tensor | None) -> Tensor:
        return ending(F.batch_norm(z, None, None, gamma, beta, True, 0.0, eps), skip, slope, pool)

    if torch.is_grad_enabled():  # a second derivative will follow
        return *reference_gradients(reference, inputs, grad), None, None, None
    *gradients, dskip = backward_operator(grad, *inputs, slope, pool, eps, mean, var)
    return *gradients, None if inputs[3] is None else dskip, None, None, None


torch.library.register_autograd(operator, _backward, setup_context=_save)
