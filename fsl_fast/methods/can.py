"""CAN (Hou et al. 2019, "Cross Attention Network for Few-shot Classification")."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_fast import heads
from fsl_fast.backbones import MAP
from fsl_fast.common.options import Positive
from fsl_fast.heads import can
from fsl_fast.methods.base import EpisodeBatch, Method, position_loss
from fsl_fast.methods.recipe import EpisodicRecipe


@dataclass(frozen=True, kw_only=True)
class CANRecipe(EpisodicRecipe):
    lr: Positive = 0.1
    nesterov: bool = True
    local_weight: float = 0.5


class CAN(Method[CANRecipe]):
    recipe_type = CANRecipe
    static_loss = True
    projects = MAP
    head: can.CAN

    @staticmethod
    def backbone_options(backbone: str) -> dict[str, Any]:
        return {"slope": 0.2} if backbone == "conv64f" else {}

    def build(self) -> None:
        self.classifier = nn.Linear(self.width, self.classes)
        self.head = cast(can.CAN, heads.create("can", side=self.shape[0]))
        self.redraw()

    def loss(self, batch: EpisodeBatch) -> Tensor:
        maps, episodes = self.embed(batch.images), batch.episodes
        prototypes = can.class_maps(maps[episodes.support], episodes.labels, episodes.ways)
        queries = maps[episodes.query].flatten(2, 3)
        directions, weights = self.head.attend(prototypes, queries)
        # Attention scales a position by a positive number, which its cosine does not see.
        local = can.SCALE * F.normalize(queries, dim=-1) @ directions.mT
        own_weights = torch.take_along_dim(weights, batch.answers[..., None, None], dim=2).mT
        source_loss = position_loss(self.classifier(own_weights * queries), batch.classes[episodes.query])
        return source_loss + self.recipe.local_weight * position_loss(local, batch.answers)
