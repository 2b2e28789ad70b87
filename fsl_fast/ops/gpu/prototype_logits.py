"""Launches csrc/cuda/prototype_logits.cuh and its gradient."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from fsl_fast.ops.dispatch import as_dtype
from fsl_fast.ops.episodes import allocate_scores
from fsl_fast.ops.gpu import library, obstacles
from fsl_fast.ops.gpu.launching import dense, gpu_kernel


@cache
def _no_norms(device: torch.device) -> Tensor:
    """Making it anew would take a twentieth of a usual call."""
    return torch.empty(0, 0, dtype=torch.float32, device=device)


@gpu_kernel(obstacles.with_atomic_sums(obstacles.to_cuda))
def prototype_logits(
    features: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int, cosine: bool
) -> Tensor:
    logits = allocate_scores(features, support, labels, query, ways)
    inputs = map(dense, (features, support, labels, query))
    library.call("prototype_logits", *inputs, ways, cosine, logits, _no_norms(features.device))
    return logits


@gpu_kernel(obstacles.to_cuda)
def prototype_logits_backward(
    grad: Tensor, features: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int, cosine: bool
) -> Tensor:
    bank, problem = dense(features), (*map(dense, (support, labels, query)), ways, cosine)
    logits = allocate_scores(features, support, labels, query, ways)
    norms = logits.new_empty(len(query), query.shape[1] + ways)
    if cosine:  # computed again, so that the caller is free to change the first logits in place
        library.call("prototype_logits", bank, *problem, logits, norms)
    gradient = logits.new_zeros(features.shape)
    library.call("prototype_logits_backward", dense(grad.float()), bank, *problem, logits, norms, gradient)
    return as_dtype(gradient, features.dtype)
