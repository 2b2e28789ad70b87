"""BD-CSPN (Liu et al. 2020, "Prototype Rectification for Few-Shot Learning")."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast.common.arrays import unit
from fsl_fast.heads.base import Features, Fitted, RowHead
from fsl_fast.heads.simpleshot import unit_scores
from fsl_fast.ops.episodes import class_means
from fsl_fast.ops.rows import inverse_lengths, row_products, row_sums


def rectify(vectors: Tensor, support: Tensor, members: Tensor, query: Tensor, shift: bool) -> Tensor:
    """Prototypes [E,ways,D] that each query has joined the nearest of, with every member weighted by exp(cosine).

    Points are unit vectors, and the queries' are then shifted. Neither is ever made: both go into the weights.
    """
    rows, (ways, size), count = torch.cat([support, query], 1), members.shape[1:], query.shape[1]
    squares = row_products(vectors, rows)[1]
    scales, is_query = inverse_lengths(squares), (torch.arange(size + count, device=rows.device) >= size).to(squares)
    to_shift = shift * ((1 - is_query) / size - is_query / max(1, count))
    means = torch.cat([F.pad(members / members.sum(2, keepdim=True), (0, count)), to_shift.expand_as(scales)], 1)
    centres = row_sums(vectors, rows, means * scales)  # of the classes, and then the shift
    along = centres @ centres[:, ways:].mT
    products = row_products(vectors, rows, centres)[0] * scales
    shifted_squares = squares * scales.square() + is_query * (2 * products[:, ways:] + along[:, ways:])
    cosines = (products[:, :ways] + is_query * along[:, :ways]) * inverse_lengths(shifted_squares)
    cosines = cosines * inverse_lengths(torch.linalg.vector_norm(centres[:, :ways], dim=2, keepdim=True).square())
    guesses = cosines[..., size:].max(1, keepdim=True).indices == torch.arange(ways, device=rows.device)[:, None]
    weights = cosines.exp() * torch.cat([members, guesses], 2)
    weights = weights / weights.sum(2, keepdim=True)
    return row_sums(vectors, rows, (weights + weights[..., size:].sum(2, keepdim=True) * to_shift) * scales)


class BDCSPN(RowHead):
    """`shift` moves the queries' mean onto the support's, which is right only if both have the same mix of classes."""

    transductive = needs_every_class = cosine = True

    def __init__(self, *, shift: bool = True) -> None:
        super().__init__()
        self.shift = self.assumes_balance = shift

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        return {"prototypes": class_means(unit(support[0]), labels, ways)}

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        return unit(queries[0]) @ unit(fitted["prototypes"]).mT

    def solve(self, vectors: Tensor, support: Tensor, members: Tensor, query: Tensor) -> Tensor:
        prototypes = rectify(vectors, support, members, query, self.shift)
        return unit_scores(*row_products(vectors, query, prototypes), prototypes, self.cosine)
