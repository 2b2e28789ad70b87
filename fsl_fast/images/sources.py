"""Images as Python callers hold them: paths, PIL images, arrays or tensors, alone or many. Imports no torch."""

from __future__ import annotations

import io
import math
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from fsl_fast.common.arrays import is_tensor
from fsl_fast.common.errors import InputError
from fsl_fast.common.files import PathLike
from fsl_fast.common.job_options import Decoding
from fsl_fast.images.finding import find_images
from fsl_fast.images.reading import (
    DECODER_ERRORS,
    UnreadableImage,
    decode,
    has_16_bits,
    pixels_to_decode,
    read_bytes,
    refuse_dark_set,
)

OneImage: TypeAlias = PathLike | Image.Image | ArrayLike
Images: TypeAlias = OneImage | Iterable[OneImage]  # a path may be a folder, and an array a batch

CHANNELS = (1, 3, 4)
_CALLERS_IMAGES = threading.Lock()  # one may be listed twice, and Pillow decodes it in place on first use


class Source(NamedTuple):
    name: str  # the path, or the place in the caller's list
    held: Any = None  # a PIL image, an array or a tensor; None for a file

    def read(self, decoding: Decoding) -> tuple[Image.Image, int | None]:
        """As `images.decode`, so that an image in memory is treated as its file would be."""
        if self.held is None:
            return decode(read_bytes(self.name), self.name, decoding)
        if not isinstance(self.held, Image.Image):
            return decode(_from_array(self.held, self.name), self.name, decoding)
        with _CALLERS_IMAGES:
            return decode(_readable(self.held, self.name), self.name, decoding)

    def pixels_to_decode(self, decoding: Decoding) -> int:
        if self.held is None:
            return pixels_to_decode(self.name, decoding)
        return math.prod(self.held.size if isinstance(self.held, Image.Image) else getattr(self.held, "shape", [0]))

    def may_have_16_bits(self) -> bool:
        return has_16_bits(self.name) if self.held is None else "uint8" not in str(getattr(self.held, "dtype", ""))


def is_path(given: object) -> bool:
    return isinstance(given, str | os.PathLike)


def list_sources(images: Any) -> list[Source]:
    """A source for each item of `images`; or for the one image, or each in the one folder, that it is."""
    if is_path(images):
        return [Source(path) for path in find_images([images])]
    if getattr(images, "ndim", 0) == 2 and images.shape[1] == 1:  # a column of paths, as scikit-learn passes them
        images = np.asarray(images)[:, 0]
    if isinstance(images, Image.Image) or _is_one_array(images) or not isinstance(images, Iterable):
        images = [images]
    sources = []
    for place, item in enumerate(images):
        if item is None:
            raise InputError(f"image {place} is None. Pass a path, a PIL image, an array or a tensor.")
        sources.append(Source(str(Path(item).expanduser())) if is_path(item) else Source(f"image {place}", item))
    return sources


def check_sources(sources: Iterable[Source], decoding: Decoding) -> None:
    """Refuse a set of 12-bit images before the long work, decoding as few as will tell."""

    def peaks() -> Iterator[int | None]:
        for source in filter(Source.may_have_16_bits, sources):
            with suppress(UnreadableImage):  # it is named when it is read
                yield source.read(decoding)[1]

    refuse_dark_set(peaks(), decoding)


def _readable(image: Image.Image, name: str) -> Image.Image:
    """Pillow reads pixels on first use, which it cannot do after a `with` block. The file is then opened again."""
    file = getattr(image, "fp", None)
    if not getattr(image, "tile", None):  # its pixels have been read, or it never had a file
        try:
            image.load()
        except ValueError:  # close() discards them, with any changes that were made to them
            raise _closed(name) from None
        return image
    if file is not None and not getattr(file, "closed", False):
        return image
    if path := getattr(image, "filename", None):
        with suppress(*DECODER_ERRORS):
            again = Image.open(io.BytesIO(read_bytes(os.fsdecode(path))), formats=[str(image.format)])
            again.seek(image.tell())
            if _header(again) == _header(image):
                return again
    raise _closed(name)


def _header(image: Image.Image) -> tuple[object, ...]:
    return image.size, image.mode, getattr(image, "tile", None), getattr(image, "quantization", None)


def _closed(name: str) -> UnreadableImage:
    return UnreadableImage(
        f"{name}: a PIL image that has been closed, and cannot be read again from its file. "
        "Pass its path, or an image.copy() made while it is open."
    )


def _is_one_array(array: Any) -> bool:
    """Three axes are a stack of grey images unless one end can be channels. Only tensors put RGBA first."""
    axes, leading = getattr(array, "ndim", 0), CHANNELS if is_tensor(array) else (3,)
    return axes == 2 or (axes == 3 and (array.shape[2] in CHANNELS or len(array) in leading))


def _from_array(array: Any, name: str) -> Image.Image:
    tensor = is_tensor(array)
    if tensor:
        array = (array.float() if array.is_floating_point() else array).detach().cpu()
    values = np.asarray(array)
    # Where both ends could be channels, tensors have them first and arrays last.
    if values.ndim == 3 and len(values) in CHANNELS and (tensor or values.shape[2] not in CHANNELS):
        values = values.transpose(1, 2, 0)
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[..., 0]
    shaped = values.size > 0 and (values.ndim == 2 or (values.ndim == 3 and values.shape[2] in CHANNELS))
    if not shaped or values.dtype.kind not in "buif":
        raise InputError(
            f"{name} is {values.dtype} of shape {list(values.shape)}, not an image. Pass a path, a PIL image, "
            "or numbers shaped [height, width], [height, width, channels] or [channels, height, width]."
        )
    if values.dtype == np.uint16 and values.ndim == 2:
        return Image.fromarray(values)
    white = 255 if values.dtype.kind in "ui" else 1
    if not 0 <= values.min() <= values.max() <= white:
        raise UnreadableImage(
            f"{name}: {values.dtype} pixels must run from 0 to {white}, not {values.min():g} to {values.max():g}. "
            "Pass them unnormalised, as uint8, as floats from 0 to 1, or as uint16 grey."
        )
    return Image.fromarray((values if white == 255 else np.rint(255.0 * values)).astype(np.uint8))
