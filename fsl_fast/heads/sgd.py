"""The test-time classifiers of Baseline and Baseline++ (Chen et al. 2019)."""

from __future__ import annotations

import torch
from torch import Tensor

from fsl_fast import ops
from fsl_fast.common.options import Count, Positive
from fsl_fast.heads.base import Features, Fitted, LinearHead
from fsl_fast.ops.sgd_logits import cosine_input, fit_sgd


class Linear(LinearHead):
    """A new linear layer, trained on the support by SGD: 700 steps for 25 images."""

    cosine = False

    def __init__(self, *, epochs: Count = 100, batch: Count = 4, lr: Positive = 0.01) -> None:
        super().__init__()
        self.epochs, self.batch, self.lr = epochs, batch, lr

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        seeds = labels.new_full((), seed, dtype=torch.int64)
        weight, bias = fit_sgd(support[0], labels, ways, seeds, self.cosine, self.epochs, self.batch, self.lr)
        return {"weight": weight, "bias": bias}

    def forward(self, bank: Features, episodes: ops.Episodes) -> Tensor:
        return ops.sgd_logits(bank[0], episodes, self.cosine, self.epochs, self.batch, self.lr)


class Cosine(Linear):
    """The same, with each class's score a learned multiple of its cosine."""

    cosine = True

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        return super().score(fitted, [cosine_input(queries[0])])
