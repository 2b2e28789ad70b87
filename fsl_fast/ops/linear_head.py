"""What the three solvers of linear heads share."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fsl_fast.common.devices import solver_dtype
from fsl_fast.common.errors import InputError
from fsl_fast.ops import limits
from fsl_fast.ops.episodes import Episodes, in_chunks, score_dtype

# Up to this bound on a solve's condition number, float32 keeps the scores within a few parts in 10,000.
FLOAT32_CONDITION = 1e4


def check_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise InputError(f"{name} must be positive and finite, not {value}.")


def solvable(episodes: Episodes, features: Tensor) -> Episodes:
    """The episodes on the features' device, once their supports are seen to be small enough to solve."""
    episodes = episodes.over(features)
    limits.require_at_most(limits.SUPPORT, episodes.support.shape[1] * features.shape[1], "numbers in a support")
    return episodes


def in_solver_dtype(features: Tensor) -> Tensor:
    """In the dtype that a solver works in on their device. Float64 stays, since whoever gives it wants it."""
    return features if features.dtype is torch.float64 else features.to(solver_dtype(features.device))


def in_conditioned_dtype(support: Tensor, strength: float) -> Tensor:
    """In the solver's dtype, or in float64 if the solve is too ill-conditioned for float32 (from mps, on the CPU).

    `strength` is the weight of the loss beside the penalty. Features of unit length are seldom near the limit.
    """
    x = in_solver_dtype(support)
    if x.dtype is torch.float64:
        return x
    if host_may_read(x):
        condition = strength * (x - x.mean(-2, keepdim=True)).square().sum((-2, -1))
        if not (condition > FLOAT32_CONDITION).any():
            return x
    return (x.cpu() if x.is_mps else x).double()


def host_may_read(tensor: Tensor) -> bool:
    """Whether the host may read it. Not while a graph is compiled or captured, and not in a training step."""
    if torch.compiler.is_compiling() or (tensor.requires_grad and torch.is_grad_enabled()):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def like_scores(support: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """A fitted head, in the dtype of the support's scores and on its device."""
    return weight.to(score_dtype(support)).to(support.device), bias.to(score_dtype(support)).to(support.device)


def without_autocast(features: Tensor) -> torch.autocast:
    """Autocast leaves float64 alone, but would halve a solver's float32."""
    return torch.autocast(features.device.type, enabled=False)


def fit_and_score(
    fit: Callable[[Tensor, slice], tuple[Tensor, Tensor]],
    features: Tensor,
    support: Tensor,
    query: Tensor,
    prepare_query: Callable[[Tensor], Tensor] = lambda x: x,
    ignores_shifts: bool = False,
) -> Tensor:
    """Score the queries by the (weight, bias) that `fit` makes of a slice's support.

    Far from the origin the bias cancels most of the product. Float64 has the digits to spare. In float32, the origin
    is moved to the support's mean first, for a head that `ignores_shifts` common to all the features.
    """

    def score(part: slice) -> Tensor:
        known, unknown = in_solver_dtype(features[support[part]]), in_solver_dtype(features[query[part]])
        if ignores_shifts and known.dtype is torch.float32:
            origin = known.mean(-2, keepdim=True)
            known, unknown = known - origin, unknown - origin
        weight, bias = fit(known, part)
        scores = prepare_query(unknown) @ weight.mT + bias.unsqueeze(-2)
        return scores.to(score_dtype(features))

    return in_chunks(score, support, query, 2 * features.shape[1])
