"""Nearest class mean (Snell et al., "Prototypical Networks for Few-shot Learning")."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast.common.errors import unknown
from fsl_fast.ops.dispatch import define, reference_gradients, use_kernel
from fsl_fast.ops.episodes import Episodes, allocate_bank_gradient, allocate_scores, gather, in_chunks, membership

METRICS = ("euclidean", "cosine")


def prototype_logits(features: Tensor, episodes: Episodes, metric: str = "euclidean") -> Tensor:
    """Scores [E,Q,ways] of each query z against each class's mean P, over `features [M,D]`.

    "euclidean" gives -|z - P|^2 and "cosine" gives <unit(z), unit(P)>. Differentiable in `features`.
    """
    if metric not in METRICS:
        raise unknown("metric", metric, METRICS)
    episodes = episodes.over(features)
    run = operator if use_kernel("prototype_logits", features, episodes=episodes, metric=metric) else reference
    return run(features, episodes.support, episodes.labels, episodes.query, episodes.ways, metric == "cosine")


def class_means(support: Tensor, labels: Tensor, ways: int) -> Tensor:
    """[...,ways,D] from `support [...,S,D]` and `labels [...,S]`."""
    members = membership(labels, ways).to(support.dtype)
    return members @ support / members.sum(-1, keepdim=True)


def negative_squared_distances(query: Tensor, centres: Tensor) -> Tensor:
    """[...,Q,ways], by differences: the expanded square cancels far from the origin."""
    return -torch.stack([(query - centre).square().sum(-1) for centre in centres.split(1, -2)], -1)


def prototype_scores(query: Tensor, centres: Tensor, cosine: bool = False) -> Tensor:
    """[...,Q,ways] from `query [...,Q,D]` and `centres [...,ways,D]`."""
    if cosine:
        return F.normalize(query, dim=-1) @ F.normalize(centres, dim=-1).mT
    return negative_squared_distances(query, centres)


def reference(features: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int, cosine: bool) -> Tensor:
    def score(part: slice) -> Tensor:
        centres = class_means(gather(features, support[part]), labels[part], ways)
        return prototype_scores(gather(features, query[part]), centres, cosine)

    return in_chunks(score, support, query, features.shape[1])


operator = define(
    "prototype_logits",
    "(Tensor features, Tensor support, Tensor labels, Tensor query, int ways, bool cosine) -> Tensor",
    allocate_scores,
)
backward_operator = define(
    "prototype_logits_backward",
    "(Tensor grad, Tensor features, Tensor support, Tensor labels, Tensor query, int ways, bool cosine) -> Tensor",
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
