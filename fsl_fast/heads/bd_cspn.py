"""BD-CSPN (Liu et al. 2020, "Prototype Rectification for Few-Shot Learning")."""

from __future__ import annotations

import torch
from torch import Tensor

from fsl_fast.common.arrays import unit
from fsl_fast.heads.base import Features, Fitted, VectorHead
from fsl_fast.ops.episodes import class_means, membership


def rectify(support: Tensor, labels: Tensor, ways: int, queries: Tensor, shift: bool) -> Tensor:
    """Prototypes [E,ways,D] that each query has joined the nearest of, with every member weighted by exp(cosine)."""
    if shift:
        queries = queries + (support.mean(1, keepdim=True) - queries.mean(1, keepdim=True))
    points = torch.cat([support, queries], 1)
    cosines = unit(class_means(support, labels, ways)) @ unit(points).mT
    guesses = cosines[..., support.shape[1] :].argmax(1)
    weights = cosines.exp() * membership(torch.cat([labels, guesses], 1), ways)
    return weights / weights.sum(-1, keepdim=True) @ points


class BDCSPN(VectorHead):
    """`shift` moves the queries' mean onto the support's, which is right only if both have the same mix of classes."""

    transductive = needs_every_class = True

    def __init__(self, *, shift: bool = True) -> None:
        super().__init__()
        self.shift = self.assumes_balance = shift

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        return {"prototypes": class_means(unit(support[0]), labels, ways)}

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        return unit(queries[0]) @ unit(fitted["prototypes"]).mT

    def solve(self, support: Tensor, labels: Tensor, ways: int, queries: Tensor) -> Tensor:
        return self.score({"prototypes": rectify(unit(support), labels, ways, unit(queries), self.shift)}, [queries])
