"""SimpleShot (Wang et al. 2019, "Revisiting Nearest-Neighbor Classification for Few-Shot Learning")."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from fsl_fast.common.arrays import squared_distances, unit
from fsl_fast.heads.base import Features, Fitted, VectorHead
from fsl_fast.ops.episodes import class_means


class SimpleShot(VectorHead):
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

    def solve(self, support: Tensor, labels: Tensor, ways: int, queries: Tensor) -> Tensor:
        return self.score(self.fit([support], labels, ways), [queries])
