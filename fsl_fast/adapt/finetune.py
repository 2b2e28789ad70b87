"""Fine-tuning the whole backbone on the support set (Guo et al. 2020; Jiang et al. 2020, TMHFS)."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any, ClassVar, Literal

import torch

from fsl_fast.adapt import schedule
from fsl_fast.adapt.arrangement import arrange
from fsl_fast.adapt.base import Adapter, SupportSet, batch_norms
from fsl_fast.adapt.lane import Descent, Lane, Start
from fsl_fast.adapt.memory import group_size
from fsl_fast.backbones import VECTOR, Backbone
from fsl_fast.common.errors import InputError, out_of_memory
from fsl_fast.common.options import Count
from fsl_fast.common.parts import seeded
from fsl_fast.common.transfers import to_device
from fsl_fast.heads.meta_linear import LearnedStart


class FineTune(Adapter):
    """A new linear classifier and the backbone, in training mode, on minibatches of the support.

    Each epoch is a new permutation, and its short last minibatch is kept. Several episodes are trained at once;
    each one's start, order and dropout come from its own seed, so its neighbours change nothing but rounding.
    """

    classifies = True
    unrecorded: ClassVar[dict[str, Any]] = {"precision": "float32"}

    def __init__(
        self,
        *,
        epochs: Count = 100,
        batch: Count = 4,
        lr: float | None = None,
        head_lr: float = 0.01,
        precision: Literal["float32", "bfloat16"] = "float32",
    ) -> None:
        super().__init__()
        self.epochs, self.batch, self.lr, self.head_lr = epochs, batch, lr, head_lr
        self.precision = precision

    def check(self, backbone: Backbone, size: int, ways: int) -> None:
        try:
            with torch.no_grad(), seeded(0, backbone.device):
                copy.deepcopy(backbone).train()(torch.zeros(1, 3, size, size, device=backbone.device))
        except ValueError as error:
            raise InputError(
                f"{backbone.name} cannot be fine-tuned at {size} px, where a minibatch of one image leaves "
                "batch normalisation a single value: raise `image_size`."
            ) from error

    def rate_for(self, backbone: Backbone) -> float:
        """The published rate relies on BN, which makes a layer blind to its weights' scale. It wrecks a transformer."""
        if self.lr is not None:
            return self.lr
        return 0.01 if batch_norms(backbone) else 1e-6

    def forward(self, backbone: Backbone, support_set: SupportSet) -> Backbone:
        (adapted,) = self.each(backbone, [support_set])
        return adapted

    def each(self, backbone: Backbone, support_sets: Iterable[SupportSet]) -> Iterator[Backbone]:
        waiting = iter(support_sets)
        if (first := next(waiting, None)) is None:
            return
        ((width,),) = backbone.shapes([VECTOR], first.support.shape[-1])
        starts = (self.draw(one, width) for one in chain([first], waiting))
        group = list(islice(starts, group_size(backbone, first, self.batch)))
        lanes = self.lanes_for(backbone, group[0], len(group))
        run = schedule.overlapped if lanes[0].graph else schedule.in_turn
        yield from run(lanes, chain(group, starts))

    def lanes_for(self, backbone: Backbone, like: Start, episodes: int) -> list[Lane]:
        """For so many episodes at once, or half as many until an epoch of them fits in memory."""
        descent = Descent(self.batch, self.rate_for(backbone), self.head_lr, self.precision)
        try:
            count, width, captured = arrange(backbone, like, descent, episodes)
            lanes = [Lane(backbone, like, width, descent, captured) for _ in range(count)]
            if count * width > 1:
                schedule.train(lanes, [replace(like, order=like.order[:1])] * (count * width))
            return lanes
        except RuntimeError as error:
            if episodes == 1 or not out_of_memory(error):
                raise
            lanes = []  # frees them
        return self.lanes_for(backbone, like, episodes // 2)

    @torch.no_grad()
    def draw(self, support_set: SupportSet, width: int) -> Start:
        support, labels, ways = support_set.support, support_set.labels, support_set.ways
        with seeded(support_set.seed, torch.device("cpu")):
            classifier = LearnedStart(width, ways).to(support.dtype)
            order = torch.stack([torch.randperm(len(labels)) for _ in range(self.epochs)])
            dropout_seed = int(torch.randint(2**62, ()))
        weight, bias = (to_device(x, support.device) for x in classifier.for_episode(labels.cpu(), ways))
        return Start(support_set, weight, bias, order, dropout_seed)
