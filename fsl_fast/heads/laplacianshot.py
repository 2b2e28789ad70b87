"""LaplacianShot (Ziko et al. 2020, "Laplacian Regularized Few-Shot Learning")."""

from __future__ import annotations

import torch
from torch import Tensor

from fsl_fast.common.arrays import squared_distances, unit
from fsl_fast.heads.base import CACHE_MARGIN, Features, Fitted
from fsl_fast.heads.bd_cspn import BDCSPN
from fsl_fast.ops import Episodes
from fsl_fast.ops.rows import inverse_lengths, row_gram


class LaplacianShot(BDCSPN):
    """Distances to BD-CSPN's prototypes, plus `weight` times the beliefs of each query's nearest `neighbours`."""

    cosine = False

    def __init__(self, *, steps: int = 20, neighbours: int = 2, weight: float = 0.7, shift: bool = True) -> None:
        super().__init__(shift=shift)
        self.steps, self.neighbours, self.weight = steps, neighbours, weight

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        return -squared_distances(unit(queries[0]), fitted["prototypes"])

    def numbers_a_row(self, vectors: Tensor, episodes: Episodes) -> int:
        return max(CACHE_MARGIN * episodes.query.shape[1] // 2, super().numbers_a_row(vectors, episodes))

    def solve(self, vectors: Tensor, support: Tensor, members: Tensor, query: Tensor) -> Tensor:
        scores = own = super().solve(vectors, support, members, query)
        near = [places[:, None].expand_as(own) for places in self.nearest(vectors, query)]
        for _ in range(self.steps):
            beliefs, scores = scores.softmax(1), own
            for places in near:
                scores = scores.add(beliefs.gather(2, places), alpha=self.weight)
        return scores

    @torch.no_grad()
    def nearest(self, vectors: Tensor, query: Tensor) -> list[Tensor]:
        """[E,Q] for each rank of neighbour."""
        products = row_gram(vectors, query)
        squares = products.diagonal(dim1=1, dim2=2)[:, None]
        scales = inverse_lengths(squares)
        # Of a squared distance, the query's own length decides no rank.
        closeness = torch.addcmul(-squares * scales.square() / 2, products * scales, scales.mT)
        closeness.diagonal(dim1=1, dim2=2).fill_(-torch.inf)
        found = []
        for _ in range(min(self.neighbours, query.shape[1] - 1)):  # quicker than `topk` for a few
            found.append(closeness.max(2).indices)
            closeness.scatter_(2, found[-1][..., None], -torch.inf)
        return found
