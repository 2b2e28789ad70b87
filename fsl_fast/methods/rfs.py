"""RFS (Tian et al. 2020, "Rethinking Few-Shot Image Classification: a Good Embedding Is All You Need?")."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fsl_fast import heads
from fsl_fast.common.errors import InputError
from fsl_fast.common.options import Positive
from fsl_fast.methods.base import Batch, Method
from fsl_fast.methods.recipe import BatchRecipe


@dataclass(frozen=True, kw_only=True)
class RFSRecipe(BatchRecipe):
    lr: Positive = 0.1
    label_weight: float = 0.5
    teacher_weight: float = 0.5
    temperature: Positive = 4.0


class RFS(Method[RFSRecipe]):
    recipe_type = RFSRecipe
    static_loss = True
    teacher: Callable[[Tensor], Tensor] | None = None  # not a submodule, so neither trained nor saved

    def build(self) -> None:
        self.classifier = nn.Linear(self.width, self.classes)
        self.head = heads.create("logistic")
        self.redraw()

    def learn_from(self, teacher: Method[Any]) -> None:
        if not isinstance(teacher, RFS):
            raise InputError("The teacher must be a run of the method rfs.")
        self.teacher = teacher.eval().requires_grad_(False).logits

    def logits(self, images: Tensor) -> Tensor:
        return self.classifier(self.embed(images))

    def loss(self, batch: Batch) -> Tensor:
        logits, heat = self.logits(batch.images), self.recipe.temperature
        loss = self.recipe.label_weight * F.cross_entropy(logits, batch.classes)
        if self.teacher:
            taught = (self.teacher(batch.images) / heat).softmax(1)
            divergence = F.kl_div((logits / heat).log_softmax(1), taught, reduction="batchmean")
            loss = loss + self.recipe.teacher_weight * heat**2 * divergence
        return loss
