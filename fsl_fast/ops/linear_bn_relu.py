"""Linear, batch normalisation and ReLU as one op: the first three layers of the projector."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast.common.errors import InputError
from fsl_fast.ops import limits
from fsl_fast.ops.dispatch import as_dtype, define, reference_gradients, use_kernel


def linear_bn_relu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """relu(batch_norm(linear(x))), as torch.nn.functional defines them. Differentiable.

    Args:
        x, weight: [N,D_in] and [D_out,D_in]. The other tensors are [D_out].
        training: Use the batch's statistics, and update the running ones in place unless they are None.

    >>> y = linear_bn_relu(torch.randn(32, 8), torch.eye(8), None, torch.ones(8), torch.zeros(8), None, None, True)
    """
    device_type = x.device.type
    if torch.is_autocast_enabled(device_type) and x.dtype != torch.float64:
        half = torch.get_autocast_dtype(device_type)
        x, weight = x.to(half), weight.to(half)
    vectors = [vector for vector in (bias, gamma, beta, running_mean, running_var) if vector is not None]
    _check(x, weight, vectors, training)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise InputError("running_mean and running_var are both needed, except that training may have neither.")
    if not use_kernel("linear_bn_relu", x, weight, bias, gamma, beta, running_mean, running_var, training=training):
        return reference(x, weight, bias, gamma, beta, running_mean, running_var, training, momentum, eps)
    if not training:
        return operator(x, weight, bias, gamma, beta, running_mean, running_var, eps)[0]

    y, _, _, var, mean = operator(x, weight, bias, gamma, beta, None, None, eps)
    if running_mean is not None and running_var is not None and x.shape[0]:
        running_mean.lerp_(as_dtype(mean, running_mean.dtype), momentum)
        running_var.lerp_(as_dtype(var, running_var.dtype), momentum)
    return y


def _check(x: Tensor, weight: Tensor, vectors: list[Tensor], training: bool) -> None:
    if x.ndim != 2 or weight.ndim != 2 or x.shape[1] != weight.shape[1] or weight.shape[0] == 0:
        raise InputError(f"x must be [N,D_in] and weight [D_out,D_in], not {list(x.shape)} and {list(weight.shape)}.")
    if not x.dtype.is_floating_point or x.dtype != weight.dtype:
        raise InputError(f"x and weight must share a floating-point dtype, not {x.dtype} and {weight.dtype}.")
    limits.check_layer(x.shape[0], x.shape[1], weight.shape[0])
    outputs = weight.shape[:1]
    for vector in vectors:
        if vector.shape != outputs:
            raise InputError(
                f"bias, gamma, beta and running statistics must be {list(outputs)}, not {list(vector.shape)}."
            )
    if training and x.shape[0] == 1:
        raise InputError(f"Expected more than 1 value per channel when training, got x of {list(x.shape)}.")


def reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mean: Tensor | None,
    var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    z = F.linear(x, weight, None if bias is None else bias.to(x.dtype))
    return F.batch_norm(z, mean, var, gamma, beta, training, momentum, eps).relu()


def allocate(x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """y, z, mean, var and true_mean.

    z is (x - origin) @ weight.T. Batch normalisation takes any origin away again, so in training a kernel may choose
    one. mean and var are the batch's mean and unbiased variance of z + bias, or copies of the running ones. true_mean
    is what mean would be with the origin at zero.
    """
    z = x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32)
    return x.new_empty(z.shape), z, *[z.new_empty(z.shape[1]) for _ in range(3)]


def allocate_gradients(grad: Tensor, x: Tensor, weight: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """The gradients of x, weight, bias, gamma and beta. The first two have no rows unless they are wanted."""
    wants_x, wants_weight = arguments[-2:]
    dx = x.new_empty(x.shape[0] if wants_x else 0, x.shape[1])
    dweight = weight.new_empty(weight.shape[0] if wants_weight else 0, weight.shape[1])
    return dx, dweight, *[x.new_empty(weight.shape[0], dtype=torch.float32) for _ in range(3)]


# Without running statistics, the operator takes those of the batch.
operator = define(
    "linear_bn_relu",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor gamma, Tensor beta, Tensor? running_mean, Tensor? running_var,"
    " float eps) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    allocate,
)
backward_operator = define(
    "linear_bn_relu_backward",
    "(Tensor grad, Tensor x, Tensor weight, Tensor? bias, Tensor gamma, Tensor beta, Tensor z, Tensor mean,"
    " Tensor var, bool training, float eps, bool wants_x, bool wants_weight)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    allocate_gradients,
)


class _Gradient(torch.autograd.Function):
    """Written out, since what torch.library.register_autograd adds to each step costs as much as the fusion saves."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        with torch._C._AutoDispatchBelowAutograd():
            y, *kept, true_mean = operator(*inputs)
        *parameters, running_mean, _, ctx.eps = inputs
        ctx.training = running_mean is None
        ctx.save_for_backward(*parameters, *kept)
        ctx.mark_non_differentiable(*kept, true_mean)
        ctx.set_materialize_grads(False)
        return y, *kept, true_mean

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 8
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad
        if not torch.is_grad_enabled():
            gradients = backward_operator(grad, *saved, ctx.training, ctx.eps, wanted[0], wanted[1])
            return *[gradients[i] if wanted[i] else None for i in range(5)], None, None, None

        # A second derivative will follow.
        mean, var = (None, None) if ctx.training else saved[-2:]

        def run(x: Tensor, weight: Tensor, bias: Tensor | None, gamma: Tensor, beta: Tensor) -> Tensor:
            return reference(x, weight, bias, gamma.float(), beta.float(), mean, var, ctx.training, 0.0, ctx.eps)

        return *reference_gradients(run, saved[:5], grad), None, None, None


torch.library.impl("fsl_fast::linear_bn_relu", "Autograd", _Gradient.apply)
