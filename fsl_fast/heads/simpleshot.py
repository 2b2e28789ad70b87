"""SimpleShot (Wang et al. 2019, "Revisiting Nearest-Neighbor Classification for Few-Shot Learning")."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from fsl_fast.common.arrays import squared_distances, unit
from fsl_fast.heads.base import Features, Fitted, RowHead
from fsl_fast.ops.episodes import class_means
from fsl_fast.ops.rows import inverse_lengths, row_products, row_sums


class SimpleShot(RowHead):
    """The nearest mean of unit vectors, centred on the support: a model does not keep the paper's source mean."""

    exports_episodes = True

    def __init__(self, *, centre: bool = True, metric: Literal["cosine", "euclidean"] = "cosine") -> None:
        super().__init__()
        self.centre, self.metric = centre, metric

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        mean = support[0].mean(-2, keepdim=True)
        origin = mean if self.centre else torch.zeros_like(mean)
        return {"origin": origin, "prototypes": class_means(unit(support[0] - origin), labels, ways)}

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        points, prototypes = unit(queries[0] - fitted["origin"]), fitted["prototypes"]
        return points @ unit(prototypes).mT if self.metric == "cosine" else -squared_distances(points, prototypes)

    def solve(self, vectors: Tensor, support: Tensor, members: Tensor, query: Tensor) -> Tensor:
        shots = members.sum(2, keepdim=True)
        origin = (
            row_sums(vectors, support, members.sum(1, keepdim=True) / shots.sum(1, keepdim=True))
            if self.centre
            else None
        )
        scales = inverse_lengths(row_products(vectors, support, origin=origin)[1])
        prototypes = row_sums(vectors, support, members / shots * scales, origin)
        products, squares = row_products(vectors, query, prototypes, origin)
        return unit_scores(products, squares, prototypes, cosine=self.metric == "cosine")


def unit_scores(products: Tensor, squares: Tensor, prototypes: Tensor, cosine: bool) -> Tensor:
    """From `row_products`: the cosines [E,ways,Q], or less the squared distances of the queries at unit length."""
    scales, lengths = inverse_lengths(squares), torch.linalg.vector_norm(prototypes, dim=2, keepdim=True).square()
    if cosine:
        return products * scales * inverse_lengths(lengths)
    return (2 * products * scales - squares * scales.square() - lengths).clamp(max=0)
