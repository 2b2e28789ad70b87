"""MatchingNet (Vinyals et al. 2016, "Matching Networks for One Shot Learning")."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from fsl_fast import heads
from fsl_fast.methods.base import EpisodeBatch, Method
from fsl_fast.methods.recipe import PretrainedRecipe


class MatchingNet(Method[PretrainedRecipe]):
    recipe_type = PretrainedRecipe
    static_loss = True
    default_backbone = "resnet10"

    def build(self) -> None:
        self.head = heads.create("matching", width=self.width)

    def loss(self, batch: EpisodeBatch) -> Tensor:
        log_probabilities = self.head([self.embed(batch.images)], batch.episodes)
        return F.nll_loss(log_probabilities.flatten(0, 1), batch.answers.flatten())
