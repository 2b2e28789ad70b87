"""Image-to-class similarity of local descriptors (Li et al., "Revisiting Local Descriptor based Image-to-Class
Measure for Few-shot Learning")."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast.common.errors import InputError
from fsl_fast.ops import limits
from fsl_fast.ops.dispatch import define, is_exporting, reference_gradients, use_kernel
from fsl_fast.ops.episodes import (
    CHUNK_NUMBERS,
    EPISODES,
    Episodes,
    allocate_bank_gradient,
    allocate_scores,
    gather,
    in_chunks,
    membership,
)


def dn4_logits(descriptors: Tensor, episodes: Episodes, k: int = 3) -> Tensor:
    """Scores [E,Q,ways]: over a query's descriptors, the sum of each one's `k` largest cosines with those of a class.

    Differentiable in `descriptors`; among tied neighbours, any one may get the gradient.

    Args:
        descriptors: [M,P,C], which are P vectors for each row that `episodes` name. They need not be normalised.

    >>> logits = dn4_logits(torch.randn(100, 25, 64), episodes, k=3)
    """
    episodes = episodes.over(descriptors, "descriptors", "M,P,C")
    available = episodes.fewest_shots * descriptors.shape[1]
    if not 1 <= k <= available:
        raise InputError(
            f"k must lie in 1..{available}, not {k}: the smallest class has {episodes.fewest_shots} support "
            f"image(s) of {descriptors.shape[1]} descriptor(s). Use a smaller k, more shots or larger images."
        )
    limits.require_at_most(limits.SUPPORT, episodes.support.shape[1] * descriptors.shape[1], "descriptors in a support")
    differentiated = descriptors.requires_grad and torch.is_grad_enabled()
    if differentiated:
        kept = episodes.query.numel() * descriptors.shape[1] * episodes.ways * k
        limits.require_at_most(limits.SCORES, kept, "neighbours to keep for the gradient")
    arguments = descriptors, *episodes.arguments, k
    if use_kernel("dn4_logits", descriptors, episodes=episodes, k=k):
        return operator(*arguments, differentiated)[0]
    return reference(*arguments)


def _scores(query: Tensor, support: Tensor, labels: Tensor, ways: int, k: int = 3) -> Tensor:
    """[...,Q,ways] from `query [...,Q,P,C]`, `support [...,S,P,C]` and `labels [...,S]`."""
    cosines = F.normalize(query, dim=-1).flatten(-3, -2) @ F.normalize(support, dim=-1).flatten(-3, -2).mT
    # A class's k nearest are among the k nearest of each of its images, so classes of any size take one shape.
    per_image = cosines.unflatten(-1, support.shape[-3:-1]).topk(min(k, support.shape[-2])).values.unsqueeze(-3)
    per_class = torch.where(membership(labels, ways)[..., None, :, :, None], per_image, -torch.inf).flatten(-2)
    return per_class.topk(k).values.sum(-1).unflatten(-2, query.shape[-3:-1]).sum(-2)


def reference(descriptors: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int, k: int) -> Tensor:
    positions, channels = descriptors.shape[1:]
    per_query = positions * support.shape[1] * max(positions, ways * k)

    def score(part: slice) -> Tensor:
        known = gather(descriptors, support[part])
        blocks = [query] if is_exporting() else query[part].split(1 + CHUNK_NUMBERS // per_query, 1)
        return torch.cat([_scores(gather(descriptors, rows), known, labels[part], ways, k) for rows in blocks], 1)

    return in_chunks(score, support, query, positions * channels + per_query)


def allocate(
    descriptors: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int, k: int, keep_neighbours: bool
) -> tuple[Tensor, Tensor]:
    """The scores, and `neighbours [E,Q,P,ways,k]`, each as (place in the support) * P + (position in that image).

    Without `keep_neighbours` their last axis is empty.
    """
    shape = *query.shape, descriptors.shape[1], ways, k if keep_neighbours else 0
    return allocate_scores(descriptors, support, labels, query, ways), query.new_empty(shape, dtype=torch.int32)


operator = define(
    "dn4_logits", f"(Tensor descriptors, {EPISODES}, int k, bool keep_neighbours) -> (Tensor, Tensor)", allocate
)
backward_operator = define(
    "dn4_logits_backward",
    "(Tensor grad, Tensor descriptors, Tensor support, Tensor query, Tensor neighbours) -> Tensor",
    allocate_bank_gradient,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.ways, ctx.k, ctx.kept_neighbours = inputs
    ctx.save_for_backward(*tensors, output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    descriptors, support, labels, query, neighbours = ctx.saved_tensors
    if grad is None:
        gradient = None
    elif torch.is_grad_enabled() or not ctx.kept_neighbours:  # the former: a second derivative will follow
        rest = support, labels, query, ctx.ways, ctx.k
        (gradient,) = reference_gradients(lambda bank: reference(bank, *rest), [descriptors], grad)
    else:
        gradient = backward_operator(grad, descriptors, support, query, neighbours)
    return gradient, *[None] * 6


torch.library.register_autograd(operator, _backward, setup_context=_save)
