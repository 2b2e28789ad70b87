"""Training batches: each image is decoded once, and a batch is augmented whole."""

from __future__ import annotations

import io
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fsl_fast.common.errors import InputError, look_up
from fsl_fast.common.memory import fits_on
from fsl_fast.common.transfers import stack_on, to_device
from fsl_fast.data import transforms
from fsl_fast.data.image_set import ImageSet
from fsl_fast.data.squares import Square, square, take_squares
from fsl_fast.data.workers import in_processes

MAX_RESIDENT_BYTES = 2**30
BYTES_A_COPY = 2**26

Draw = Callable[[int], Tensor]  # k -> [n, k], uniform in [0, 1)


@dataclass(frozen=True)
class Augmentation:
    """Images are kept as squares of `scale` times the size. `apply(pixels, size, draw, original sizes)` crops them."""

    apply: Callable[[Tensor, int, Draw, Tensor], Tensor]
    scale: float = 1.0

    def side(self, size: int) -> int:
        return round(size * self.scale)


def _crop_jitter_flip(pixels: Tensor, size: int, draw: Draw, originals: Tensor) -> Tensor:
    pixels = transforms.crop(pixels, draw(2), size)
    return transforms.flip(transforms.jitter(pixels, draw(3), order=draw(3).argsort(1)), draw(1))


def _jitter_flip(pixels: Tensor, size: int, draw: Draw, originals: Tensor) -> Tensor:
    return transforms.flip(transforms.jitter(pixels, draw(3)), draw(1))


def _margin(size: int) -> int:
    return max(1, round(size * 8 / 84))


def _pad_crop_flip(pixels: Tensor, size: int, draw: Draw, originals: Tensor) -> Tensor:
    padded = F.pad(pixels, [_margin(size)] * 4)
    return transforms.flip(transforms.crop(padded, draw(2), size), draw(1))


def _shift(pixels: Tensor, size: int, draw: Draw, originals: Tensor) -> Tensor:
    """For glyphs, which a mirror changes and a black border would add strokes to."""
    return transforms.crop(F.pad(pixels, [_margin(size)] * 4, mode="replicate"), draw(2), size)


def _resized_crop(pixels: Tensor, size: int, draw: Draw, originals: Tensor) -> Tensor:
    # Boxes are drawn on the original's shape, so that a crop's aspect is not that of the stored square.
    boxes = transforms.crop_boxes(originals, draw(transforms.BOX_DRAWS)) / originals.repeat(1, 2)
    return transforms.flip(transforms.jitter(transforms.resample(pixels, boxes, size), draw(3)), draw(1))


AUGMENTATIONS = {
    "crop-jitter-flip": Augmentation(_crop_jitter_flip, scale=8 / 7),
    "jitter-flip": Augmentation(_jitter_flip),
    "pad-crop-flip": Augmentation(_pad_crop_flip),
    "resized-crop": Augmentation(_resized_crop, scale=8 / 7),
    "shift": Augmentation(_shift),
    "none": Augmentation(lambda pixels, size, draw, originals: pixels),
}


class TrainingImages:
    """A set's decoded pixels: in memory up to 1 GiB, and beyond that mapped from a temporary file with no name."""

    def __init__(self, images: ImageSet, augmentation: str, size: int) -> None:
        self.images = images
        self.size = size
        self._on_gpu: Tensor | None = None
        self._augmentation = look_up("augmentation", augmentation, AUGMENTATIONS)
        side = self._augmentation.side(size)
        shape = (len(images), 3, side, side)
        if math.prod(shape) <= MAX_RESIDENT_BYTES:
            buffer = io.BytesIO()
            self._originals = self._decode(side, buffer.write)
            self._pixels = np.frombuffer(buffer.getbuffer(), dtype=np.uint8).reshape(shape)
            return
        try:
            # Written, then mapped: on a full disk a write is an error, but a store into a map kills the process.
            with tempfile.TemporaryFile() as file:
                self._originals = self._decode(side, file.write)
                file.flush()
                self._pixels = np.memmap(file, dtype=np.uint8, mode="r", shape=shape)
        except OSError as error:
            raise InputError(
                f"Cannot keep {math.prod(shape) / 2**30:.1f} GiB of decoded images in {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a folder with that much room."
            ) from error

    def _decode(self, side: int, write: Callable[[bytes], object]) -> Tensor:
        """Write every image as a square, and return the original sizes."""
        made = take_squares(side)

        def square_of(index: int) -> Square:
            return made.pop(self.images.digests[index], None) or square(self.images.read(index), side)

        sizes = []
        for pixels, size in in_processes(square_of, range(len(self.images)), f"Decoding {self.images.name}"):
            write(pixels)
            sizes.append(size)
        return torch.tensor(sizes)

    def __len__(self) -> int:
        return len(self.images)

    def keep_on(self, device: torch.device) -> None:
        """Copy all the pixels to a GPU, if they fit. A step then sends only its indices."""
        if fits_on(device, self._pixels.nbytes):
            self._on_gpu = torch.empty(self._pixels.shape, dtype=torch.uint8, device=device)
            step = max(1, BYTES_A_COPY // self._pixels[0].nbytes)
            for first in range(0, len(self), step):
                self._on_gpu[first : first + step] = torch.from_numpy(np.array(self._pixels[first : first + step]))

    def batch(self, indices: Tensor, generator: torch.Generator, device: torch.device | str = "cpu") -> Tensor:
        """uint8 [n, 3, size, size] on `device`. All chance comes from `generator`, which is the CPU's."""
        indices = indices.cpu()
        if self._on_gpu is None:
            pixels = stack_on(torch.device(device), [self._pixels[index] for index in indices.tolist()])
        else:
            pixels = self._on_gpu[to_device(indices, self._on_gpu.device)].to(device)
        draw = partial(torch.rand, len(indices), generator=generator, dtype=torch.float64)
        return self._augmentation.apply(pixels, self.size, draw, self._originals[indices])
