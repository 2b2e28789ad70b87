"""The small, distorted crops that LDP-net's teacher sees, made for a whole batch on its device."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast.common.transfers import to_device
from fsl_fast.data import normalise, transforms
from fsl_fast.images import Preprocessing

AREAS = 0.05, 0.14
JITTER_CHANCE, GREY_CHANCE, BLUR_CHANCE = 0.8, 0.2, 0.5
MAX_HUE = 0.1  # of a turn
BLURS = 0.1 / 96, 2 / 96  # standard deviations, as shares of the crop's side
LUMA = 0.299, 0.587, 0.114


def local_crops(images: Tensor, count: int, size: int, preprocessing: Preprocessing) -> Tensor:
    """[n * count, 3, size, size] from normalised images [n,3,H,W], each image's crops together."""
    total = len(images) * count

    def sent(drawn: Tensor) -> Tensor:
        return to_device(drawn, images.device)

    with torch.autocast(images.device.type, enabled=False):
        mean, std = sent(torch.tensor([preprocessing.mean, preprocessing.std], dtype=images.dtype)).view(2, 3, 1, 1)
        whole = (255 * (images * std + mean)).clamp(0, 255).float()
        boxes = sent(torch.stack([_boxes(len(images)) for _ in range(count)]))
        cut = [transforms.resample(whole, one_each, size) for one_each in boxes]
        pixels = transforms.flip(torch.stack(cut, 1).flatten(0, 1), sent(torch.rand(total, 1)))
        jittered = torch.rand(total, 1) < JITTER_CHANCE
        draws = torch.rand(total, 4).where(jittered, 0.5)  # a draw of one half changes nothing
        pixels = transforms.jitter(pixels, sent(draws), order=sent(torch.rand(total, 3).argsort(1)))
        grey = torch.rand(total, 1, 1) < GREY_CHANCE
        colours = torch.tensor(LUMA).where(grey, _hue_turns(MAX_HUE * (2 * draws[:, 3] - 1)))
        values = torch.einsum("nij,njyx->niyx", sent(colours), pixels.float())
        deviations = size * torch.empty(total).uniform_(*BLURS).where(torch.rand(total) < BLUR_CHANCE, BLURS[0])
        pixels = _blur(values, sent(deviations)).round().clamp(0, 255).to(torch.uint8)
        return normalise(pixels, preprocessing).to(images.dtype).contiguous(memory_format=torch.channels_last)


def _boxes(count: int) -> Tensor:
    """[n, (left, top, right, bottom)], in shares of the sides."""
    areas = torch.empty(count, 1).uniform_(*AREAS)
    aspects = (transforms.MAX_LOG_ASPECT * (2 * torch.rand(count, 1) - 1)).exp()
    extents = torch.cat([areas * aspects, areas / aspects], 1).sqrt()
    corners = torch.rand(count, 2) * (1 - extents)
    return torch.cat([corners, corners + extents], 1)


def _hue_turns(turns: Tensor) -> Tensor:
    """[n,3,3]: rotations of the colour cube about its grey diagonal."""
    angles = 2 * math.pi * turns.view(-1, 1, 1)
    channels = torch.arange(3)
    return (1 + 2 * (angles - 2 * math.pi / 3 * (channels[:, None] - channels)).cos()) / 3


def _blur(values: Tensor, deviations: Tensor) -> Tensor:
    """A Gaussian of each image's own width, as a matrix on either side."""
    places = torch.arange(values.shape[-1], device=values.device)
    exponents = -((places[:, None] - places) / deviations.view(-1, 1, 1, 1)).square() / 2
    weights = F.normalize(exponents.exp().where(exponents > -20, 0), p=1, dim=-1)  # denormal numbers are slow
    return weights @ values @ weights.mT
