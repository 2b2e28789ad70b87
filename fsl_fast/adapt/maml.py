"""MAML's inner loop: a few gradient steps on the whole support (Finn et al. 2017)."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_fast.adapt.base import Adapter, Classified, SupportSet, batch_norms, take_statistics
from fsl_fast.backbones import VECTOR, Backbone
from fsl_fast.common.errors import InputError
from fsl_fast.common.options import Count
from fsl_fast.heads.meta_linear import LearnedStart

Weights = dict[str, Tensor]


class InnerLoop(Adapter):
    """`statistics` names the images from which BN takes its statistics to score: `query` is transductive."""

    classifies = True

    def __init__(
        self,
        *,
        width: Count | None = None,
        ways: Count = 5,
        steps: int = 10,
        rate: float = 0.01,
        head_rate: float = 0.01,
        statistics: Literal["support", "query"] = "support",
    ) -> None:
        super().__init__()
        if width is None:
            raise InputError("The adapter 'maml' is learned in training: it needs a maml or boil model.")
        self.start = LearnedStart(width, ways)
        self.steps, self.rate, self.head_rate = steps, rate, head_rate
        self.transductive = statistics == "query"

    def check(self, backbone: Backbone, size: int, ways: int) -> None:
        self.start.check(self, backbone.shapes([VECTOR], size)[0][0], ways)

    def descend(
        self, body: nn.Module, support_set: SupportSet, steps: int, second_order: bool
    ) -> tuple[Weights, Tensor, Tensor]:
        """The body's weights, and the classifier's weight and bias, after `steps` steps."""
        names = [name for name, _ in body.named_parameters()]
        values = [*body.parameters(), *self.start.for_episode(support_set.labels, support_set.ways)]
        rates = [self.rate] * len(names) + [self.head_rate] * 2
        for _ in range(steps):
            if not second_order:
                values = [value.detach().requires_grad_() for value in values]
            logits = classifier(body, dict(zip(names, values, strict=False)), *values[-2:])(support_set.support)
            loss = F.cross_entropy(logits, support_set.labels)
            gradients = torch.autograd.grad(loss, values, create_graph=second_order, materialize_grads=True)
            values = [value - rate * gradient for value, rate, gradient in zip(values, rates, gradients, strict=True)]
        return dict(zip(names, values, strict=False)), values[-2], values[-1]

    def forward(self, backbone: Backbone, support_set: SupportSet) -> Backbone:
        body = copy.deepcopy(backbone).eval()
        for layer in batch_norms(body):
            layer.train()
        with torch.enable_grad():
            weights, weight, bias = self.descend(body, support_set, self.steps, second_order=False)
        body.load_state_dict(weights, strict=False)
        take_statistics(body, support_set.support if support_set.queries is None else support_set.queries)
        return Classified(body, weight, bias).eval()


def classifier(body: nn.Module, weights: Weights, weight: Tensor, bias: Tensor) -> Callable[[Tensor], Tensor]:
    """Images -> logits, under the given weights."""
    return lambda images: F.linear(torch.func.functional_call(body, weights, images), weight, bias)
