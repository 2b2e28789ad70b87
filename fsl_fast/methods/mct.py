"""DFMN+MCT (Kye et al. 2020, "Meta-Learned Confidence for Few-shot Learning")."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_fast import heads
from fsl_fast.backbones import MAP
from fsl_fast.common.options import Count, Positive
from fsl_fast.common.parts import evaluating
from fsl_fast.heads import mct
from fsl_fast.methods.base import EpisodeBatch, Method, position_loss
from fsl_fast.methods.recipe import EpisodicRecipe, Normalisation, Schedule
from fsl_fast.ops.episodes import membership
from fsl_fast.ops.transduce import prototype_shares


@dataclass(frozen=True, kw_only=True)
class MCTRecipe(EpisodicRecipe):
    former_defaults: ClassVar[dict[str, Any]] = {"scale_start": "uniform", "mirrored_pass": "after"}

    epochs: Count = 50
    episodes_per_epoch: Count = 1000
    episodes_per_step: Count = 1
    way: Count = 15
    augmentation: str = "pad-crop-flip"
    normalisation: Normalisation = "none"
    lr: Positive = 0.1
    nesterov: bool = True
    schedule: Schedule = "mct"
    clip: float = 0.0
    dense_weight: float = 1.0
    instance_weight: float = 0.2
    scale_start: Literal["normal", "uniform"] = "normal"  # of the length scale's convolution; uniform is PyTorch's
    mirrored_pass: Literal["before", "after"] = "before"  # the training pass, which moves the statistics that it reads


class MCT(Method[MCTRecipe]):
    recipe_type = MCTRecipe
    static_loss = True
    default_backbone = "resnet12-mct"
    projects = MAP
    head: mct.MCT

    def build(self) -> None:
        self.class_vectors = nn.Parameter(nn.init.xavier_uniform_(torch.empty(self.classes, self.width)))
        self.head = cast(mct.MCT, heads.create("mct", channels=self.width))
        if self.recipe.scale_start == "uniform":
            self.head.scale.conv.reset_parameters()

    def loss(self, batch: EpisodeBatch) -> Tensor:
        return self.branch_loss(self.branches(batch.images), batch)

    def branches(self, images: Tensor) -> list[Tensor]:
        """The maps of `head.needs`. The mirrored ones come from eval mode, and carry no gradient."""
        if self.recipe.mirrored_pass == "before":
            mirrored = self.mirrored_branches(images)
        last, earlier = self.backbone.extract(images, self.head.needs[:2])
        if self.recipe.mirrored_pass == "after":
            mirrored = self.mirrored_branches(images)
        return [self.projector(last), earlier, *mirrored]

    def mirrored_branches(self, images: Tensor) -> list[Tensor]:
        with evaluating(self.backbone):
            last, earlier = self.backbone.extract(images, self.head.needs[2:])
            projected = self.projector(last)
        # Autocast would reuse its casts of the weights, which have no gradient here, in the training pass.
        torch.clear_autocast_cache()
        return [projected, earlier]

    def branch_loss(self, branches: list[Tensor], batch: EpisodeBatch) -> Tensor:
        episodes = batch.episodes
        scores = [
            self.instance_logits([maps[support] for maps in branches], labels, [maps[query] for maps in branches])
            for support, labels, query in zip(episodes.support, episodes.labels, episodes.query, strict=True)
        ]
        # -|F - w|^2, less the position's own term, which the softmax does not see.
        dense = F.linear(branches[0][episodes.query], 2 * self.class_vectors, -self.class_vectors.square().sum(1))
        dense_loss = position_loss(dense.flatten(2, 3), batch.classes[episodes.query])
        instance_loss = batch.query_loss(torch.stack(scores))
        return self.recipe.dense_weight * dense_loss + self.recipe.instance_weight * instance_loss

    def instance_logits(self, support: list[Tensor], labels: Tensor, queries: list[Tensor]) -> Tensor:
        """One pass over all branches, then the first branch alone against the prototypes that the queries joined."""
        head, ways = self.head, self.recipe.way
        confidence = head.vote(list(head.fit(support, labels, ways).values()), queries)
        shares = prototype_shares(membership(labels, ways), confidence)
        prototypes = torch.tensordot(shares, torch.cat([support[0], queries[0]]), dims=1)
        return mct.branch_logits(queries[0], prototypes, head.scale(queries[0]), head.scale(prototypes))
