"""TMHFS (Jiang et al. 2020, "A Transductive Multi-Head Model for Cross-Domain Few-Shot Learning").

DFMN+MCT with a third, semantic head in training, and fine-tuning on each target episode.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from fsl_fast import adapt
from fsl_fast.methods.base import EpisodeBatch
from fsl_fast.methods.mct import MCT, MCTRecipe


@dataclass(frozen=True, kw_only=True)
class TMHFSRecipe(MCTRecipe):
    semantic_weight: float = 0.4


class TMHFS(MCT):
    recipe_type = TMHFSRecipe
    static_loss = True
    recipe: TMHFSRecipe
    validates_adapted = False  # 600 fine-tunings would cost far more than the epoch that they judge

    def build(self) -> None:
        super().build()
        self.classifier = nn.Linear(self.width, self.classes)
        nn.init.zeros_(self.classifier.bias)
        self.adapter = adapt.create("finetune")

    def loss(self, batch: EpisodeBatch) -> Tensor:
        branches = self.branches(batch.images)
        semantic_loss = F.cross_entropy(self.classifier(branches[0].mean((1, 2))), batch.classes)
        return self.branch_loss(branches, batch) + self.recipe.semantic_weight * semantic_loss
