"""Re-ranked distances (Li et al. 2022, "Ranking Distance Calibration for Cross-Domain Few-Shot Learning").

docs/methods.md says how much of the paper this covers.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fsl_fast.common.arrays import unit
from fsl_fast.common.options import Count
from fsl_fast.heads.base import Features, Fitted, VectorHead, nearest
from fsl_fast.ops.episodes import class_means, membership
from fsl_fast.ops.rows import inverse_lengths

ROUNDS = 3, 2  # before the first test of the result, and before the last
LIFT = 1e-5  # of the trace, added to each eigenvalue so that the iteration's columns stay independent
TOLERANCE = 1e-4  # of an eigenvector's residual, relative to its value


def _reciprocal(distances: Tensor, k: int) -> Tensor:
    """1 where each of two points is among the other's `k` nearest, or is the other."""
    near = nearest(distances, k + 1)
    return (near & near.mT).to(distances.dtype)


def _leading(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The eigenvalues of the largest size, and their vectors."""
    values, vectors = torch.linalg.eigh(matrix.nan_to_num())
    order = values.abs().argsort(descending=True)[:count]
    return values[order], vectors[:, order]


def _iterated(points: Tensor, count: int) -> Tensor | None:
    """The leading eigenvectors of tanh(X^T X) by subspace iteration, or None if that has not found them.

    The matrix is near X^T X, so they are near the span of the points, which is therefore where it starts.
    """
    matrix, chance = (points.T @ points).tanh_(), torch.Generator().manual_seed(0)
    basis = torch.cat([points.T, torch.randn(len(matrix), count, generator=chance, dtype=points.dtype)], 1)
    lift = LIFT * matrix.trace().item()
    for rounds in ROUNDS:
        for _ in range(rounds):
            precise = torch.addmm(basis, matrix, basis, beta=lift).double()
            factor = torch.linalg.cholesky_ex(precise.T @ precise, upper=True).L
            basis = torch.linalg.solve_triangular(factor, precise, upper=True, left=False).to(points.dtype)
        image = matrix @ basis
        values, mixture = (x.to(points.dtype) for x in _leading((basis.T @ image).double(), count))
        vectors = basis @ mixture
        errors = (image @ mixture - values * vectors).norm(dim=0) / values.abs()
        if ((errors < TOLERANCE) & ((vectors.norm(dim=0) - 1).abs() < TOLERANCE)).all():
            return vectors
    return None


def _subspace(points: Tensor, dimensions: int) -> Tensor:
    """[n,D] on the leading singular vectors of tanh(X^T X). One episode at a time, since that matrix is D x D."""
    few = (
        points.is_cpu
        and points.dtype == torch.float32
        and dimensions < len(points) <= points.shape[1] * 2 // 3 - dimensions
    )
    if few and (vectors := _iterated(points, dimensions)) is not None:
        return points.double() @ vectors.double()
    points = points.double()  # a few sparse points leave so many eigenvalues at zero that float32 does not converge
    return points @ _leading((points.T @ points).tanh(), dimensions)[1]


class RDC(VectorHead):
    """The least mean distance to a class's support. Alone, a query has no neighbours, and it is the plain distance."""

    transductive = needs_every_class = True

    def __init__(self, *, k: Count = 10, smoothing: Count = 8, dimensions: Count = 64) -> None:
        super().__init__()
        self.k, self.smoothing, self.dimensions = k, smoothing, dimensions

    def calibrate(self, points: Tensor) -> Tensor:
        """[E,n,n]: the mean of the Euclidean distance and the Jaccard distance between two points' neighbourhoods."""
        points = points.double()  # a root of a small squared distance magnifies its rounding
        products = points @ points.mT
        scales = inverse_lengths(products.diagonal(dim1=1, dim2=2))[:, None]
        cosines = products * scales * scales.mT
        squares = cosines.diagonal(dim1=1, dim2=2)[:, None]
        distances = (squares + squares.mT - 2 * cosines).clamp(min=0).sqrt()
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
