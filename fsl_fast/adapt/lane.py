"""A lane fine-tunes one stack of episodes after another in the same tensors, so that a GPU can replay its step."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast.adapt.base import Classified, SupportSet
from fsl_fast.adapt.stack import Stack
from fsl_fast.backbones import Backbone
from fsl_fast.common.transfers import to_device
from fsl_fast.ops.gpu.replay import CudaGraphStep

DAMPENING = 0.9


@dataclass(frozen=True)
class Start:
    """An episode, with all that is drawn for it."""

    support_set: SupportSet
    weight: Tensor
    bias: Tensor
    order: Tensor  # [epochs,S], on the CPU
    dropout_seed: int


@dataclass(frozen=True)
class Descent:
    """How episodes are trained."""

    batch: int
    lr: float
    head_lr: float
    precision: str


class Lane:
    def __init__(self, backbone: Backbone, like: Start, count: int, descent: Descent, captured: bool) -> None:
        """For `count` episodes of the shape of `like`."""
        self.backbone, self.count, self.batch = backbone, count, descent.batch
        self.stack = Stack(backbone, [0] * count)
        self.mixed = descent.precision == "bfloat16"
        self.episodes = torch.arange(count, device=backbone.device)
        self.support, self.labels, self.weight, self.bias = (
            tensor.new_empty(count, *tensor.shape) for tensor in _tensors_of(like)
        )
        classifier = [self.weight.requires_grad_(), self.bias.requires_grad_()]
        self.velocities = [torch.zeros_like(parameter) for parameter in classifier]
        self.optimizer = torch.optim.SGD(self.stack.parameters(), lr=descent.lr)
        self.optimizer.add_param_group(
            {"params": classifier, "lr": descent.head_lr, "momentum": 0.9, "weight_decay": 0.001}
        )
        for parameter, velocity in zip(classifier, self.velocities, strict=True):
            self.optimizer.state[parameter]["momentum_buffer"] = velocity
        self.graph = CudaGraphStep(backbone.device) if captured else None

    def steps(self, starts: Sequence[Start]) -> Iterator[None]:
        """Takes a step for each item that is asked for, so that several lanes can take turns."""
        self._restart(starts)
        orders = to_device(torch.stack([start.order for start in starts], 2), self.backbone.device)
        minibatches = (chosen for order in orders for chosen in order.split(self.batch))
        if self.graph:
            self.graph.stream.wait_stream(torch.cuda.current_stream(self.backbone.device))
        for number, chosen in enumerate(minibatches):
            with self._own_stream(), torch.enable_grad():
                self.stack.noise_source.redraw(len(chosen))
                if self.graph:
                    self.graph.take(self._step, self._state, chosen, number == 0)
                else:
                    self._step(chosen, number == 0)
            yield
        if self.graph:
            torch.cuda.current_stream(self.backbone.device).wait_stream(self.graph.stream)

    def results(self) -> Iterator[Backbone]:
        """The episodes' networks, which stay as they are when the lane trains again. Each is built when asked for."""
        states, weights, biases = self.stack.states(), self.weight.detach().clone(), self.bias.detach().clone()

        def adapted(state: dict[str, Tensor], weight: Tensor, bias: Tensor) -> Backbone:
            body = copy.deepcopy(self.backbone)
            body.load_state_dict(state)
            return Classified(body, weight, bias).eval()

        return map(adapted, states, weights, biases)

    @torch.no_grad()
    def _restart(self, starts: Sequence[Start]) -> None:
        self.stack.restart(self.backbone, [start.dropout_seed for start in starts])
        for episode, start in enumerate(starts):
            for own, given in zip((self.support, self.labels, self.weight, self.bias), _tensors_of(start), strict=True):
                own[episode] = given
        for velocity in self.velocities:
            velocity.zero_()

    def _own_stream(self) -> AbstractContextManager[None]:
        return torch.cuda.stream(self.graph.stream) if self.graph else nullcontext()

    def _state(self) -> list[Tensor]:
        return [*self.stack.parameters(), *self.stack.buffers(), self.weight, self.bias, *self.velocities]

    def _step(self, chosen: Tensor, first: bool) -> tuple[()]:
        """`chosen [B,G]` are places in each episode's support. The episodes' mean losses are added."""
        with torch.autocast(self.weight.device.type, torch.bfloat16, enabled=self.mixed, cache_enabled=False):
            vectors = self.stack(self.support[self.episodes, chosen])
        logits = torch.baddbmm(self.bias[:, None], vectors.to(self.weight.dtype), self.weight.mT)
        loss = F.cross_entropy(logits.flatten(0, 1), self.labels[self.episodes, chosen].T.flatten(), reduction="sum")
        self.optimizer.zero_grad()
        (loss / len(chosen)).backward()
        self.optimizer.param_groups[1]["dampening"] = 0 if first else DAMPENING  # as a new optimiser begins
        self.optimizer.step()
        self.optimizer.zero_grad()
        return ()


def _tensors_of(start: Start) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return start.support_set.support, start.support_set.labels, start.weight, start.bias
