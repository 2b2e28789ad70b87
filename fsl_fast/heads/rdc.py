"""Re-ranked distances (Li et al. 2022, "Ranking Distance Calibration for Cross-Domain Few-Shot Learning").

docs/methods.md says how much of the paper this covers.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fsl_fast.common.arrays import squared_distances, unit
from fsl_fast.common.options import Count
from fsl_fast.heads.base import Features, Fitted, VectorHead, nearest
from fsl_fast.ops.episodes import class_means, membership


def _reciprocal(distances: Tensor, k: int) -> Tensor:
    """1 where each of two points is among the other's `k` nearest, or is the other."""
    near = nearest(distances, k + 1)
    return (near & near.mT).to(distances.dtype)


def _subspace(points: Tensor, dimensions: int) -> Tensor:
    """[n,D] on the leading singular vectors of tanh(X^T X). One episode at a time, since that matrix is D x D."""
    points = points.double()  # a few sparse points leave so many eigenvalues at zero that float32 does not converge
    values, vectors = torch.linalg.eigh((points.T @ points).tanh().nan_to_num())
    return points @ vectors[:, values.abs().argsort(descending=True)[:dimensions]]


class RDC(VectorHead):
    """The least mean distance to a class's support. Alone, a query has no neighbours, and it is the plain distance."""

    transductive = needs_every_class = True

    def __init__(self, *, k: Count = 10, smoothing: Count = 8, dimensions: Count = 64) -> None:
        super().__init__()
        self.k, self.smoothing, self.dimensions = k, smoothing, dimensions

    def calibrate(self, points: Tensor) -> Tensor:
        """[E,n,n]: the mean of the Euclidean distance and the Jaccard distance between two points' neighbourhoods."""
        points = unit(points.double())  # a root of a small squared distance magnifies its rounding
        distances = squared_distances(points, points).sqrt()
        distances.diagonal(dim1=1, dim2=2).fill_(-1e-12)  # a point is its own nearest, even beside its copies
        wide, narrow = _reciprocal(distances, self.k), _reciprocal(distances, self.k // 2)
        mostly_inside = 3 * wide @ narrow > 2 * narrow.sum(-1)[:, None]
        weights = (-distances).exp() * (wide + (wide * mostly_inside) @ narrow > 0)
        near = nearest(distances, self.smoothing).to(distances.dtype)
        codes = (near / near.sum(-1, keepdim=True)) @ (weights / weights.sum(-1, keepdim=True))
        # Each code sums to 1, so the sums of minima and of maxima are 1 - half and 1 + half of the L1 distance.
        apart = torch.cdist(codes, codes, p=1)
        return (distances + 2 * apart / (2 + apart)) / 2

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        members = membership(labels, ways).to(support[0].dtype)
        return {"points": unit(support[0]), "shares": members / members.sum(1, keepdim=True)}

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        distances = (unit(queries[0])[:, None] - fitted["points"]).square().sum(-1).sqrt()
        return -distances @ fitted["shares"].T

    def solve(self, support: Tensor, labels: Tensor, ways: int, queries: Tensor) -> Tensor:
        points, size = unit(torch.cat([support, queries], 1)), support.shape[1]
        projected = torch.stack([_subspace(episode, self.dimensions) for episode in points])
        distances = (self.calibrate(points) + self.calibrate(projected)) / 2
        return -class_means(distances[:, :size, size:], labels, ways).mT
