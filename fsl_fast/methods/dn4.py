"""DN4 (Li et al. 2019, "Revisiting Local Descriptor based Image-to-Class Measure for Few-shot Learning")."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fsl_fast import heads
from fsl_fast.backbones import MAP
from fsl_fast.common.options import Count, Positive
from fsl_fast.methods.base import EpisodeBatch, Method
from fsl_fast.methods.recipe import EpisodicRecipe, Optimizer, Schedule


@dataclass(frozen=True, kw_only=True)
class DN4Recipe(EpisodicRecipe):
    optimizer: Optimizer = "adam"
    lr: Positive = 0.001
    weight_decay: float = 0.0
    schedule: Schedule = "halve"
    k: Count = 3


class DN4(Method[DN4Recipe]):
    recipe_type = DN4Recipe
    static_loss = True
    projects = MAP

    @staticmethod
    def backbone_options(backbone: str) -> dict[str, Any]:
        changes: dict[str, dict[str, Any]] = {"conv64f": {"slope": 0.2, "pools": 3}, "resnet18": {"last_stride": 1}}
        return changes.get(backbone, {})

    def build(self) -> None:
        self.head = heads.create("dn4", k=self.recipe.k)

    def loss(self, batch: EpisodeBatch) -> Tensor:
        return batch.query_loss(self.head([self.embed(batch.images)], batch.episodes))
