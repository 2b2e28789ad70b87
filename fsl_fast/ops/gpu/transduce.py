"""Launches kernels/transduce.py for each branch, and then csrc/cuda/transduce.cuh once for all passes and branches."""

from __future__ import annotations

import torch
from torch import Tensor

from fsl_fast.ops.episodes import allocate_scores, membership
from fsl_fast.ops.gpu import library, obstacles
from fsl_fast.ops.gpu.launching import dense, gpu_kernel, slices

# The loop gives each episode one block, so a slice should hold as many episodes as a GPU has multiprocessors.
SCRATCH_BYTES = 2**29


@gpu_kernel(obstacles.with_atomic_sums(obstacles.to_either))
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
    if not belief.numel():
        return belief
    branches, scale = list(map(dense, branches)), (dense(weight.float()), bias.float().view(1))
    rows = torch.cat([support, query], 1).clamp_(0, min(map(len, branches + hidden)) - 1)
    # At most five float64 matrices of a branch exist at once.
    for part in slices(len(rows), 5 * 8 * len(branches) * rows.shape[1] * (rows.shape[1] + len(weight)), SCRATCH_BYTES):
        # These are nearly all the work, so the GPU starts on them while the host queues the rest.
        along, residual = _residual_grams(branches, rows[part])
        members = membership(labels[part], ways).double()
        shots = members.sum(2)
        mix = _class_means_and_queries(members / shots.unsqueeze(2), query.shape[1])
        mixed_hidden = mix @ torch.stack([h[rows[part]] for h in hidden]).double()
        matrices = _mixed_grams(along, residual, mix).transpose(0, 1), mixed_hidden.transpose(0, 1)
        library.call("transduce", *matrices, shots, *scale, passes, belief[part])
    return belief


def _class_means_and_queries(shares: Tensor, queries: int) -> Tensor:
    """[E,ways+Q,S+Q]: the weights of an episode's rows in the vectors that the loop works on."""
    episodes, ways, items = shares.shape
    mix = shares.new_zeros(episodes, ways + queries, items + queries)
    mix[:, :ways, :items] = shares
    mix[:, ways:, items:].diagonal(dim1=1, dim2=2).fill_(1)
    return mix


def _residual_grams(branches: list[Tensor], rows: Tensor) -> tuple[Tensor, Tensor]:
    """`along [B,E,n]` and `residual [B,E,n,n]`, as kernels/transduce.py defines them."""
    from fsl_fast.kernels.transduce import add_residual_gram

    along = rows.new_empty(len(branches), *rows.shape, dtype=torch.float32)
    residual = rows.new_zeros(*along.shape, rows.shape[1], dtype=torch.float64)
    for branch, own_along, own_residual in zip(branches, along, residual, strict=True):
        add_residual_gram(branch, rows, own_along, own_residual)
    return along, residual


def _mixed_grams(along: Tensor, residual: Tensor, mix: Tensor) -> Tensor:
    """[B,E,ways+Q,ways+Q] in float64: the Gram matrices of the mixed rows."""
    # A row is its residual and `along` times the first row, which is its own residual.
    mix = mix.repeat(len(along), 1, 1, 1)
    mix[..., :1].add_(mix @ along.double().unsqueeze(3))
    gram = mix @ residual @ mix.mT
    return gram.add(gram.mT).div_(2).contiguous()
