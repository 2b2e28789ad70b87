"""MAML (Finn et al. 2017, "Model-Agnostic Meta-Learning") and BOIL (Oh et al. 2021), both second order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fsl_fast import adapt, heads, ops
from fsl_fast.adapt.maml import InnerLoop, classifier
from fsl_fast.common.options import Positive
from fsl_fast.methods.base import EpisodeBatch, Method
from fsl_fast.methods.precision import full_precision
from fsl_fast.methods.recipe import EpisodicRecipe, Optimizer, Schedule


@dataclass(frozen=True, kw_only=True)
class MAMLRecipe(EpisodicRecipe):
    lr: Positive = 0.001
    inner_rate: float = 0.01
    head_rate: float | None = None  # the classifier's, where it is not `inner_rate`
    inner_steps: int = 5
    test_steps: int = 10


class MAML(Method[MAMLRecipe]):
    recipe_type = MAMLRecipe
    static_loss = True
    default_backbone = "conv64f"
    adapter: InnerLoop

    def build(self) -> None:
        recipe = self.recipe
        rates = {
            "rate": recipe.inner_rate,
            "head_rate": recipe.inner_rate if recipe.head_rate is None else recipe.head_rate,
        }
        adapter = adapt.create("maml", width=self.width, ways=recipe.way, steps=recipe.test_steps, **rates)
        self.adapter = cast(InnerLoop, adapter)
        self.head = heads.create("tuned")

    def loss(self, batch: EpisodeBatch) -> Tensor:
        body, episodes, scores = nn.Sequential(self.backbone, self.projector), batch.episodes, []
        # Fused attention has no second derivative, and an op's kernel gets one by running its reference as well.
        with sdpa_kernel(SDPBackend.MATH), ops.backend("reference"), full_precision(batch.images):
            for support, labels, query in zip(episodes.support, episodes.labels, episodes.query, strict=True):
                support_set = adapt.SupportSet(batch.images[support], labels, episodes.ways, seed=0)
                adapted = self.adapter.descend(body, support_set, self.recipe.inner_steps, second_order=True)
                scores.append(classifier(body, *adapted)(batch.images[query]))
        return batch.query_loss(torch.stack(scores))


@dataclass(frozen=True, kw_only=True)
class BOILRecipe(MAMLRecipe):
    optimizer: Optimizer = "adam"
    weight_decay: float = 0.0
    schedule: Schedule = "constant"
    inner_rate: float = 0.5
    head_rate: float | None = 0.0
    inner_steps: int = 1
    test_steps: int = 1


class BOIL(MAML):
    """Only the body moves in the inner loop."""

    recipe_type = BOILRecipe
    static_loss = True

    @staticmethod
    def recipe_changes(backbone: str) -> dict[str, Any]:
        return {} if backbone == "conv64f" else {"inner_rate": 0.3}
