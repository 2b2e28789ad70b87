"""Images as tensors. They stay 8-bit until they reach the device, which is a quarter of the bytes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fsl_fast.common.transfers import to_device
from fsl_fast.data.image_set import ImageSet
from fsl_fast.data.workers import in_processes
from fsl_fast.images import Preprocessing

Indices = Sequence[int] | np.ndarray | Tensor

MAX_KEPT_BYTES = 2**31


def as_list(indices: Indices) -> list[int]:
    return torch.as_tensor(indices, dtype=torch.int64).tolist()


def load_pixels(images: ImageSet, indices: Indices, preprocessing: Preprocessing) -> Tensor:
    """The images at `indices`, resized and cropped, as uint8 [n, 3, size, size].

    Example:
        batch = normalise(load_pixels(images, range(8), preprocessing), preprocessing)
    """
    rows = as_list(indices)
    batch = np.empty((len(rows), 3, preprocessing.size, preprocessing.size), dtype=np.uint8)
    for place, pixels in enumerate(read_pixels(images, rows, preprocessing)):
        batch[place] = pixels.transpose(2, 0, 1)
    return torch.from_numpy(batch)


def read_pixels(images: ImageSet, rows: Sequence[int], preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    """uint8 [size, size, 3] for each row. The next images are decoded while the caller works."""

    def decoded(some: Sequence[int]) -> Iterator[np.ndarray]:
        return in_processes(lambda row: preprocessing.pixels(images.read(row)), some)

    if images.kept_pixels is None:
        return decoded(rows)
    kept = images.kept_pixels.setdefault(preprocessing, {})
    new = [row for row in rows if images.digests[row] not in kept]
    kept.update(zip([images.digests[row] for row in new], decoded(new), strict=True))
    return (kept[images.digests[row]] for row in rows)


def keeping_pixels(images: ImageSet, size: int) -> ImageSet:
    """The set, for a job that reads it many times at `size` pixels. Each image is decoded once, if they all fit."""
    return replace(images, kept_pixels={}) if len(images) * 3 * size**2 <= MAX_KEPT_BYTES else images


def normalise(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """uint8 [..., 3, H, W] to float32 (pixels / 255 - mean) / std, on the same device."""
    if pixels.dtype != torch.uint8:
        raise TypeError(f"normalise takes uint8 pixels, not {pixels.dtype}")
    scales = torch.tensor([preprocessing.mean, preprocessing.std], dtype=torch.float32).view(2, 3, 1, 1)
    mean, std = to_device(scales, pixels.device)
    return pixels.to(torch.float32).div_(255).sub_(mean).div_(std)
