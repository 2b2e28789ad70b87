"""Logistic regression on unit-length features (Tian et al. 2020, "Rethinking Few-Shot Image Classification")."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from fsl_fast import ops
from fsl_fast.common.options import Positive
from fsl_fast.heads.base import Features, Fitted, LinearHead, compact
from fsl_fast.ops.logistic_logits import fit_logistic


class Logistic(LinearHead):
    """`c` is the inverse strength of the penalty, as in scikit-learn."""

    def __init__(self, *, c: Positive = 1.0) -> None:
        super().__init__()
        self.c = c

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        weight, bias = fit_logistic(F.normalize(support[0]), labels, ways, self.c)
        return {"weight": weight, "bias": bias}

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        return super().score(fitted, [F.normalize(queries[0])])

    def forward(self, bank: Features, episodes: ops.Episodes) -> Tensor:
        (vectors,), episodes = compact(bank, episodes)
        return ops.logistic_logits(F.normalize(vectors), episodes, self.c)
