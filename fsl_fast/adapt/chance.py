"""Dropout for a stack of episodes, each of which draws from a random stream of its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_fast.backbones.layers import DropBlock


class DropoutNoise:
    """Uniform noise in tensors that stay in place, so that a captured step reads it and draws nothing itself."""

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        self.streams = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        self.noises_by_batch: dict[int, list[Tensor]] = defaultdict(list)
        self.noises: list[Tensor] = []
        self.taken = 0

    def reseed(self, seeds: Sequence[int]) -> None:
        for stream, seed in zip(self.streams, seeds, strict=True):
            stream.manual_seed(seed)

    def redraw(self, batch: int) -> None:
        """Call before each step over `batch` images an episode."""
        self.noises = self.noises_by_batch[batch]
        for noise in self.noises:
            self._fill(noise)

    def rewind(self) -> None:
        self.taken = 0

    def take(self, x: Tensor, *sides: int) -> Tensor:
        """[B,G,C,*sides] for the stacked `x [B,G*C,...]`. The first pass finds out which shapes are wanted."""
        if self.taken == len(self.noises):
            count = len(self.streams)
            self.noises.append(x.new_empty(count, len(x), *sides, x.shape[1] // count, dtype=torch.float32))
            self._fill(self.noises[-1])
        self.taken += 1
        return self.noises[self.taken - 1].transpose(0, 1).movedim(-1, 2)

    def _fill(self, noise: Tensor) -> None:
        for own, stream in zip(noise, self.streams, strict=True):
            own.uniform_(generator=stream)


class StackedDropout(nn.Module):
    def __init__(self, layer: nn.Dropout, noise_source: DropoutNoise) -> None:
        super().__init__()
        self.rate, self.noise_source = layer.p, noise_source

    def forward(self, x: Tensor) -> Tensor:
        kept = self.noise_source.take(x, *x.shape[2:]) >= self.rate
        return (x.unflatten(1, kept.shape[1:3]) * kept).flatten(1, 2) / (1 - self.rate)


class StackedDropBlock(nn.Module):
    """Each episode is rescaled by the share that it has kept itself."""

    steps: Tensor

    def __init__(self, layer: DropBlock, noise_source: DropoutNoise) -> None:
        super().__init__()
        self.rate, self.noise_source = layer.rate, noise_source
        self.register_buffer("steps", layer.steps)

    def forward(self, x: Tensor) -> Tensor:
        self.steps += 1
        side = min(DropBlock.SIDE, *x.shape[2:])
        noise = self.noise_source.take(x, *(length - side + 1 for length in x.shape[2:]))
        rate = self.rate * (self.steps / DropBlock.RAMP).clamp(max=1)
        corners = noise < rate * x.shape[2:].numel() / (side**2 * noise.shape[3:].numel())
        dropped = F.max_pool2d(F.pad(corners.flatten(1, 2).float(), [side - 1] * 4), side, stride=1)
        kept = (1 - dropped).unflatten(1, noise.shape[1:3])
        scale = kept[:, 0].numel() / kept.sum((0, 2, 3, 4), keepdim=True).clamp(min=1)
        return x * (kept * scale).flatten(1, 2).to(x.dtype)


def draw_from(noise_source: DropoutNoise, network: nn.Module) -> None:
    """Replace the network's dropout layers by those above, which are for training only."""
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Dropout) and layer.p:
                setattr(parent, name, StackedDropout(layer, noise_source))
            elif isinstance(layer, DropBlock) and layer.rate:
                setattr(parent, name, StackedDropBlock(layer, noise_source))
