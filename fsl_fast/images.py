"""The one image reader, and the geometry that takes an image to a network's input. Imports no torch."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from fsl_fast.errors import InputError, look_up
from fsl_fast.files import PathLike

MAX_SIDE = 4096  # of a network's input, in pixels
MAX_PIXELS = 250_000_000  # of a file
# Pillow's own limit would turn away a phone's 200-megapixel photo.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

# Named one by one because some of Pillow's other readers start outside programs. HEIF needs a plug-in.
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
INTERPOLATIONS = {method.name.lower(): method for method in Image.Resampling}
MAX_ASPECT = 16
DECODER_ERRORS = (OSError, SyntaxError, ValueError, TypeError, EOFError, RuntimeError, struct.error)
# By EXIF orientation. ImageOps.exif_transpose also rewrites the other tags, and fails on a malformed one.
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImage(InputError):
    """The file cannot be taken as an image."""


def read_image(path: PathLike, bit_depth: int | None = None) -> Image.Image:
    """The upright 8-bit RGB image in a file, with any transparency laid on white.

    `bit_depth` is the number of bits in use in a 16-bit file; the default is all 16.
    """
    return decode(read_bytes(path), str(path), bit_depth)[0]


def read_bytes(path: PathLike) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UnreadableImage(f"{path}: {error.strerror}") from error


def decode(content: bytes | Image.Image, name: str, bit_depth: int | None = None) -> tuple[Image.Image, int | None]:
    """What `read_image` gives and, for a 16-bit file, its largest value, which `check_bit_depth` wants."""
    if bit_depth is not None and not 8 <= bit_depth <= 16:
        raise InputError(f"--bit-depth must be between 8 and 16, not {bit_depth}.")
    try:
        return _decode(_open(io.BytesIO(content)) if isinstance(content, bytes) else content, bit_depth or 16)
    except UnidentifiedImageError as error:
        assert isinstance(content, bytes)
        raise UnreadableImage(f"{name}: {_describe_foreign(content)}") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImage(f"{name}: over the limit of {MAX_PIXELS:,} pixels; scale it down") from error
    except UnreadableImage as error:
        raise UnreadableImage(f"{name}: {error}") from None
    except DECODER_ERRORS as error:
        raise UnreadableImage(f"{name}: damaged or cut short ({error})") from error


def is_image(path: PathLike) -> bool:
    """Whether the header is that of a known format."""
    try:
        with _open(Path(path)):
            return True
    except Image.DecompressionBombError:
        return True
    except DECODER_ERRORS:
        return False


def has_16_bits(path: PathLike) -> bool:
    """From the header alone. What is wrong with an unreadable file is for `decode` to say."""
    try:
        with _open(Path(path)) as opened:
            return _is_deep(opened)
    except (*DECODER_ERRORS, Image.DecompressionBombError):
        return False


def check_bit_depth(peaks: Iterable[int | None], bit_depth: int | None) -> None:
    """Refuse 16-bit files that would all come out nearly black. One dark file among bright ones proves nothing."""
    if bit_depth is not None:
        return
    dark = 0
    for peak in peaks:  # which may be decoded on demand, so the first bright one ends the search
        if peak is not None and peak >= 4096:
            return
        dark += peak is not None
    if dark:
        raise InputError(
            f"Every 16-bit image here ({dark}) stays under 4,096, so it would be read as nearly black. "
            "Give the sensor's depth, as in --bit-depth 12, or --bit-depth 16 if the images really are that dark."
        )


@cache
def _installed_formats() -> list[str]:
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


def _describe_foreign(content: bytes) -> str:
    if not content:
        return "the file is empty"
    if content[128:132] == b"DICM":
        return "DICOM is not read; export it as 16-bit PNG"
    if content[4:8] == b"ftyp":
        return "HEIC and video are not read; export it as JPEG or PNG"
    if content[:4] in (b"II*\0", b"MM\0*"):
        return "a TIFF that is damaged, multi-band or floating-point; save it as 8- or 16-bit grey, or as RGB"
    return "not an image in a known format, such as JPEG, PNG or TIFF"


def _open(file: io.BytesIO | Path) -> Image.Image:
    return Image.open(file, formats=_installed_formats())


def _is_deep(opened: Image.Image) -> bool:
    # Only the undecoded file shows that colour has 16 bits: Pillow keeps the upper 8.
    tiles = getattr(opened, "tile", [])
    return opened.mode.startswith("I") or any(mark in str(t.args) for t in tiles for mark in (";16B", ";16L", ";16N"))


def _decode(opened: Image.Image, bit_depth: int) -> tuple[Image.Image, int | None]:
    if opened.width * opened.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    tags = getattr(opened, "tag_v2", {})
    bands = tags.get(ExifTags.Base.SamplesPerPixel, 1)
    if bands > len(opened.getbands()):
        raise UnreadableImage(f"a TIFF of {bands} bands; save the three that you want as RGB")
    if opened.mode == "F":
        raise UnreadableImage("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    deep = _is_deep(opened)
    opened.load()
    orientation = opened.getexif().get(ExifTags.Base.Orientation)
    image = opened.transpose(UPRIGHT[orientation]) if orientation in UPRIGHT else opened

    if image.mode.startswith("I"):
        white_is_zero = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
        return _scale_grey(image, bit_depth, white_is_zero)
    image = _on_white(image)
    if not deep:
        return image, None
    if bit_depth < 16:
        raise UnreadableImage("--bit-depth applies to grey files, and this is 16-bit colour; save it with 8 bits")
    return image, int(np.asarray(image).max()) << 8


def _scale_grey(image: Image.Image, bit_depth: int, white_is_zero: bool) -> tuple[Image.Image, int]:
    values = np.asarray(image)
    low, peak, white = int(values.min()), int(values.max()), 2**bit_depth - 1
    if low < 0 or peak > white:
        raise UnreadableImage(f"its values run from {low} to {peak}, but a --bit-depth of {bit_depth} ends at {white}")
    levels = np.rint(np.linspace(0, 255, white + 1)).astype(np.uint8)
    grey = (levels[::-1] if white_is_zero else levels)[values]
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey).convert("RGB"), peak


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def resized(image: Image.Image, width: int, height: int, method: int = Image.Resampling.BILINEAR) -> Image.Image:
    """Pillow's resize. It rounds between its two passes, and releases differ in their order, so that is fixed here."""
    rows_first = image.height - height > max(0, 2 * (image.width - width))
    halfway = (image.width, height) if rows_first else (width, image.height)
    return image.resize(halfway, method).resize((width, height), method)


