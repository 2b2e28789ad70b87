"""ANIL (Raghu et al. 2020, "Rapid Learning or Feature Reuse?"): MAML that adapts only the classifier."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor

from fsl_fast import heads
from fsl_fast.common.options import Positive
from fsl_fast.heads.meta_linear import MetaLinear
from fsl_fast.methods.base import EpisodeBatch, Method
from fsl_fast.methods.recipe import EpisodicRecipe, Optimizer, Schedule


@dataclass(frozen=True, kw_only=True)
class ANILRecipe(EpisodicRecipe):
    optimizer: Optimizer = "adam"
    lr: Positive = 0.001
    weight_decay: float = 0.0
    schedule: Schedule = "constant"
    inner_rate: float = 0.001
    inner_steps: int = 5
    test_steps: int = 10
    first_order: bool = False


class ANIL(Method[ANILRecipe]):
    recipe_type = ANILRecipe
    static_loss = True
    head: MetaLinear

    @staticmethod
    def recipe_changes(backbone: str) -> dict[str, Any]:
        return {"inner_rate": 0.01} if backbone == "conv64f" else {}

    def build(self) -> None:
        recipe = self.recipe
        options = {"width": self.width, "ways": recipe.way, "steps": recipe.test_steps, "rate": recipe.inner_rate}
        self.head = cast(MetaLinear, heads.create("meta-linear", **options))

    def loss(self, batch: EpisodeBatch) -> Tensor:
        vectors = self.embed(batch.images)
        return batch.query_loss(
            self.head.logits(vectors, batch.episodes, self.recipe.inner_steps, self.recipe.first_order)
        )
