"""The operators on the CPU: each allocates its outputs and hands float32 rows to a C++ kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fsl_fast.ops import dn4, native, projection
from fsl_fast.ops.dispatch import as_dtype, kernel
from fsl_fast.ops.episodes import allocate_scores, rows_in_use

Indices = tuple[Tensor, Tensor, Tensor, int]  # support, labels, query, ways

# Up to this many weights stay in cache, and memory traffic bounds a linear layer, so the kernel multiplies each block
# of rows while it has it. Beyond that the products bound it, and torch's are as fast as any.
NARROW_WEIGHT = 128 * 128


def _has_dense_rows(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.stride(-1) == 1


def _dense(tensor: Tensor) -> Tensor:
    return tensor if _has_dense_rows(tensor) else tensor.contiguous()


def _floats(*tensors: Tensor) -> list[Tensor]:
    return [t if t.dtype is torch.float32 and t.is_contiguous() else _dense(t.float()) for t in tensors]


def _or_zeros(bias: Tensor | None, gamma: Tensor) -> Tensor:
    return torch.zeros_like(gamma) if bias is None else bias


def _readable(
    banks: list[Tensor], support: Tensor, labels: Tensor, query: Tensor, ways: int
) -> tuple[list[Tensor], Indices]:
    """The banks as they are, or, if a kernel cannot read one in place, copies of just the rows in use."""
    if not all(bank.dtype == torch.float32 and _has_dense_rows(bank) for bank in banks):
        rows, support, query = rows_in_use(support, query)
        banks = _floats(*[bank.index_select(0, rows) for bank in banks])
    return banks, (_dense(support), _dense(labels), _dense(query), ways)


def _prepare(features: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int) -> tuple[Any, ...]:
    """The bank and the episodes as a kernel takes them, and the scores for it to fill."""
    (bank,), episodes = _readable([features], support, labels, query, ways)
    return bank, episodes, allocate_scores(features, support, labels, query, ways)


@kernel("prototype_logits", "cpu")
def prototype_logits(
    features: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int, cosine: bool
) -> Tensor:
    bank, episodes, logits = _prepare(features, support, labels, query, ways)
    native.call("prototype_logits", bank, episodes, cosine, logits, logits.new_empty(0, 0))
    return logits


@kernel("prototype_logits_backward", "cpu")
def prototype_logits_backward(
    grad: Tensor, features: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int, cosine: bool
) -> Tensor:
    grad, bank = _floats(grad, features)
    episodes = _dense(support), _dense(labels), _dense(query), ways
    logits, norms = grad.new_empty(grad.shape), grad.new_empty(len(query), query.shape[1] + ways)
    if cosine:  # computed again, so that the caller is free to change the first logits in place
        native.call("prototype_logits", bank, episodes, cosine, logits, norms)
    gradient = bank.new_zeros(bank.shape)
    native.call("prototype_logits_backward", grad, bank, episodes, cosine, logits, norms, gradient)
    return gradient.to(features.dtype)


@kernel("transduce", "cpu")
def transduce(
    branches: list[Tensor],
    hidden: list[Tensor],
    weight: Tensor,
    bias: Tensor,
    support: Tensor,
    labels: Tensor,
    query: Tensor,
    ways: int,
    passes: int,
) -> Tensor:
    belief = allocate_scores(weight, support, labels, query, ways)
    # The hidden banks are narrow. Converting one whole costs less than copying the branches' rows along with it.
    banks, episodes = _readable([*branches, *_floats(*hidden)], support, labels, query, ways)
    split = len(branches)
    native.call("transduce", banks[:split], banks[split:], *_floats(weight), float(bias), episodes, passes, belief)
    return belief


@kernel("dn4_logits", "cpu")
def dn4_logits(
    descriptors: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int, k: int, keep_neighbours: bool
) -> tuple[Tensor, Tensor]:
    logits, neighbours = dn4.allocate(descriptors, support, labels, query, ways, k, keep_neighbours)
    (bank,), episodes = _readable([descriptors], support, labels, query, ways)
    native.call("dn4_logits", bank, episodes, k, logits, neighbours)
    return logits, neighbours


@kernel("dn4_logits_backward", "cpu")
def dn4_logits_backward(grad: Tensor, descriptors: Tensor, *indices: Tensor) -> Tensor:
    gradient = descriptors.new_zeros(descriptors.shape, dtype=torch.float32)
    native.call("dn4_logits_backward", *_floats(grad, descriptors), *map(_dense, indices), gradient)
    return gradient.to(descriptors.dtype)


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
    inputs = _floats(x, weight, _or_zeros(bias, gamma), gamma, beta)
    origin = _far_origin(inputs[0]) if running_mean is None else None
    if origin is not None:
        inputs[0] = inputs[0] - origin
    y, z, mean, var, true_mean = projection.allocate(*inputs)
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
    grad, x, weight, *_ = inputs = _floats(grad, x, weight, _or_zeros(bias, gamma), gamma, *saved)
    dx, dweight, *vectors = projection.allocate_gradients(grad, x, weight, wants_x, wants_weight)
    fused = weight.numel() <= NARROW_WEIGHT
    dz = grad.new_empty((0, 0) if fused else grad.shape)
    native.call("linear_bn_relu_backward", *inputs, training, eps, fused, dz, dx, dweight, *vectors)
    if wants_x and not fused:
        torch.mm(dz, weight, out=dx)
    if wants_weight and not fused:
        torch.mm(dz.T, x, out=dweight)
    return as_dtype(dx, dtype), as_dtype(dweight, dtype), *vectors


@kernel("logistic_logits", "cpu")
def logistic_logits(features: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int, c: float) -> Tensor:
    bank, episodes, logits = _prepare(features, support, labels, query, ways)
    native.call("logistic_logits", bank, episodes, c, logits)
    return logits


@kernel("ridge_logits", "cpu")
def ridge_logits(features: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int, penalty: float) -> Tensor:
    bank, episodes, logits = _prepare(features, support, labels, query, ways)
    native.call("ridge_logits", bank, episodes, penalty, logits)
    return logits


@kernel("sgd_logits", "cpu")
def sgd_logits(
    features: Tensor,
    support: Tensor,
    labels: Tensor,
    query: Tensor,
    ways: int,
    seeds: Tensor,
    start: Tensor | None,
    order: Tensor | None,
    *settings: Any,
) -> Tensor:
    bank, episodes, logits = _prepare(features, support, labels, query, ways)
    drawn = seeds.new_empty(0, 0, 0)
    draws = seeds, (drawn if start is None else start).double(), drawn if order is None else order
    native.call("sgd_logits", bank, episodes, *map(_dense, draws), *settings, logits)
    return logits
