"""The heads of Baseline and Baseline++ (Chen et al., "A Closer Look at Few-shot Classification"), fitted by SGD."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast.common.errors import InputError
from fsl_fast.ops import limits
from fsl_fast.ops.dispatch import define, use_kernel
from fsl_fast.ops.draws import draw_order, draw_start
from fsl_fast.ops.episodes import EPISODES, Episodes, allocate_scores, membership
from fsl_fast.ops.linear_head import fit_and_score, in_solver_dtype, like_scores, solvable, without_autocast


def sgd_logits(
    features: Tensor,
    episodes: Episodes,
    cosine: bool = False,
    epochs: int = 100,
    batch: int = 4,
    lr: float = 0.01,
    momentum: float = 0.9,
    dampening: float = 0.9,
    weight_decay: float = 0.001,
    *,
    start: Tensor | None = None,
    order: Tensor | None = None,
) -> Tensor:
    """Logits [E,Q,ways] of a new head fitted to each support by torch.optim.SGD's rule on the mean cross-entropy.

    Args:
        features: [M,D], the bank whose rows `episodes` name. They get no gradient; through `fit_sgd` they do.
        cosine: In place of W x + b, cosine_scale(ways) * g_c * <unit(v_c), x / (|x| + 1e-5)>. g_c starts at |v_c|.
        epochs, batch: Each epoch cuts a new permutation of the support into minibatches, and keeps the short last one.
        start: [E,ways,D+1], each class's weights and then its bias (unused with `cosine`). By default, from the seeds.
        order: [E,epochs,S], places in the support. By default, from the seeds.

    >>> logits = sgd_logits(torch.randn(100, 64), episodes, cosine=True, epochs=20)
    """
    episodes = solvable(episodes, features)
    _check(episodes.labels, episodes.ways, features.shape[1], epochs, batch, start, order)
    seeds = episodes.support.new_zeros(len(episodes)) if episodes.seeds is None else episodes.seeds
    options = {"cosine": cosine, "epochs": epochs, "batch": batch, "has_momentum": momentum != 0}
    options |= {"has_start": start is not None, "has_order": order is not None}
    run = operator if use_kernel("sgd_logits", features, episodes=episodes, **options) else reference
    schedule = epochs, batch, lr, momentum, dampening, weight_decay
    start = None if start is None else start.detach()
    return run(features.detach(), *episodes.arguments, seeds, start, order, cosine, *schedule)


def _check(
    labels: Tensor, ways: int, width: int, epochs: int, batch: int, start: Tensor | None, order: Tensor | None
) -> None:
    if epochs < 0 or batch < 1:
        raise InputError(f"epochs must be at least 0 and batch at least 1, not {epochs} and {batch}.")
    limits.require_at_most(limits.ROUNDS, epochs, "epochs")
    *leading, items = labels.shape
    if start is not None and list(start.shape) != [*leading, ways, width + 1]:
        raise InputError(f"start must be {[*leading, ways, width + 1]}, not {list(start.shape)}.")
    if order is not None and (list(order.shape) != [*leading, epochs, items] or order.dtype != torch.int64):
        raise InputError(f"order must be int64, {[*leading, epochs, items]}, not {order.dtype}, {list(order.shape)}.")


def cosine_scale(ways: int) -> float:
    return 2.0 if ways <= 200 else 10.0


def cosine_input(x: Tensor) -> Tensor:
    """What a cosine head reads in place of x."""
    return x / (torch.linalg.vector_norm(x, dim=-1, keepdim=True) + 1e-5)


def fit_sgd(
    support: Tensor,
    labels: Tensor,
    ways: int,
    seeds: Tensor,
    cosine: bool = False,
    epochs: int = 100,
    batch: int = 4,
    lr: float = 0.01,
    momentum: float = 0.9,
    dampening: float = 0.9,
    weight_decay: float = 0.001,
    *,
    start: Tensor | None = None,
    order: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`weight [...,ways,D]` and `bias [...,ways]` from `support [...,S,D]`, `labels [...,S]` and `seeds [...]`.

    Scores are `x @ weight.mT + bias`, with `cosine_input(x)` for x if `cosine`.
    """
    items, width = support.shape[-2:]
    _check(labels, ways, width, epochs, batch, start, order)
    x = cosine_input(in_solver_dtype(support)) if cosine else in_solver_dtype(support)
    targets, seeds = membership(labels, ways).mT.to(x.dtype), seeds.to(x.device)
    # One row a class: its weights, then its bias or its gain g.
    head = draw_start(seeds, labels, ways, width, x.dtype) if start is None else start.to(x.dtype)
    if cosine:
        head = torch.cat([head[..., :-1], head[..., :-1].norm(dim=-1, keepdim=True)], -1)
    fold, gradient_of = (_fold_cosine, _cosine_gradient) if cosine else (_fold_linear, _linear_gradient)

    velocity = None
    with without_autocast(x):
        for epoch in range(epochs):
            visits = (draw_order(seeds, epoch, items) if order is None else order[..., epoch, :]).unsqueeze(-1)
            shuffled = [tensor.take_along_dim(visits, -2).split(batch, -2) for tensor in (x, targets)]
            for inputs, wanted in zip(*shuffled, strict=True):
                weight, bias = fold(head)
                errors = ((inputs @ weight.mT + bias.unsqueeze(-2)).softmax(-1) - wanted).mT / inputs.shape[-2]
                gradient = gradient_of(head, errors, inputs) + weight_decay * head
                if velocity is None or momentum == 0:  # torch.optim.SGD damps neither case
                    velocity = gradient
                else:
                    velocity = momentum * velocity + (1 - dampening) * gradient
                head = head - lr * velocity
    return like_scores(support, *fold(head))


def _fold_linear(head: Tensor) -> tuple[Tensor, Tensor]:
    return head[..., :-1], head[..., -1]


def _linear_gradient(head: Tensor, errors: Tensor, inputs: Tensor) -> Tensor:
    return errors @ F.pad(inputs, (0, 1), value=1.0)


def _fold_cosine(head: Tensor) -> tuple[Tensor, Tensor]:
    v, gain = head[..., :-1], head[..., -1:]
    return cosine_scale(head.shape[-2]) * gain * v / v.norm(dim=-1, keepdim=True), torch.zeros_like(head[..., -1])


def _cosine_gradient(head: Tensor, errors: Tensor, inputs: Tensor) -> Tensor:
    v, gain = head[..., :-1], head[..., -1:]
    norm = v.norm(dim=-1, keepdim=True)
    pull = cosine_scale(head.shape[-2]) * errors @ inputs
    along = (pull * v).sum(-1, keepdim=True) / norm
    return torch.cat([gain / norm * (pull - along * v / norm), along], -1)


def reference(
    features: Tensor,
    support: Tensor,
    labels: Tensor,
    query: Tensor,
    ways: int,
    seeds: Tensor,
    start: Tensor | None,
    order: Tensor | None,
    cosine: bool,
    *schedule: Any,
) -> Tensor:
    def fit(x: Tensor, part: slice) -> tuple[Tensor, Tensor]:
        starts, orders = (None if tensor is None else tensor[part] for tensor in (start, order))
        return fit_sgd(x, labels[part], ways, seeds[part], cosine, *schedule, start=starts, order=orders)

    return fit_and_score(fit, features, support, query, cosine_input if cosine else lambda x: x)


operator = define(
    "sgd_logits",
    f"(Tensor features, {EPISODES}, Tensor seeds, Tensor? start, Tensor? order, bool cosine, int epochs, int batch,"
    " float lr, float momentum, float dampening, float weight_decay) -> Tensor",
    allocate_scores,
)
