"""Baseline and Baseline++ (Chen et al. 2019, "A Closer Look at Few-shot Classification")."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from fsl_fast import heads
from fsl_fast.methods.base import Batch, Method
from fsl_fast.methods.recipe import BatchRecipe
from fsl_fast.ops.sgd_logits import cosine_input, cosine_scale


class Baseline(Method[BatchRecipe]):
    recipe_type = BatchRecipe
    static_loss = True

    def build(self) -> None:
        self.classifier = nn.Linear(self.width, self.classes)
        self.head = heads.create("linear")

    def loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.classifier(self.embed(batch.images)), batch.classes)


class BaselinePlusPlus(Method[BatchRecipe]):
    recipe_type = BatchRecipe
    static_loss = True

    def build(self) -> None:
        self.classifier = weight_norm(nn.Linear(self.width, self.classes, bias=False))
        self.head = heads.create("cosine")

    def loss(self, batch: Batch) -> Tensor:
        cosines = self.classifier(cosine_input(self.embed(batch.images)))
        return F.cross_entropy(cosine_scale(self.classes) * cosines, batch.classes)
