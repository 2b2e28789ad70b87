"""RelationNet (Sung et al. 2018, "Learning to Compare: Relation Network for Few-Shot Learning")."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from fsl_fast import heads
from fsl_fast.backbones import MAP
from fsl_fast.methods.base import EpisodeBatch, Method
from fsl_fast.methods.precision import full_precision
from fsl_fast.methods.recipe import PretrainedRecipe


class RelationNet(Method[PretrainedRecipe]):
    recipe_type = PretrainedRecipe
    static_loss = True
    default_backbone = "resnet10"
    projects = MAP

    def build(self) -> None:
        self.head = heads.create("relation", channels=self.width, side=self.shape[0])

    def loss(self, batch: EpisodeBatch) -> Tensor:
        with full_precision(batch.images):  # the backbone too: it is its rounding that the head magnifies
            relations = self.head([self.embed(batch.images)], batch.episodes).sigmoid()
        return F.mse_loss(relations, F.one_hot(batch.answers, batch.episodes.ways).to(relations.dtype))
