"""A linear classifier with a meta-learned start and a few gradient steps, as in ANIL and MTL."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_fast.common.errors import InputError
from fsl_fast.common.options import Count
from fsl_fast.common.parts import Part
from fsl_fast.heads.base import Features, Fitted, LinearHead, Shapes, wrong_size
from fsl_fast.ops import Episodes

EPISODES_AT_ONCE = 32


def order_of_appearance(labels: Tensor, ways: int) -> Tensor:
    """[...,S] -> [...,ways]: 0 for the class of the first support image, 1 for the next class to appear, and so on.

    A classifier's rows start unlike each other. Assigned in this order, they ignore how classes are numbered.
    """
    return F.one_hot(labels, ways).argmax(-2).argsort(-1).argsort(-1)


class LearnedStart(nn.Linear):
    """The weights from which an episode's classifier starts."""

    def for_episode(self, labels: Tensor, ways: int) -> tuple[Tensor, Tensor]:
        rows = order_of_appearance(labels, ways)
        return self.weight[rows], self.bias[rows]

    def check(self, owner: Part, width: int, ways: int) -> None:
        if width != self.in_features:
            raise wrong_size(owner, f"{self.in_features} features", width)
        if ways > self.out_features:
            raise InputError(
                f"'{owner.name}' was learned for {self.out_features} classes and cannot take {ways}: "
                f"train with `way={ways}`, or choose `head='prototype'` and `adapter='none'`."
            )


class MetaLinear(LinearHead):
    def __init__(self, *, width: Count | None = None, ways: Count = 5, steps: int = 10, rate: float = 0.01) -> None:
        super().__init__()
        if width is None:
            raise InputError("The head 'meta-linear' is learned in training: it needs an anil or mtl model.")
        self.start = LearnedStart(width, ways)
        self.steps, self.rate = steps, rate

    def check(self, shapes: Shapes, ways: int) -> None:
        self.start.check(self, shapes[0][0], ways)

    def descend(
        self, support: Tensor, labels: Tensor, ways: int, steps: int, first_order: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Steps on the whole support. The gradient is written out, so that autograd through it is second order."""
        weight, bias = self.start.for_episode(labels, ways)
        targets = F.one_hot(labels, ways)
        for _ in range(steps):
            with torch.set_grad_enabled(torch.is_grad_enabled() and not first_order):
                errors = ((support @ weight.mT + bias[..., None, :]).softmax(-1) - targets) / labels.shape[-1]
                weight_gradient, bias_gradient = errors.mT @ support, errors.sum(-2)
            weight, bias = weight - self.rate * weight_gradient, bias - self.rate * bias_gradient
        return weight, bias

    def logits(self, vectors: Tensor, episodes: Episodes, steps: int, first_order: bool = False) -> Tensor:
        weight, bias = self.descend(vectors[episodes.support], episodes.labels, episodes.ways, steps, first_order)
        return vectors[episodes.query] @ weight.mT + bias[:, None]

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        weight, bias = self.descend(support[0], labels, ways, self.steps)
        return {"weight": weight, "bias": bias}

    def forward(self, bank: Features, episodes: Episodes) -> Tensor:
        starts = range(0, len(episodes), EPISODES_AT_ONCE)
        return torch.cat([self.logits(bank[0], episodes[at : at + EPISODES_AT_ONCE], self.steps) for at in starts])
