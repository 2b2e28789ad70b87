"""Cross attention between a class's map and a query's (Hou et al. 2019, "Cross Attention Network")."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_fast.backbones import MAP
from fsl_fast.common.errors import InputError
from fsl_fast.common.options import Count
from fsl_fast.heads.base import Features, Fitted, Head, Shapes, check_side
from fsl_fast.ops import Episodes
from fsl_fast.ops.episodes import class_means, in_chunks

SCALE = 7
TEMPERATURE = 0.025


class CAN(Head):
    """Letters: e episode, q query, n class, i and j positions, c channel."""

    needs = (MAP,)
    exports_episodes = True

    def __init__(self, *, side: Count | None = None) -> None:
        super().__init__()
        if side is None:
            raise InputError("The head 'can' is learned in training: it needs a model trained with `method='can'`.")
        self.side = side
        self.kernel = nn.Sequential(nn.Linear(side**2, side), nn.BatchNorm1d(side), nn.ReLU(), nn.Linear(side, side**2))

    def check(self, shapes: Shapes, ways: int) -> None:
        check_side(self, self.side, shapes)

    def attention(self, own: Tensor, other: Tensor) -> Tensor:
        """Weights [e,a,b,i] for the positions of `own` [e,a,i,c] against each of `other` [e,b,j,c].

        The paper's i x j matrix of cosines is only ever averaged, so it is never formed.
        """
        own, other = F.normalize(own, dim=-1), F.normalize(other, dim=-1)
        relevance = torch.einsum("eac,ebjc->eabj", own.mean(2), other)
        kernel = self.kernel(relevance.flatten(0, 2)).view_as(relevance)
        summary = torch.einsum("eabj,ebjc->eabc", kernel, other) / other.shape[2]
        return 1 + (torch.einsum("eaic,eabc->eabi", own, summary) / TEMPERATURE).softmax(-1)

    def attend(self, prototypes: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        """The direction [e,q,n,c] of each attended class map, and the weights [e,q,n,j] of the query's positions."""
        attended = torch.einsum("enqi,enic->eqnc", self.attention(prototypes, queries), prototypes)
        return F.normalize(attended, dim=-1), self.attention(queries, prototypes)

    def logits(self, prototypes: Tensor, queries: Tensor) -> Tensor:
        directions, weights = self.attend(prototypes, queries)
        return SCALE * (F.normalize(weights @ queries, dim=-1) * directions).sum(-1)

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        return {"prototypes": class_maps(support[0], labels, ways)}

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        return self.logits(fitted["prototypes"][None], queries[0].flatten(1, 2)[None])[0]

    def forward(self, bank: Features, episodes: Episodes) -> Tensor:
        (maps,) = bank
        if maps.is_cpu:  # where an episode at a time stays in the cache
            return super().forward(bank, episodes)
        episodes = episodes.over(maps, "maps", "M,H,W,C")

        def score(part: slice) -> Tensor:
            prototypes = class_maps(maps[episodes.support[part]], episodes.labels[part], episodes.ways)
            return self.logits(prototypes, maps[episodes.query[part]].flatten(2, 3))

        return in_chunks(score, episodes.support, episodes.query, (self.side**2 + episodes.ways) * maps.shape[3])


def class_maps(support: Tensor, labels: Tensor, ways: int) -> Tensor:
    """[...,S,H,W,C] -> [...,ways,H*W,C]"""
    return class_means(support.flatten(-3), labels, ways).unflatten(-1, (-1, support.shape[-1]))
