"""Nearest class mean (Snell et al., "Prototypical Networks for Few-shot Learning")."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast.common.errors import unknown
from fsl_fast.ops.dispatch import define, is_exporting, reference_gradients, use_kernel
from fsl_fast.ops.episodes import (
    EPISODES,
    Episodes,
    allocate_bank_gradient,
    allocate_scores,
    class_means,
    gather,
    in_chunks,
)

METRICS = ("euclidean", "cosine")
DIFFERENCES_AT_ONCE = 1 << 19


def prototype_logits(features: Tensor, episodes: Episodes, metric: str = "euclidean") -> Tensor:
    """Scores [E,Q,ways] of each query z against each class's mean P. Differentiable in `features`.

    Args:
        features: [M,D], the bank whose rows `episodes` name.
        metric: "euclidean" gives -|z - P|^2, and "cosine" gives <unit(z), unit(P)>.

    >>> logits = prototype_logits(torch.randn(100, 64), episodes, "cosine")
    """
    if metric not in METRICS:
        raise unknown("metric", metric, METRICS)
    episodes = episodes.over(features)
    run = operator if use_kernel("prototype_logits", features, episodes=episodes, metric=metric) else reference
    return run(features, *episodes.arguments, metric == "cosine")


def prototype_scores(query: Tensor, centres: Tensor, cosine: bool = False) -> Tensor:
    """[...,Q,ways] from `query [...,Q,D]` and `centres [...,ways,D]`."""
    if cosine:
        return F.normalize(query, dim=-1) @ F.normalize(centres, dim=-1).mT
    # By differences, since the expanded square cancels far from the origin. Blocks of classes bound their memory.
    blocks = [centres] if is_exporting() else centres.split(1 + DIFFERENCES_AT_ONCE // max(1, query.numel()), -2)
    return -torch.cat([(query.unsqueeze(-2) - block.unsqueeze(-3)).square().sum(-1) for block in blocks], -1)


def reference(features: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int, cosine: bool) -> Tensor:
    def score(part: slice) -> Tensor:
        centres = class_means(gather(features, support[part]), labels[part], ways)
        return prototype_scores(gather(features, query[part]), centres, cosine)

    return in_chunks(score, support, query, features.shape[1])


operator = define("prototype_logits", f"(Tensor features, {EPISODES}, bool cosine) -> Tensor", allocate_scores)
backward_operator = define(
    "prototype_logits_backward",
    f"(Tensor grad, Tensor features, {EPISODES}, bool cosine) -> Tensor",
    allocate_bank_gradient,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    features, *rest = ctx.saved_tensors + ctx.options
    if torch.is_grad_enabled():  # a second derivative will follow
        (gradient,) = reference_gradients(lambda bank: reference(bank, *rest), [features], grad)
    else:
        gradient = backward_operator(grad, features, *rest)
    return gradient, *[None] * len(rest)


torch.library.register_autograd(operator, _backward, setup_context=_save)
