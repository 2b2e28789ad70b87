"""The nearest class mean (Snell et al. 2017, "Prototypical Networks for Few-shot Learning")."""

from __future__ import annotations

from typing import Literal

from torch import Tensor

from fsl_fast import ops
from fsl_fast.heads.base import Features, Fitted, Head
from fsl_fast.ops.episodes import class_means
from fsl_fast.ops.prototype_logits import prototype_scores


class Prototype(Head):
    exports_episodes = True

    def __init__(self, *, metric: Literal["euclidean", "cosine"] = "euclidean") -> None:
        super().__init__()
        self.metric = metric

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        return {"prototypes": class_means(support[0], labels, ways)}

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        return prototype_scores(queries[0], fitted["prototypes"], cosine=self.metric == "cosine")

    def forward(self, bank: Features, episodes: ops.Episodes) -> Tensor:
        return ops.prototype_logits(bank[0], episodes, self.metric)
