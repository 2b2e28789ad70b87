"""LaplacianShot (Ziko et al. 2020, "Laplacian Regularized Few-Shot Learning")."""

from __future__ import annotations

import torch
from torch import Tensor

from fsl_fast.common.arrays import squared_distances, unit
from fsl_fast.heads.base import Features, Fitted, nearest
from fsl_fast.heads.bd_cspn import BDCSPN


class LaplacianShot(BDCSPN):
    """Distances to BD-CSPN's prototypes, plus `weight` times the beliefs of each query's nearest `neighbours`."""

    def __init__(self, *, steps: int = 20, neighbours: int = 2, weight: float = 0.7, shift: bool = True) -> None:
        super().__init__(shift=shift)
        self.steps, self.neighbours, self.weight = steps, neighbours, weight

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        return -squared_distances(unit(queries[0]), fitted["prototypes"])

    def solve(self, support: Tensor, labels: Tensor, ways: int, queries: Tensor) -> Tensor:
        points = unit(queries)
        distances = squared_distances(points, points)
        distances.diagonal(dim1=1, dim2=2).fill_(torch.inf)
        graph = self.weight * nearest(distances, min(self.neighbours, points.shape[1] - 1)).to(points.dtype)
        scores = own = super().solve(support, labels, ways, queries)
        for _ in range(self.steps):
            scores = torch.baddbmm(own, graph, scores.softmax(-1))
        return scores
