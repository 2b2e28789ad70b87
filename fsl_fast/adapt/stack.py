"""G copies of a convolutional network as one network, G times as wide.

Episode g owns the g-th block of every layer's channels. Convolutions become grouped, and every other layer of the
papers' backbones treats channels apart already, BN's statistics included.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fsl_fast.adapt.chance import DropoutNoise, draw_from
from fsl_fast.backbones import Backbone
from fsl_fast.common.errors import out_of_memory
from fsl_fast.common.parts import host_random_state, seeded


class Stack(nn.Module):
    """One copy of `backbone` for each seed, in training mode. Any backbone makes a stack of one."""

    def __init__(self, backbone: Backbone, seeds: Sequence[int]) -> None:
        super().__init__()
        self.count = len(seeds)
        self.noise_source = DropoutNoise(seeds, backbone.device)
        self.wide = copy.deepcopy(backbone).train().requires_grad_()
        draw_from(self.noise_source, self.wide)
        if self.count > 1:
            _widen(self.wide, self.count)
        # cuDNN's tensor-core convolutions would otherwise transpose every map on the way in and on the way out.
        # On the CPU, torch's grouped float64 convolution gets the gradient of one channels-last image wrong.
        grouped_on_cpu = self.count > 1 and backbone.device.type == "cpu"
        self.layout = torch.contiguous_format if grouped_on_cpu else torch.channels_last
        for weight in self.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.to(memory_format=self.layout)

    def forward(self, images: Tensor) -> Tensor:
        """[B,G,3,H,W] -> [G,B,D]"""
        self.noise_source.rewind()
        vectors = self.wide(images.flatten(1, 2).to(memory_format=self.layout))
        return vectors.unflatten(1, (self.count, -1)).transpose(0, 1)

    @torch.no_grad()
    def restart(self, backbone: Backbone, seeds: Sequence[int]) -> None:
        """Make every episode a copy of `backbone` again, in the same tensors."""
        self.noise_source.reseed(seeds)
        given = backbone.state_dict()
        for key, x in self.wide.state_dict().items():
            (x.unflatten(0, (self.count, -1)) if x.ndim else x).copy_(given[key])

    def states(self) -> list[dict[str, Tensor]]:
        """A copy of each episode's weights and statistics. Counters of steps are common to all."""
        state = self.wide.state_dict()
        shares = [x.clone().chunk(self.count) if x.ndim else [x.clone()] * self.count for x in state.values()]
        return [dict(zip(state, own, strict=True)) for own in zip(*shares, strict=True)]


def _widen(network: nn.Module, count: int) -> None:
    for tensor in (*network.parameters(), *network.buffers()):
        if tensor.ndim:
            tensor.data = torch.cat([tensor.data] * count)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            layer.groups *= count
            layer.in_channels *= count
            layer.out_channels *= count


@torch.no_grad()
def draws_from_common_stream(backbone: Backbone, size: int) -> bool:
    """Whether a pass on a GPU has other chance than that of the dropout layers, which each episode draws itself."""
    with seeded(0, backbone.device):
        on_gpu, on_host = torch.cuda.get_rng_state(backbone.device), host_random_state()
        Stack(backbone, [0])(next(backbone.parameters()).new_zeros(2, 1, 3, size, size))
        return host_random_state() != on_host or not torch.equal(torch.cuda.get_rng_state(backbone.device), on_gpu)


@torch.no_grad()
def can_stack(backbone: Backbone, size: int) -> bool:
    """Whether two unlike episodes give in one stack what they give apart.

    A trial tells what a list of layer types cannot, since a network's own code may join or shuffle channels (DenseNet),
    or draw from torch's common random stream.
    """

    def vectors(episodes: list[int]) -> Tensor:
        stack = Stack(backbone, episodes).double()
        for weight in stack.parameters():
            for own, episode in zip(torch.atleast_1d(weight).chunk(len(episodes)), episodes, strict=True):
                own.mul_(1 + episode / 8)
        return stack(images[:, episodes])

    with seeded(0, backbone.device):
        images = torch.randn(2, 2, 3, size, size, dtype=torch.float64, device=backbone.device)
        apart = torch.cat([vectors([0]), vectors([1])])
        try:
            together = vectors([0, 1])
        except (RuntimeError, AssertionError, ValueError) as error:
            if out_of_memory(error):
                raise
            return False  # a layer that reads all channels gets the wrong shape
    return together.shape == apart.shape and bool((together - apart).norm() <= 1e-6 * apart.norm())
