"""A new method: Baseline, with a loss term that draws each vector towards its class's centre (Wen et al. 2016).

fsl-fast train --plugin centre_loss.py --method centre-loss --set weight=0.05 --data miniimagenet --out runs/centre
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

import fsl_fast
from fsl_fast.methods import Baseline, Batch, BatchRecipe


@dataclass(frozen=True, kw_only=True)
class CentreRecipe(BatchRecipe):
    """Its fields are the method's settings."""

    weight: float = 0.01


@fsl_fast.register("centre-loss")
class CentreLoss(Baseline):
    recipe_type = CentreRecipe

    def build(self) -> None:
        super().build()
        self.centres = nn.Parameter(torch.zeros(self.classes, self.width))

    def extra_loss(self, features: Tensor, batch: Batch) -> Tensor:
        return self.recipe.weight * (features - self.centres[batch.classes]).square().sum(1).mean()
