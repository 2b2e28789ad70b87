"""Images of one class that show the same thing again, such as frames of a video, or a photo saved twice.

Two signs are used. The pixels tell a shifted, mirrored, turned, rescaled or recompressed copy, whatever the network.
The features tell a zoomed one, where that leaves it much nearer than the rest of its class.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce

import torch
import torch.nn.functional as F
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from fsl_fast.backbones import Feature
from fsl_fast.common.transfers import to_device
from fsl_fast.heads.base import Features
from fsl_fast.ops.linear_head import in_solver_dtype
from fsl_fast.runtime.mix_ridge import standardise

SIDE = 64  # pixels
LOWEST_FREQUENCY, HIGHEST_FREQUENCY = 2, 24  # cycles across the image
TURNS = 90  # in half a circle, after which a spectrum repeats; a degree moves its edge by under half a cycle
SPECTRA_AT_ONCE = 2048
SAME_SCENE = 0.5  # the correlation of two spectra: 0.7 and up for a shifted copy, under 0.2 for other images
BY_CHANCE = 0.1  # the best correlation of unrelated spectra over all the turns
# Shares of the usual distance within a class. Other images come much nearer in one feature than in several at once.
NEAR_IN_SEVERAL, NEAR_IN_ONE = 0.35, 0.2


class Spectrum(Feature):
    """The fine pattern in the sizes of an image's Fourier coefficients, as a unit vector."""

    def read(self, stages: Sequence[Tensor]) -> Tensor:
        return spectrum(stages[0])


SPECTRUM = Spectrum("image")


def spectrum(images: Tensor) -> Tensor:
    """[B,3,H,W] -> [B,D]. A shift changes only the coefficients' phases, and the image cannot be seen without them."""
    grey = F.interpolate(images.mean(1, keepdim=True), (SIDE, SIDE), mode="bilinear", antialias=True)[:, 0]
    window = torch.hann_window(SIDE + 2, periodic=False, device=images.device)[1:-1]
    # Shading, and the step at the border, would drown the detail.
    sizes = torch.fft.fft2((grey - _blurred(grey, SIDE / 16, wrap=False)) * window[:, None] * window).abs()
    # Images of one kind share the trend of their spectra, and only copies share what is left.
    pattern = sizes / (_blurred(sizes, 1.5, wrap=True) + 1e-3)
    pattern = pattern.clamp(max=1.5)  # or the few peaks of a regular texture would outweigh the rest
    down, across = _kept_frequencies(images.device)
    return standardise(pattern[:, down, across])


def _kept_frequencies(device: torch.device) -> tuple[Tensor, Tensor]:
    """Down and across, [D] each. They fill half of a ring, which the other half repeats."""
    frequencies = torch.fft.fftfreq(SIDE, 1 / SIDE).round().long()
    down, across = torch.meshgrid(frequencies, frequencies, indexing="ij")
    squares = down.square() + across.square()
    kept = (squares >= LOWEST_FREQUENCY**2) & (squares <= HIGHEST_FREQUENCY**2) & (across >= 0)
    return to_device(down[kept], device), to_device(across[kept], device)


def _turned(spectra: Tensor) -> Iterator[Tensor]:
    """[n,turns,D] for some of the `TURNS` at a time, plain and mirrored. A spectrum turns with its image."""
    down, across = _kept_frequencies(spectra.device)
    planes, centre = spectra.new_zeros(1, len(spectra), SIDE + 1, SIDE + 1), SIDE // 2
    planes[0][:, centre - down, centre - across] = spectra
    planes[0][:, centre + down, centre + across] = spectra
    angles = torch.arange(TURNS, device=spectra.device)[:, None] * (math.pi / TURNS)
    cos, sin, x = angles.cos(), angles.sin(), torch.stack([across, -across])[:, None]
    places = torch.stack([cos * x - sin * down, sin * x + cos * down], -1).flatten(0, 1) / centre
    for some in places.split(max(1, SPECTRA_AT_ONCE // len(spectra))):
        yield standardise(F.grid_sample(planes, some[None], align_corners=True)[0])


def _blurred(squares: Tensor, sigma: float, wrap: bool) -> Tensor:
    places = torch.arange(SIDE, dtype=squares.dtype, device=squares.device)
    apart = (places[:, None] - places).abs()
    if wrap:
        apart = torch.minimum(apart, SIDE - apart)
    gaussian = (-apart.square() / (2 * sigma**2)).softmax(1)
    return gaussian @ squares @ gaussian.T


def group_near_copies(labels: Tensor, features: Features, spectra: Tensor) -> Tensor:
    """[S]: each image's group, numbered in order of appearance. The images of a class are next to each other.

    A copy of a copy is in the same group. An image whose spectrum is not known has one of zeros.
    """
    groups, count = [], 0
    for members in torch.arange(len(labels), device=labels.device).split(class_sizes(labels)):
        linked = _same_pixels(spectra, members) | _same_features([x[members] for x in features])
        found, places = connected_components(linked.cpu().numpy(), directed=False)
        groups.append(torch.from_numpy(places).long() + count)
        count += found
    return torch.cat(groups).to(labels.device)


def class_sizes(labels: Tensor) -> list[int]:
    """In the order in which the classes' images come, which is not that of their labels."""
    return labels.unique_consecutive(return_counts=True)[1].tolist()


def _same_pixels(spectra: Tensor, members: Tensor) -> Tensor:
    own = spectra[members]
    if not own.any():
        return torch.zeros(len(own), len(own), dtype=torch.bool, device=own.device)
    within = reduce(torch.maximum, ((turned @ own.T).amax(1) for turned in _turned(own)))
    # A fixed camera makes all its images alike, and tiny ones are alike by chance. Both show in the other classes.
    rivals = (own @ spectra.T).index_fill(1, members, 0).amax(1)
    rivals = torch.maximum(rivals[:, None], rivals)
    # Drawings of one kind are all somewhat alike, and a copy must stand out from that.
    usual = (_usual(within) - BY_CHANCE).clamp(min=0, max=SAME_SCENE)
    return (rivals < SAME_SCENE) & (within > SAME_SCENE + torch.maximum(rivals, usual) / 2)


def _same_features(features: Features) -> Tensor:
    units = [standardise(in_solver_dtype(x.flatten(1))) for x in features]
    each = torch.stack([(1 - x @ x.T).clamp(min=0) for x in units])
    distances = (each / each.mean((1, 2), keepdim=True).clamp(min=1e-12)).sum(0)
    usual = -_usual(-distances)
    share = NEAR_IN_SEVERAL if len(features) > 1 else NEAR_IN_ONE
    return distances < share * usual


def _usual(likeness: Tensor) -> Tensor:
    """[n,n]: for each pair, the higher of its two images' median likenesses to the others."""
    medians = likeness.clone().fill_diagonal_(torch.nan).nanmedian(1).values
    return torch.maximum(medians[:, None], medians)
