"""LDP-net's classifier (Zhou et al. 2023, "Revisiting Prototypical Network for Cross Domain Few-Shot Learning")."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from fsl_fast import ops
from fsl_fast.common.options import Count, Positive
from fsl_fast.heads.base import Features, Fitted, LinearHead, compact, nearest, signed_power
from fsl_fast.ops.episodes import class_means, membership
from fsl_fast.ops.logistic_logits import fit_logistic


class LDP(LinearHead):
    """Logistic regression on the roots of the features.

    It is fitted `rounds` more times, on the support and each class's `keep` most confident queries. With one image a
    class, the published code fits on each class's mean of those, where `one_shot=rows` fits on them all.
    """

    former_defaults: ClassVar[dict[str, Any]] = {"one_shot": "rows"}  # what a stored head means if it does not say

    def __init__(
        self, *, c: Positive = 1.0, rounds: int = 0, keep: Count = 10, one_shot: Literal["means", "rows"] = "means"
    ) -> None:
        super().__init__()
        self.c, self.rounds, self.keep, self.one_shot = c, rounds, keep, one_shot
        self.transductive = self.needs_every_class = rounds > 0

    def describe(self) -> dict[str, Any]:
        """Results are keyed by this, so `one_shot` is named only where it changes the formula that they had."""
        options = dict(self.options)
        if not self.rounds or self.one_shot == "rows":
            del options["one_shot"]
        return {"name": self.name, "options": options}

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        weight, bias = fit_logistic(signed_power(support[0], 0.5), labels, ways, self.c)
        return {"weight": weight, "bias": bias}

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        return super().score(fitted, [signed_power(queries[0], 0.5)])

    def forward(self, bank: Features, episodes: ops.Episodes) -> Tensor:
        (vectors,), episodes = compact(bank, episodes.over(bank[0]))
        roots = signed_power(vectors, 0.5)
        scores = ops.logistic_logits(roots, episodes, self.c)
        if not self.rounds:
            return scores
        # The supports grow to different sizes, so each episode goes on alone.
        return torch.stack([self.refit(roots, episodes[e : e + 1], first) for e, first in enumerate(scores)])

    def refit(self, roots: Tensor, episode: ops.Episodes, scores: Tensor) -> Tensor:
        before = None
        for _ in range(self.rounds):
            confidence, guesses = scores.double().log_softmax(1).max(1)
            own = membership(guesses, episode.ways)
            chosen = own & nearest((-confidence).where(own, torch.inf), self.keep)
            if before is not None and torch.equal(chosen, before):
                break
            before, (labels, places) = chosen, chosen.nonzero().T
            support = torch.cat([episode.support, episode.query[:, places]], 1)
            grown = ops.Episodes(support, torch.cat([episode.labels, labels[None]], 1), episode.query, episode.ways)
            if self.one_shot == "means" and episode.support.shape[1] == episode.ways:
                scores = self.scores_from_means(roots, grown)
            else:
                scores = ops.logistic_logits(roots, grown, self.c)[0]
        return scores

    def scores_from_means(self, roots: Tensor, episode: ops.Episodes) -> Tensor:
        means = class_means(roots[episode.support[0]], episode.labels[0], episode.ways)
        bank = torch.cat([means, roots[episode.query[0]]])
        classes, queries = torch.arange(len(bank), device=bank.device)[None].tensor_split([episode.ways], 1)
        return ops.logistic_logits(bank, ops.Episodes(classes, classes, queries, episode.ways), self.c)[0]
