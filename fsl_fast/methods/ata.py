"""ATA (Wang and Deng 2021, "Cross-Domain Few-Shot Classification via Adversarial Task Augmentation")."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_fast.ops import Episodes

SIDES = 1, 3, 5, 7, 11, 15


def filtered(images: Tensor, episodes: Episodes, unfiltered: float) -> Tensor:
    """Each episode's images through a random convolution of its own, but for the share `unfiltered` of episodes."""
    result = images.clone()
    for rows in torch.cat([episodes.support, episodes.query], 1):
        if torch.rand(()) >= unfiltered:
            side = SIDES[int(torch.randint(len(SIDES), ()))]
            kernel = nn.init.xavier_normal_(images.new_empty(3, 3, side, side))
            result[rows] = F.conv2d(images[rows], kernel, padding=side // 2)
    return result


def ascend(loss: Callable[[Tensor], Tensor], images: Tensor, rate: float, steps: int) -> Tensor:
    """The images after `steps` of gradient ascent."""
    for _ in range(steps):
        with torch.enable_grad():
            images = images.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(loss(images), images)
        images = images.detach() + rate * gradient
    return images
