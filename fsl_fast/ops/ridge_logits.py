"""Ridge regression on one-hot labels, in closed form."""

from __future__ import annotations

import torch
from torch import Tensor

from fsl_fast.ops.dispatch import define, use_kernel
from fsl_fast.ops.episodes import EPISODES, Episodes, allocate_scores, membership
from fsl_fast.ops.linear_head import (
    check_positive,
    fit_and_score,
    in_conditioned_dtype,
    like_scores,
    solvable,
    without_autocast,
)
from fsl_fast.ops.solving import solved


def ridge_logits(features: Tensor, episodes: Episodes, penalty: float = 1.0) -> Tensor:
    """Scores [E,Q,ways] of the W and b that minimise |X W^T + b - onehot(labels)|^2 + penalty |W|^2 on each support.

    Args:
        features: [M,D], the bank whose rows `episodes` name. They get no gradient; through `fit_ridge` they do.
        penalty: The `alpha` of scikit-learn's `Ridge`.

    >>> scores = ridge_logits(torch.randn(100, 64), episodes, penalty=0.1)
    """
    check_positive("penalty", penalty)
    episodes = solvable(episodes, features)
    run = operator if use_kernel("ridge_logits", features, episodes=episodes) else reference
    return run(features.detach(), *episodes.arguments, penalty)


def fit_ridge(support: Tensor, labels: Tensor, ways: int, penalty: float = 1.0) -> tuple[Tensor, Tensor]:
    """`weight [...,ways,D]` and `bias [...,ways]` from `support [...,S,D]` and `labels [...,S]`."""
    check_positive("penalty", penalty)
    x = in_conditioned_dtype(support, 1 / penalty)
    targets = membership(labels, ways).to(x)
    mean, prior = x.mean(-2, keepdim=True), targets.mean(-1, keepdim=True)
    x, targets = x - mean, targets - prior

    def divide(numerator: Tensor, gram: Tensor) -> Tensor:
        identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
        return solved(gram + penalty * identity, numerator.mT).mT

    with without_autocast(x):
        # The same weights either way; solve the smaller system.
        weight = divide(targets, x @ x.mT) @ x if x.shape[-2] < x.shape[-1] else divide(targets @ x, x.mT @ x)
        return like_scores(support, weight, (prior - weight @ mean.mT).squeeze(-1))


def reference(features: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int, penalty: float) -> Tensor:
    return fit_and_score(
        lambda x, part: fit_ridge(x, labels[part], ways, penalty), features, support, query, ignores_shifts=True
    )


operator = define("ridge_logits", f"(Tensor features, {EPISODES}, float penalty) -> Tensor", allocate_scores)
