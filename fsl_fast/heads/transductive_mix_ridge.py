"""mix-ridge, with the queries informing each other, whatever their classes. docs/transduction.md has the reasons."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast.heads.base import Features, nearest
from fsl_fast.heads.mix_ridge import SCALE, MixRidge, centre, from_cosines, solve
from fsl_fast.ops import Episodes
from fsl_fast.ops.episodes import membership
from fsl_fast.ops.linear_head import in_solver_dtype
from fsl_fast.ops.solving import inverted

ROUNDS = 3
QUERY_PENALTY = 1.0  # a guess is fitted ten times more loosely than a label
NEIGHBOURS, NEIGHBOUR_WEIGHT = 6, 5.0
MOST_TRUST, HALF_TRUSTED_QUERIES = 0.55, 5
LEAN, SPREAD, SHIFT, SHOTS = -2.7, 5.5, -0.8, -3.0  # the exponents in the odds that the queries cover the classes
MOST_QUERIES = 20  # a class, in one group
TINY = 1e-12


def coverage(kernel: Tensor, mass: Tensor, scores: Tensor) -> Tensor:
    """[E] from 0 to 1: how far the queries look like an even mix of the classes.

    Queries of few classes lean one way, are less spread than the support, and lie far from its centre.
    """
    ways, count = scores.shape[1:]
    among = kernel[:, -count:, -count:]
    scarcity = mass.square().sum(1)  # 1 / S where the shots are equal
    shift = among.mean((1, 2))
    spread = (among.diagonal(dim1=1, dim2=2).mean(1) - shift) * count / (count - 1)
    known_spread = 1 / (1 - scarcity).clamp(min=TINY)  # the kernel's scale makes its biased form 1
    signs = (
        (LEAN, scores.mean(2).square().sum(1) / scores.var(2).sum(1).clamp(min=TINY)),
        (SPREAD, spread / known_spread),
        (SHIFT, shift / (known_spread * scarcity + spread / count)),
        (SHOTS, 1 / (scarcity * ways)),
    )
    return torch.stack([exponent * ratio.clamp(min=TINY).log() for exponent, ratio in signs]).sum(0).sigmoid()


def refine(kernel: Tensor, mass: Tensor, members: Tensor, scores: Tensor, penalty: float) -> Tensor:
    """Scores [E,ways,Q], from the inductive ones and a kernel [E,S+Q,S+Q] that is centred on the support."""
    size, (ways, count) = mass.shape[1], scores.shape[1:]
    if count < 2:
        return scores
    identity = torch.eye(size + count, dtype=kernel.dtype, device=kernel.device)
    ridge = torch.cat([penalty / (mass * size), torch.full_like(scores[:, 0], QUERY_PENALTY)], 1)
    inverse = inverted(kernel + torch.diag_embed(ridge))
    # Each query is predicted from all the other images, so that no guess confirms itself.
    regression = (identity - inverse / inverse.diagonal(dim1=1, dim2=2)[:, None])[..., size:]

    lengths = kernel.diagonal(dim1=1, dim2=2)
    k = max(1, min(NEIGHBOURS, (size + count) // (2 * ways)))
    near = nearest((lengths[:, None] - 2 * kernel).masked_fill(identity.bool(), torch.inf), k)
    votes = (near & near.mT)[..., size:].to(kernel.dtype) * (NEIGHBOUR_WEIGHT / k)

    covered = coverage(kernel, mass, scores)[:, None, None]
    trust, refined = MOST_TRUST * count / (count + HALF_TRUSTED_QUERIES * ways), scores
    for _ in range(ROUNDS):
        guesses = refined.softmax(1) - 1 / ways
        targets = torch.cat([members - 1 / ways, guesses], 2)
        # If the queries cover the classes, a lean towards one is the support's bad luck; if not, it is the truth.
        lean = covered * guesses.sum(2, keepdim=True) / (size + count)
        refined = scores.lerp(SCALE * (targets - lean) @ regression + targets @ votes, trust)
    return refined


class TransductiveMixRidge(MixRidge):
    transductive = True

    def forward(self, bank: Features, episodes: Episodes) -> Tensor:
        episodes = episodes.over(bank[0])
        groups = math.ceil(episodes.query.shape[1] / (MOST_QUERIES * episodes.ways))
        if groups <= 1:
            return self.together(bank, episodes)
        # Groups keep the cost linear, and the episode of the size that the constants were chosen at. They are split
        # by the inductive scores, so each has the mix of the whole, and the queries' order does not matter.
        scores = super().forward(bank, episodes)
        confidence, guesses = in_solver_dtype(scores).softmax(2).max(2)
        order = (2 * guesses + confidence).argsort(1)
        for places in (order[:, first::groups] for first in range(groups)):
            group = episodes.with_rows(episodes.support, episodes.query.gather(1, places), len(bank[0]))
            scores.scatter_(1, places[..., None].expand(-1, -1, episodes.ways), self.together(bank, group))
        return scores

    def together(self, bank: Features, episodes: Episodes) -> Tensor:
        size, count = episodes.support.shape[1], episodes.query.shape[1]

        def score(cosines: Tensor, labels: Tensor) -> Tensor:
            solution = solve(cosines[..., :size, :size], labels, episodes.ways, self.penalty)
            kernel = centre((solution.scales[..., None, None] * cosines).sum(1), F.pad(solution.mass, (0, count)))
            scores = kernel[:, size:, :size] @ solution.dual + solution.offset
            members = membership(labels, episodes.ways).to(kernel.dtype)
            return refine(kernel, solution.mass, members, scores.mT, self.penalty).mT

        return from_cosines(score, bank, episodes, columns=size + count, copies=2)
