"""TPN (Liu et al. 2019, "Learning to Propagate Labels: Transductive Propagation Network for Few-shot Learning")."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

from torch import Tensor

from fsl_fast import heads
from fsl_fast.backbones import MAP
from fsl_fast.common.options import Count, Fraction, Positive
from fsl_fast.heads import tpn
from fsl_fast.methods.base import EpisodeBatch, Method
from fsl_fast.methods.recipe import PretrainedRecipe


@dataclass(frozen=True, kw_only=True)
class TPNRecipe(PretrainedRecipe):
    ata_rate: float = 20.0
    ata_unfiltered: float = 0.6
    neighbours: Count = 20
    alpha: Fraction = 0.99
    sigma: Positive = 0.15


class TPN(Method[TPNRecipe]):
    recipe_type = TPNRecipe
    static_loss = True
    default_backbone = "resnet10"
    projects = MAP

    def build(self) -> None:
        graph = {"neighbours": self.recipe.neighbours, "alpha": self.recipe.alpha, "sigma": self.recipe.sigma}
        self.head = heads.create("tpn", channels=self.width, side=self.shape[0], **graph)
        if self.recipe.projector != "none":
            # Its BN centres the vectors, which parts them so far that the backbone's scale would leave no edges.
            cast(tpn.TPN, self.head).widening = 2.0

    def loss(self, batch: EpisodeBatch) -> Tensor:
        return batch.query_loss(self.head([self.embed(batch.images)], batch.episodes))
