"""PT-MAP (Hu et al. 2020, "Leveraging the Feature Distribution in Transfer-based Few-Shot Learning")."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fsl_fast.common.arrays import squared_distances, unit
from fsl_fast.common.options import Fraction, Positive
from fsl_fast.heads.base import Features, Fitted, VectorHead, signed_power
from fsl_fast.ops.episodes import class_means, membership
from fsl_fast.ops.solving import solved
from fsl_fast.ops.transduce import prototype_shares

FLOOR = 1e-6
TOLERANCE = 1e-7  # of a class's share of the queries
MOST_ROUNDS = 100
LONGEST_STEP = 2.0


def balance(logits: Tensor, offsets: Tensor) -> Tensor:
    """Offsets [E,ways,1] under which the softmax of logits [E,ways,Q] gives every class Q / ways of the queries.

    Sinkhorn's iteration alone needs thousands of rounds once beliefs are sharp. There are only `ways` unknowns, so
    each of its steps is followed by a damped one of Newton's, and a few rounds do.
    """
    share = logits.shape[2] / logits.shape[1]
    for _ in range(MOST_ROUNDS):
        lacking = math.log(share) - (logits + offsets).log_softmax(1).logsumexp(2, keepdim=True)
        if not (lacking.abs() > TOLERANCE).any():
            break
        offsets = offsets + lacking
        beliefs = (logits + offsets).softmax(1)
        counts = beliefs.sum(2)
        damping = (share - counts).norm(dim=1, keepdim=True) / LONGEST_STEP + TOLERANCE
        hessian = torch.diag_embed(counts + damping) - beliefs @ beliefs.mT
        offsets = offsets + solved(hessian, share - counts[..., None])
    return offsets


class PTMAP(VectorHead):
    """Queries are shared equally among the classes by optimal transport, and the prototypes move towards their shares.

    Features are raised to `power`. With `centre`, they are then given unit length before and after the support and
    the queries are each centred; a query alone takes the support's centre.
    """

    transductive = assumes_balance = True

    def __init__(
        self,
        *,
        steps: int = 10,
        rate: Fraction = 0.2,
        sharpness: Positive = 10.0,
        power: Positive = 0.5,
        centre: bool = True,
    ) -> None:
        super().__init__()
        self.steps, self.rate, self.sharpness, self.power, self.centre = steps, rate, sharpness, power, centre

    def prepare(self, x: Tensor, origin: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The points, and the origin that they were centred on."""
        x = signed_power(x, self.power, FLOOR)
        x = unit(x) if self.centre else x
        origin = x.mean(-2, keepdim=True) if origin is None else origin
        return unit(x - origin) if self.centre else x, origin

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        points, origin = self.prepare(support[0])
        return {"origin": origin, "prototypes": class_means(points, labels, ways)}

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        return -self.sharpness * squared_distances(self.prepare(queries[0], fitted["origin"])[0], fitted["prototypes"])

    def solve(self, support: Tensor, labels: Tensor, ways: int, queries: Tensor) -> Tensor:
        points, size = torch.cat([self.prepare(x)[0] for x in (support, queries)], 1).double(), support.shape[1]
        members = membership(labels, ways).double()
        prototypes = class_means(points[:, :size], labels, ways)
        offsets = torch.zeros_like(prototypes[..., :1])
        for step in range(self.steps + 1):
            # Of a squared distance, no softmax sees the query's own term.
            logits = self.sharpness * (2 * prototypes @ points[:, size:].mT - prototypes.square().sum(2, keepdim=True))
            offsets = balance(logits, offsets)
            scores = (logits + offsets).log_softmax(1)
            if step < self.steps:
                prototypes = prototypes.lerp(prototype_shares(members, scores.exp().mT) @ points, self.rate)
        return scores.mT
