"""What the three solvers of linear heads share."""

from __future__ import annotations

import math
from collections.abc import Callable

from torch import Tensor

from fsl_fast.common.errors import InputError
from fsl_fast.ops import limits
from fsl_fast.ops.episodes import Episodes, in_chunks, score_dtype


def check_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise InputError(f"{name} must be positive and finite, not {value}.")


def solvable(episodes: Episodes, features: Tensor) -> Episodes:
    """The episodes on the features' device, once their supports are seen to be small enough to solve."""
    episodes = episodes.over(features)
    limits.require_at_most(limits.SUPPORT, episodes.support.shape[1] * features.shape[1], "numbers in a support")
    return episodes


def fit_and_score(
    fit: Callable[[Tensor, slice], tuple[Tensor, Tensor]],
    features: Tensor,
    support: Tensor,
    query: Tensor,
    prepare_query: Callable[[Tensor], Tensor] = lambda x: x,
) -> Tensor:
    """Score the queries by the (weight, bias) that `fit` makes of a slice's support.

    In float64, since far from the origin the bias cancels most of the product.
    """

    def score(part: slice) -> Tensor:
        weight, bias = fit(features[support[part]].double(), part)
        scores = prepare_query(features[query[part]].double()) @ weight.mT + bias.unsqueeze(-2)
        return scores.to(score_dtype(features))

    return in_chunks(score, support, query, 2 * features.shape[1])
