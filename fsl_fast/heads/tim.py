"""TIM (Boudiaf et al. 2020, "Transductive Information Maximization for Few-Shot Learning").

And alpha-TIM (Veilleux et al. 2021, "Realistic Evaluation of Transductive Few-Shot Learning").
"""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from fsl_fast.common.arrays import unit
from fsl_fast.common.options import Positive
from fsl_fast.heads.base import Features, Fitted, VectorHead
from fsl_fast.ops import Episodes, native
from fsl_fast.ops.cpu.launching import prepare
from fsl_fast.ops.episodes import class_means, membership
from fsl_fast.ops.limits import ROUNDS
from fsl_fast.ops.rows import reads_in_place

Metric = Literal["cosine", "euclidean"]
BETAS, EPS = (0.9, 0.999), 1e-8  # Adam's
FLOOR = 1e-12


def entropy_slope(p: Tensor, order: float) -> Tensor:
    """dH/dp, up to a constant, which no softmax sees."""
    return -(p + FLOOR).log() if order == 1 else (p + FLOOR) ** (order - 1) * (order / (1 - order))


class TIM(VectorHead):
    """Adam moves the prototypes down `labelled` CE(support) - `marginal` H(mean p) + `conditional` mean H(p).

    The gradient is written out, so a step is two matrix products for all episodes. Logits are [E,ways,n], since a
    softmax over a short last axis is slow.
    """

    transductive = assumes_balance = True

    def __init__(
        self,
        *,
        steps: int = 50,
        lr: Positive = 1e-4,
        temperature: Positive = 10.0,
        labelled: float = 1.0,
        marginal: float = 1.0,
        conditional: float = 0.1,
        metric: Metric = "cosine",
    ) -> None:
        super().__init__()
        self.steps, self.lr, self.temperature, self.metric = steps, lr, temperature, metric
        self.labelled, self.marginal, self.conditional = labelled, marginal, conditional

    def order(self, shots: float) -> float:
        """Of both entropies. Tsallis's of order 1 is Shannon's."""
        return 1.0

    def logits(self, prototypes: Tensor, points: Tensor) -> Tensor:
        if self.metric == "cosine":
            return self.temperature * (unit(prototypes) @ points.mT)
        return self.temperature * (prototypes @ points.mT - prototypes.square().sum(-1, keepdim=True) / 2)

    def gradient(self, prototypes: Tensor, points: Tensor, members: Tensor) -> Tensor:
        ways, size = members.shape[1:]
        order = self.order(size / ways)
        known, beliefs = self.logits(prototypes, points).softmax(1).tensor_split([size], 2)
        slopes = self.conditional * entropy_slope(beliefs, order)
        slopes -= self.marginal * entropy_slope(beliefs.mean(2, keepdim=True), order)
        slopes -= (slopes * beliefs).sum(1, keepdim=True)
        by_logit = torch.cat([(known - members) * (self.labelled / size), beliefs * slopes / beliefs.shape[2]], 2)
        by_logit *= self.temperature
        pull = by_logit @ points
        if self.metric == "euclidean":
            return pull.addcmul_(by_logit.sum(2, keepdim=True), prototypes, value=-1)
        squares = prototypes.square().sum(2, keepdim=True).clamp(min=FLOOR)
        return pull.addcmul_((pull * prototypes).sum(2, keepdim=True) / squares, prototypes, value=-1) * squares.rsqrt()

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        return {"prototypes": class_means(unit(support[0]), labels, ways)}

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        return self.logits(fitted["prototypes"], unit(queries[0])).mT

    @torch.no_grad()
    def forward(self, bank: Features, episodes: Episodes) -> Tensor:
        """csrc/cpu/tim_logits.h is `solve` on a thread for each episode. A subclass may have changed the steps."""
        if not (type(self) in (TIM, AlphaTIM) and reads_in_place(bank[0]) and 0 <= self.steps <= ROUNDS):
            return super().forward(bank, episodes)
        vectors, indices, logits = prepare(bank[0], *episodes.over(bank[0]).arguments)
        order = self.order(episodes.support.shape[1] / episodes.ways)
        numbers = self.lr, self.temperature, self.labelled, self.marginal, self.conditional, order
        native.call("tim_logits", vectors, indices, self.steps, *map(float, numbers), self.metric == "cosine", logits)
        return logits

    @torch.no_grad()
    def solve(self, support: Tensor, labels: Tensor, ways: int, queries: Tensor) -> Tensor:
        points, members = unit(torch.cat([support, queries], 1)), membership(labels, ways).to(support.dtype)
        prototypes = class_means(points[:, : support.shape[1]], labels, ways)
        mean, square = torch.zeros_like(prototypes), torch.zeros_like(prototypes)
        for step in range(1, self.steps + 1):
            gradient = self.gradient(prototypes, points, members)
            mean.lerp_(gradient, 1 - BETAS[0])
            square.lerp_(gradient.square_(), 1 - BETAS[1])
            first, second = 1 - BETAS[0] ** step, (1 - BETAS[1] ** step) ** 0.5
            prototypes.addcdiv_(mean, square.sqrt().add_(EPS * second), value=-self.lr * second / first)
        return self.logits(prototypes, points[:, support.shape[1] :]).mT


class AlphaTIM(TIM):
    """Both entropies are Tsallis's of order `alpha`, which pulls less towards balance than Shannon's, of order 1.

    By default it is the authors' 2 at one shot and 7 at five or more, with a straight line between.
    """

    def __init__(
        self,
        *,
        alpha: Positive | None = None,
        steps: int = 1000,
        lr: Positive = 1e-4,
        temperature: Positive = 15.0,
        metric: Metric = "euclidean",
    ) -> None:
        super().__init__(steps=steps, lr=lr, temperature=temperature, conditional=1.0, metric=metric)
        self.alpha = alpha

    def order(self, shots: float) -> float:
        return self.alpha or min(7.0, 2 + 1.25 * (shots - 1))
