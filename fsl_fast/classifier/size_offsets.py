"""What each class's score owes to its number of images, to be taken off so that no class is favoured.

With every class thinned to the size m of the smallest, none is. So the held-out scores are set beside those of thinned
supports. What a class of n images gains is taken to grow with its advantage, 1/sqrt(m) - 1/sqrt(n).
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast.classifier.file import Examples
from fsl_fast.classifier.held_out import THINNINGS, HeldOut, score_supports, thinned
from fsl_fast.common.transfers import to_device
from fsl_fast.heads.base import LARGE_SUPPORT, Head

OWN_IN_RESERVE = 1e-3
NEARLY_EVEN = 1.1  # the largest class over the smallest, up to which a large support needs no offsets
FEWEST_THINNINGS = 2
HALF_TRUSTED_IMAGES = 20  # with so many, a class's own gain counts as much as the trend over all classes


def size_offsets(head: Head, examples: Examples, held: HeldOut, seed: int) -> tuple[Tensor, Tensor]:
    """The offsets [ways], and those [n,ways] that apply to each held-out image, whose class is then one short.

    Each of the two rules leaves the small classes short under some head, so the larger offset is taken.
    """
    counts, own = examples.labels.bincount(), examples.labels[held.rows]
    fewest = int(counts.min())
    is_large = len(examples.labels) > LARGE_SUPPORT
    # Holding out one image must leave a larger class to learn from.
    if int(counts.max()) <= max(fewest + 1, NEARLY_EVEN * fewest if is_large else 0):
        return torch.zeros_like(held.scores[0]), torch.zeros_like(held.scores)
    # Large supports cost more and vary less, so fewer are drawn.
    draws = max(FEWEST_THINNINGS, min(THINNINGS, int(THINNINGS * (LARGE_SUPPORT / 2 / (fewest * len(counts))) ** 2)))
    support = thinned(examples.labels, fewest, draws if is_large else THINNINGS, seed)
    thin_scores = score_supports(head, examples, support, held.rows.expand(len(support), -1), seed)
    # How far each class leads the smallest ones, [n,ways] and [draws,n,ways].
    leads, thin_leads = (x - x[..., counts == fewest].mean(-1, keepdim=True) for x in (held.scores, thin_scores))
    unseen = support.new_ones(len(support), len(examples.labels)).scatter_(1, support, 0).bool()[:, held.rows]
    advantages = fewest**-0.5 - counts**-0.5
    held_advantages = (fewest**-0.5 - (counts - F.one_hot(own, len(counts))) ** -0.5).clamp(min=0)

    gains = (unseen[..., None] * (leads - thin_leads)).sum(0) / unseen.sum(0).clamp(min=1)[:, None]
    slopes, slopes_without = _by_mean_gain(gains, own, unseen.any(0) / counts[own], held_advantages)
    more = _by_spread(leads, thin_leads, unseen, own, counts, slopes).clamp(min=0)
    return (slopes + more) * advantages, (slopes_without + more) * held_advantages


def _by_mean_gain(gains: Tensor, own: Tensor, weights: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
    """Offsets per unit of advantage, midway between a class's mean gain on other classes' images and that on its own.

    They are [ways] from all held-out images, and [n,ways] from all but each.
    """
    is_own = F.one_hot(own, gains.shape[1])
    # Two classes may leave one with no other's images to gain on; its own then stand in.
    slopes, slopes_without = _slopes(advantages, gains, weights[:, None] * (1 - is_own + OWN_IN_RESERVE * is_own))
    on_own = (is_own * advantages).sum(1), (is_own * (gains - slopes * advantages)).sum(1)
    further, further_without = _slopes(*on_own, weights)
    return slopes + further / 2, slopes_without + further_without[:, None] / 2


def _slopes(x: Tensor, y: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Least squares through the origin, down the rows: from all of them, and from all but each."""
    # Taking one row from a sum cancels in float32, and not every GPU has float64.
    products, squares = (weights * x * y).cpu().double(), (weights * x * x).cpu().double()
    whole = products.sum(0) / squares.sum(0).clamp(min=1e-12)
    without = (products.sum(0) - products) / (squares.sum(0) - squares).clamp(min=1e-12)
    return to_device(whole.float(), x.device), to_device(without.float(), x.device)


def _by_spread(
    leads: Tensor, thin_leads: Tensor, unseen: Tensor, own: Tensor, counts: Tensor, slopes: Tensor
) -> Tensor:
    """What to add to the `slopes` [ways] to leave a class's own images as many deviations ahead as when thinned.

    A head that has seen many images of a class scores them all alike, and so draws its border far beyond them. That
    does not show in the mean of their scores.
    """
    fewest = int(counts.min())
    larger = (counts > fewest + 1).nonzero()[:, 0]
    moments = []
    for label in larger.tolist():
        full, thin = leads[own == label, label], thin_leads[..., label][unseen & (own == label)]
        moments.append(torch.stack([*torch.var_mean(full, correction=0), *torch.var_mean(thin, correction=0)]))
    variances, means, thin_variances, thin_means = torch.stack(moments).T
    sizes = counts[larger].float()
    scale = (sizes @ variances / (sizes @ thin_variances).clamp(min=1e-12)).sqrt()
    advantages = fewest**-0.5 - (sizes - 1) ** -0.5
    gains = means - scale * thin_means - slopes[larger] * advantages
    trend = _slopes(advantages, gains, sizes)[0]
    trust = sizes / (sizes + HALF_TRUSTED_IMAGES)
    return trend.repeat(len(counts)).index_copy(0, larger, trend.lerp(gains / advantages, trust))
