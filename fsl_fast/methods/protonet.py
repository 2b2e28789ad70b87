"""ProtoNet (Snell et al. 2017, "Prototypical Networks for Few-shot Learning")."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fsl_fast import heads
from fsl_fast.common.options import Positive
from fsl_fast.methods.base import EpisodeBatch, Method
from fsl_fast.methods.recipe import EpisodicRecipe


@dataclass(frozen=True, kw_only=True)
class ProtoNetRecipe(EpisodicRecipe):
    lr: Positive = 0.001


class ProtoNet(Method[ProtoNetRecipe]):
    recipe_type = ProtoNetRecipe
    static_loss = True

    @staticmethod
    def recipe_changes(backbone: str) -> dict[str, Any]:
        return {"episodes_per_epoch": 5000} if backbone == "conv64f" else {}

    def build(self) -> None:
        self.head = heads.create("prototype")

    def loss(self, batch: EpisodeBatch) -> Tensor:
        return batch.query_loss(self.head([self.embed(batch.images)], batch.episodes))
