"""LDP-net (Zhou et al. 2023, "Revisiting Prototypical Network for Cross Domain Few-Shot Learning")."""

from __future__ import annotations

import copy
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsl_fast import heads, ops
from fsl_fast.backbones import VECTOR
from fsl_fast.common.errors import InputError
from fsl_fast.common.options import Count, Fraction
from fsl_fast.methods.base import EpisodeBatch, Method
from fsl_fast.methods.local_crops import local_crops
from fsl_fast.methods.recipe import PretrainedRecipe
from fsl_fast.ops.episodes import membership

CROP_SIDE = 96 / 224


@dataclass(frozen=True, kw_only=True)
class LDPNetRecipe(PretrainedRecipe):
    epochs: Count = 100
    augmentation: str = "jitter-flip"
    crops: Count = 6
    teacher_momentum: Fraction = 0.998
    self_weight: float = 1.0
    cross_weight: float = 0.15


class LDPNet(Method[LDPNetRecipe]):
    """ProtoNet, whose beliefs about whole queries must also agree with a slow teacher's about small crops."""

    recipe_type = LDPNetRecipe
    default_backbone = "resnet10"

    def build(self) -> None:
        self.head = heads.create("ldp")
        self.teacher = copy.deepcopy(self.student()).requires_grad_(False)
        # A flattened map, or a position embedding, ties a network to one size, to which its crops are enlarged.
        self.crop_size, smaller = self.recipe.image_size, round(self.recipe.image_size * CROP_SIDE)
        with suppress(InputError):
            if self.backbone.shapes([VECTOR], smaller) == [self.shape]:
                self.crop_size = smaller

    def student(self) -> nn.Module:
        return nn.Sequential(self.backbone, self.projector)

    def loss(self, batch: EpisodeBatch) -> Tensor:
        recipe, episodes = self.recipe, batch.episodes
        with torch.no_grad():
            queries = batch.images[episodes.query.flatten()]
            local = self.teacher(local_crops(queries, recipe.crops, self.crop_size, batch.preprocessing))
        whole = self.embed(batch.images)
        crops = len(whole) + torch.arange(len(local), device=local.device).view(len(episodes), -1)
        both = episodes.with_rows(episodes.support, torch.cat([episodes.query, crops], 1), len(whole) + len(local))
        scores = ops.prototype_logits(torch.cat([whole, local]), both)
        of_whole, of_crops = scores.tensor_split([episodes.query.shape[1]], 1)
        beliefs = of_whole.softmax(-1)
        surprise = -of_crops.log_softmax(-1).unflatten(1, (-1, recipe.crops)).mean(2)  # [E,Q,ways]

        def one_of_each_class(values: Tensor) -> Tensor:
            members = membership(batch.answers, episodes.ways)
            chosen = (members + torch.rand(members.shape, device=members.device)).argmax(-1, keepdim=True)
            return torch.take_along_dim(values, chosen, 1)

        own = (beliefs * surprise).sum(-1).mean()
        across = (one_of_each_class(beliefs) * one_of_each_class(surprise)).sum(-1).mean()
        return batch.query_loss(of_whole) + recipe.self_weight * own + recipe.cross_weight * across

    @torch.no_grad()
    def after_step(self) -> None:
        slow, quick = tuple(self.teacher.parameters()), tuple(self.student().parameters())
        torch._foreach_lerp_(slow, quick, 1 - self.recipe.teacher_momentum)  # a GPU takes them all in a few launches
