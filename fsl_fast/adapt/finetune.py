"""Fine-tuning the whole backbone on the support set (Guo et al. 2020; Jiang et al. 2020, TMHFS)."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast.adapt.base import Adapter, Classified, SupportSet, batch_norms
from fsl_fast.adapt.memory import group_size
from fsl_fast.adapt.replay import CudaGraphStep
from fsl_fast.adapt.stack import Stack, can_stack
from fsl_fast.backbones import VECTOR, Backbone
from fsl_fast.common.errors import InputError
from fsl_fast.common.options import Count
from fsl_fast.common.parts import seeded
from fsl_fast.heads.meta_linear import LearnedStart


class FineTune(Adapter):
    """A new linear classifier and the backbone, in training mode, on minibatches of the support.

    Each epoch is a new permutation, and its short last minibatch is kept. Several episodes are trained as one stack;
    each one's start, order and dropout come from its own seed, so its neighbours change nothing but rounding.
    """

    def __init__(
        self, *, epochs: Count = 100, batch: Count = 4, lr: float | None = None, head_lr: float = 0.01
    ) -> None:
        super().__init__()
        self.epochs, self.batch, self.lr, self.head_lr = epochs, batch, lr, head_lr

    def check(self, backbone: Backbone, size: int, ways: int) -> None:
        try:
            with torch.no_grad(), seeded(0, backbone.device):
                copy.deepcopy(backbone).train()(torch.zeros(1, 3, size, size, device=backbone.device))
        except ValueError as error:
            raise InputError(
                f"{backbone.name} cannot be fine-tuned at {size} px, where a minibatch of one image leaves "
                "batch normalisation a single value: raise --image-size."
            ) from error

    def rate_for(self, backbone: Backbone) -> float:
        """The published rate relies on BN, which makes a layer blind to its weights' scale. It wrecks a transformer."""
        if self.lr is not None:
            return self.lr
        return 0.01 if batch_norms(backbone) else 1e-6

    def at_once(self, backbone: Backbone, size: int, images: int) -> int:
        return group_size(backbone, size, self.batch, images)

    def forward(self, backbone: Backbone, support_set: SupportSet) -> Backbone:
        (adapted,) = self.each(backbone, [support_set])
        return adapted

    def each(self, backbone: Backbone, support_sets: Sequence[SupportSet]) -> Iterator[Backbone]:
        on_gpu = backbone.device.type == "cuda"
        stacks = (on_gpu or len(support_sets) > 1) and can_stack(backbone, support_sets[0].support.shape[-1])
        for group in [support_sets] if stacks else [[support_set] for support_set in support_sets]:
            stack, weight, bias = self.fit(backbone, group, captured=stacks and on_gpu)
            for episode in range(len(group)):
                body = stack.copy_into(copy.deepcopy(backbone), episode)
                yield Classified(body, weight[episode], bias[episode]).eval()

    def draw(self, support_set: SupportSet, width: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The classifier's weight and bias, the order [epochs,S], and a seed for dropout."""
        with seeded(support_set.seed, torch.device("cpu")), torch.no_grad():
            weight, bias = (
                LearnedStart(width, support_set.ways)
                .to(support_set.support)
                .dealt(support_set.labels, support_set.ways)
            )
            order = torch.stack([torch.randperm(len(support_set.labels)) for _ in range(self.epochs)])
            return weight, bias, order.to(weight.device), torch.randint(2**62, ())

    def fit(
        self, backbone: Backbone, support_sets: Sequence[SupportSet], captured: bool
    ) -> tuple[Stack, Tensor, Tensor]:
        """The trained stack, and its classifiers' `weight [G,ways,D]` and `bias [G,ways]`."""
        ((width,),) = backbone.shapes([VECTOR], support_sets[0].support.shape[-1])
        weight, bias, orders, seeds = map(
            torch.stack, zip(*(self.draw(one, width) for one in support_sets), strict=True)
        )
        support, labels = (
            torch.stack([one.support for one in support_sets]),
            torch.stack([one.labels for one in support_sets]),
        )
        episodes = torch.arange(len(support_sets), device=backbone.device)
        stack = Stack(backbone, seeds.tolist())
        classifier = {"lr": self.head_lr, "momentum": 0.9, "dampening": 0.9, "weight_decay": 0.001}
        optimizer = torch.optim.SGD(stack.parameters(), lr=self.rate_for(backbone))
        optimizer.add_param_group({"params": [weight.requires_grad_(), bias.requires_grad_()], **classifier})

        def step(chosen: Tensor) -> None:
            """`chosen [B,G]` are places in each episode's support. The episodes' mean losses are added."""
            logits = torch.baddbmm(bias[:, None], stack(support[episodes, chosen]), weight.mT)
            loss = F.cross_entropy(logits.flatten(0, 1), labels[episodes, chosen].T.flatten(), reduction="sum")
            (loss / len(chosen)).backward()
            optimizer.step()
            optimizer.zero_grad()

        take_step: Callable[[Tensor], None] = CudaGraphStep(step, backbone.device) if captured else step
        # Only a network that cannot be stacked, and so is alone here, draws from torch's common stream.
        with seeded(int(seeds[0]) + 1, backbone.device), torch.enable_grad():
            for order in orders.permute(1, 2, 0):
                for chosen in order.split(self.batch):
                    stack.noise_source.redraw(len(chosen))
                    take_step(chosen)
        return stack, weight, bias
