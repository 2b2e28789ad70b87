"""Image-to-class nearest neighbours of local descriptors (Li et al. 2019, DN4)."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast import ops
from fsl_fast.backbones import MAP
from fsl_fast.common.options import Count
from fsl_fast.heads.base import Features, Fitted, Head


class DN4(Head):
    """Each position of a query adds its `k` best cosines with a class; fewer on a map of under `k` positions."""

    needs = (MAP,)
    exports_episodes = True

    def __init__(self, *, k: Count = 3) -> None:
        super().__init__()
        self.k = k

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        descriptors = F.normalize(support[0], dim=-1)
        return {f"class{label}": descriptors[labels == label].flatten(0, 2) for label in range(ways)}

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        descriptors = F.normalize(queries[0].flatten(1, 2), dim=-1)
        k = min(self.k, descriptors.shape[1])
        best = [(descriptors @ fitted[f"class{label}"].T).topk(k).values for label in range(len(fitted))]
        return torch.stack([cosines.sum((1, 2)) for cosines in best], 1)

    def forward(self, bank: Features, episodes: ops.Episodes) -> Tensor:
        descriptors = bank[0].flatten(1, 2)
        return ops.dn4_logits(descriptors, episodes, min(self.k, descriptors.shape[1]))
