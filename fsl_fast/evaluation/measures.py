"""How far a target's features lie from the source's, and how tightly its classes gather.

The projector paper names these measures without defining them. The definitions are this project's.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

VARIANCE_FLOOR = 1e-6  # a channel that a ReLU has shut is constant


class Gaussian(NamedTuple):
    mean: Tensor
    variance: Tensor


class Spread(NamedTuple):
    d1: float
    v: float
    r: float


def fit_gaussian(features: Tensor) -> Gaussian:
    variance, mean = torch.var_mean(features, 0, correction=0)
    return Gaussian(mean.double(), variance.double() + VARIANCE_FLOOR)


def kl_divergence(source: Gaussian, target: Gaussian) -> float:
    """KL(source || target) of diagonal Gaussians, as a mean over the dimensions so that widths compare."""
    ratio = source.variance / target.variance
    return 0.5 * (ratio - ratio.log() - 1 + (source.mean - target.mean) ** 2 / target.variance).mean().item()


def spread(features: Tensor, labels: Tensor) -> Spread:
    """With t an image's distance to the mean of its class, and each class weighted alike:

    D1 is the mean of t, V is its variance within a class, and r is D1 over the mean distance between class means.
    """
    centres, moments = [], []
    for label in labels.unique():
        members = features[labels == label].double()
        centres.append(members.mean(0))
        moments.append(torch.stack(torch.var_mean((members - centres[-1]).norm(dim=1), correction=0)))
    v, d1 = torch.stack(moments).mean(0)
    return Spread(d1.item(), v.item(), (d1 / torch.pdist(torch.stack(centres)).mean()).item())
