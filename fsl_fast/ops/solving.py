"""Batches of linear systems. Neither function waits for a GPU to tell whether a matrix was singular."""

from __future__ import annotations

import torch
from torch import Tensor

# From 150 rows MKL shares a factorisation among threads. Within torch's own parallel loop over a batch, and once
# anything has called torch.set_num_threads, that gives wrong pivots or never ends.
LARGEST_IN_A_BATCH = 128


def solved(matrices: Tensor, right: Tensor) -> Tensor:
    """X such that `matrices [...,n,n]` X = `right [...,n,k]`."""
    if matrices.is_cpu and matrices.ndim > 2 and matrices.shape[-1] > LARGEST_IN_A_BATCH and len(matrices):
        return torch.stack([solved(*pair) for pair in zip(matrices, right, strict=True)])
    return torch.linalg.solve_ex(matrices, right).result


def inverted(matrices: Tensor) -> Tensor:
    if matrices.is_cpu and matrices.ndim > 2 and matrices.shape[-1] > LARGEST_IN_A_BATCH and len(matrices):
        return torch.stack([*map(inverted, matrices)])
    return torch.linalg.inv_ex(matrices).inverse