def check_side(side: int | None) -> None:
    """Refuse an input size over the limit, before a network is built for it."""
    if side is not None and side > MAX_SIDE:
        raise InputError(f"An image size of {side:,} px is over the limit of {MAX_SIDE:,}: lower --image-size.")


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """Resize to `resize` x `resize`, then crop the centre to `size`. `mean` and `std` apply to pixels in [0, 1].

    With `keep_aspect` it is the short side that goes to `resize`, as in torchvision.
    """

    size: int
    resize: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bilinear"
    keep_aspect: bool = False

    def __post_init__(self) -> None:
        # JSON gives lists, which would neither hash nor compare equal.
        object.__setattr__(self, "mean", tuple(map(float, self.mean)))
        object.__setattr__(self, "std", tuple(map(float, self.std)))
        look_up("interpolation", self.interpolation, INTERPOLATIONS)
        check_side(self.size)
        if self.resize > MAX_SIDE:
            raise InputError(
                f"Images of {self.size:,} px would be cropped from {self.resize:,} px, which is over the limit of "
                f"{MAX_SIDE:,}: lower --image-size, or in training test_resize."
            )
        if not 1 <= self.size <= self.resize:
            raise InputError(f"The image size must be between 1 and the resize ({self.resize}), not {self.size}.")
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            raise InputError(f"Normalisation needs three means and three positive stds, not {self.mean}, {self.std}.")

    def pixels(self, image: Image.Image) -> np.ndarray:
        """uint8 [size, size, 3]."""
        method = INTERPOLATIONS[self.interpolation]
        width = height = self.resize
        if self.keep_aspect:
            width, height = (self.resize * side // min(image.size) for side in image.size)
        left, top = round((width - self.size) / 2), round((height - self.size) / 2)
        right, bottom = left + self.size, top + self.size
        if max(width, height) <= MAX_ASPECT * self.resize:
            return np.array(resized(image, width, height, method).crop((left, top, right, bottom)))
        # Enlarging a thin strip whole could take gigabytes, so resample only the part that is kept.
        across, down = image.width / width, image.height / height
        kept = (left * across, top * down, min(right * across, image.width), min(bottom * down, image.height))
        return np.array(image.resize((self.size, self.size), method, box=kept))
