"""Multinomial logistic regression, solved to convergence by Newton's method with conjugate gradients."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast.ops.dispatch import define, use_kernel
from fsl_fast.ops.episodes import EPISODES, Episodes, allocate_scores, membership
from fsl_fast.ops.linear_head import (
    check_positive,
    fit_and_score,
    host_may_read,
    in_conditioned_dtype,
    like_scores,
    solvable,
    without_autocast,
)

# A step that promises less than this share of the objective is the last. Convergence is superlinear by then.
TOLERANCE = {torch.float64: 1e-15, torch.float32: 1e-8}
# The objective's relative error, by which a step may seem to raise it, and the least curvature that is divided by.
ROUNDING = {torch.float64: 1e-14, torch.float32: 1e-6}
FLATTEST = {torch.float64: 1e-300, torch.float32: 1e-30}
NEWTON_STEPS = 200
CONJUGATE_STEPS = 500
HALVINGS = 50
NOT_CONVERGED = "Logistic regression did not converge. Normalise the features, or lower c."


def logistic_logits(features: Tensor, episodes: Episodes, c: float = 1.0) -> Tensor:
    """Logits [E,Q,ways] of the W and b that minimise |W|^2 / 2 + c * (summed cross-entropy) on each support.

    Each query's logits sum to zero. It has no gradient. It raises if a solve does not converge, and waits for a GPU to
    learn that. In a captured graph, in compiled code, or where `features` require a gradient, such an episode is NaN.

    Args:
        features: [M,D], the bank whose rows `episodes` name. They are used as given.
        c: scikit-learn's `C`. With two classes it fits one weight vector, and needs `C=2*c` for equal probabilities.

    >>> logits = logistic_logits(F.normalize(torch.randn(100, 64)), episodes, c=1.0)
    """
    check_positive("c", c)
    episodes = solvable(episodes, features)
    arguments = features.detach(), *episodes.arguments, c
    if not use_kernel("logistic_logits", features, episodes=episodes):
        return reference(*arguments)
    logits = operator(*arguments)
    if _on_gpu(features) and host_may_read(features):
        _require_converged(logits, features, episodes)
    return logits


def _on_gpu(features: Tensor) -> bool:
    return features.is_cuda


def _require_converged(logits: Tensor, features: Tensor, episodes: Episodes) -> None:
    """A GPU's kernel cannot raise, so it scores such an episode NaN. A NaN that came in with the features may stay."""
    spoilt = logits.isnan().any(2)
    if spoilt.any():
        finite = features.isfinite().all(1)
        if (spoilt & finite[episodes.query] & finite[episodes.support].all(1, keepdim=True)).any():
            raise RuntimeError(NOT_CONVERGED)


def fit_logistic(support: Tensor, labels: Tensor, ways: int, c: float = 1.0) -> tuple[Tensor, Tensor]:
    """`weight [...,ways,D]` and `bias [...,ways]` from `support [...,S,D]` and `labels [...,S]`."""
    check_positive("c", c)
    x = in_conditioned_dtype(support.detach(), c)
    mean = x.mean(-2, keepdim=True)
    with without_autocast(x):
        # The optimum lies in the span of the support. Apple's GPUs have no QR, so the CPU finds the basis for them.
        centred = (x - mean).mT
        basis, coordinates = (part.to(x.device) for part in torch.linalg.qr(centred.cpu() if x.is_mps else centred))
        solution = _minimise(F.pad(coordinates, (0, 0, 0, 1), value=1.0), membership(labels, ways).to(x), c)
        weight = solution[..., :-1] @ basis.mT
    return like_scores(support, weight, solution[..., -1] - (weight * mean).sum(-1))


def _inner(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((-2, -1), keepdim=True)


def _minimise(z: Tensor, targets: Tensor, c: float) -> Tensor:
    """Weights [...,ways,R] for items `z [...,R,S]`, whose last coordinate is the 1 of the unpenalised bias."""
    penalised = F.pad(z.new_ones(z.shape[-2] - 1), (0, 1))

    def objective(w: Tensor) -> Tensor:
        return _inner(w * penalised, w) / 2 - c * _inner(targets, (w @ z).log_softmax(-2))

    def pull_back(w: Tensor, residuals: Tensor) -> Tensor:
        full = w * penalised + c * residuals @ z.mT
        return full - full.mean(-2, keepdim=True)  # a shift common to all classes is free, and would drift

    def hessian_at(p: Tensor) -> Callable[[Tensor], Tensor]:
        def times(v: Tensor) -> Tensor:
            change = v @ z
            return pull_back(v, p * (change - (p * change).sum(-2, keepdim=True)))

        return times

    w = z.new_zeros(*targets.shape[:-1], z.shape[-2])
    active = torch.ones_like(objective(w), dtype=torch.bool)
    for _ in range(NEWTON_STEPS):
        loss, p = objective(w), (w @ z).softmax(-2)
        wrong = p * (1 - targets)
        gradient = pull_back(w, wrong - targets * wrong.sum(-2, keepdim=True))  # p - targets, without cancellation
        diagonal = penalised + c * (p * (1 - p)).mean(-2, keepdim=True) @ z.mT.square()
        step = _conjugate_gradients(hessian_at(p), -gradient * active, diagonal.clamp_min(FLATTEST[z.dtype]), loss)
        promise = -_inner(gradient, step)
        active = promise > TOLERANCE[z.dtype] * loss
        length, rounding = torch.ones_like(loss), ROUNDING[z.dtype] * (loss + c * z.shape[-1])
        for _ in range(HALVINGS):
            too_long = active & ~(objective(w + length * step) < loss + rounding - 1e-4 * length * promise)
            if not too_long.any():
                break
            length = torch.where(too_long, length / 2, length)
        w = w + length * step
        if not active.any():
            return torch.where(loss.isnan(), loss, w)
    raise RuntimeError(NOT_CONVERGED)


def _conjugate_gradients(times: Callable[[Tensor], Tensor], residual: Tensor, diagonal: Tensor, loss: Tensor) -> Tensor:
    """Solve times(x) = residual, more exactly as the residual becomes small beside the loss."""
    x, direction = torch.zeros_like(residual), residual / diagonal
    size = _inner(residual, direction)
    goal = size * (size / loss).clamp(1e-8, 1e-2)
    active = size > goal
    for _ in range(CONJUGATE_STEPS):
        if not active.any():
            break
        image = times(direction)
        curvature = _inner(direction, image)
        active = active & (curvature > 0)
        length = torch.where(active, size / curvature, 0)
        x, residual = x + length * direction, residual - length * image
        before, size = size, _inner(residual, residual / diagonal)
        active = active & (size > goal)
        direction = torch.where(active, residual / diagonal + size / before * direction, 0)
    return x


def reference(features: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int, c: float) -> Tensor:
    return fit_and_score(
        lambda x, part: fit_logistic(x, labels[part], ways, c), features, support, query, ignores_shifts=True
    )


operator = define("logistic_logits", f"(Tensor features, {EPISODES}, float c) -> Tensor", allocate_scores)
