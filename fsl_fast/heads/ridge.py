"""Ridge regression of one-hot labels on unit-length features, in closed form (after Bertinetto et al. 2019)."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from fsl_fast import ops
from fsl_fast.common.options import Positive
from fsl_fast.heads.base import Features, Fitted, LinearHead, compact
from fsl_fast.ops.ridge_logits import fit_ridge


class Ridge(LinearHead):
    def __init__(self, *, penalty: Positive = 0.1) -> None:
        super().__init__()
        self.penalty = penalty

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        weight, bias = fit_ridge(F.normalize(support[0]), labels, ways, self.penalty)
        return {"weight": weight, "bias": bias}

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        return super().score(fitted, [F.normalize(queries[0])])

    def forward(self, bank: Features, episodes: ops.Episodes) -> Tensor:
        (vectors,), episodes = compact(bank, episodes)
        return ops.ridge_logits(F.normalize(vectors), episodes, self.penalty)
