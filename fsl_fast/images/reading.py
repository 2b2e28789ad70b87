"""The one image reader."""

from __future__ import annotations

import io
import math
import struct
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from fsl_fast.common.errors import InputError
from fsl_fast.common.files import PathLike
from fsl_fast.common.job_options import Decoding

MAX_PIXELS = 250_000_000  # of a file
# Pillow's own limit would turn away a phone's 200-megapixel photo.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

STRIP_PIXELS = 2**20  # of a large image, for steps that would otherwise copy it whole

# Named one by one because some of Pillow's other readers start outside programs. HEIF needs a plug-in.
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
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


def read_image(path: PathLike, decoding: Decoding) -> Image.Image:
    """The upright 8-bit RGB image in a file, with any transparency laid on white."""
    return decode(read_bytes(path), str(path), decoding)[0]


def read_bytes(path: PathLike) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UnreadableImage(f"{path}: {error.strerror}") from error


def decode(content: bytes | Image.Image, name: str, decoding: Decoding) -> tuple[Image.Image, int | None]:
    """What `read_image` gives and, for a 16-bit file, its largest value, which `refuse_dark_set` wants."""
    try:
        if isinstance(content, bytes):
            return _decode(_drafted(_open(io.BytesIO(content)), decoding), decoding)
        image, peak = _decode(_within_limit(content), decoding)
        return image.copy() if image is content else image, peak  # the caller's image stays the caller's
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


def pixels_to_decode(path: PathLike, decoding: Decoding) -> int:
    """From the header alone: how many pixels `decode` will hold. A progressive JPEG is held whole at any scale."""
    try:
        with _open(Path(path)) as opened:
            return math.prod((opened if opened.info.get("progressive") else _drafted(opened, decoding)).size)
    except (*DECODER_ERRORS, Image.DecompressionBombError):
        return 0


def refuse_dark_set(peaks: Iterable[int | None], decoding: Decoding) -> None:
    """Refuse 16-bit files that would all come out nearly black. One dark file among bright ones proves nothing."""
    if decoding.bit_depth is not None:
        return
    dark = 0
    for peak in peaks:  # which may be decoded on demand, so the first bright one ends the search
        if peak is not None and peak >= 4096:
            return
        dark += peak is not None
    if dark:
        raise InputError(
            f"Every 16-bit image here ({dark}) stays under 4,096, so it would be read as nearly black. "
            "Give the sensor's depth, as in `bit_depth=12`, or `bit_depth=16` if the images really are that dark."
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
    Image.preinit()  # the readers of the commonest formats; importing all the others takes longer than an image
    try:
        return Image.open(file, formats=("JPEG", "PNG"))
    except UnidentifiedImageError:
        return Image.open(file, formats=_installed_formats())


def _is_deep(opened: Image.Image) -> bool:
    # Only the undecoded file shows that colour has 16 bits: Pillow keeps the upper 8.
    tiles = getattr(opened, "tile", [])
    return opened.mode.startswith("I") or any(mark in str(t.args) for t in tiles for mark in (";16B", ";16L", ";16N"))


def _within_limit(opened: Image.Image) -> Image.Image:
    if opened.width * opened.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return opened


def _drafted(opened: Image.Image, decoding: Decoding) -> Image.Image:
    """Set to decode at a smaller scale, if it is a JPEG."""
    _within_limit(opened)
    if decoding.decode_size:
        opened.draft(None, (decoding.decode_size, decoding.decode_size))
    return opened


def _decode(opened: Image.Image, decoding: Decoding) -> tuple[Image.Image, int | None]:
    bit_depth = decoding.bit_depth or 16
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
        raise UnreadableImage("`bit_depth` applies to grey files, and this is 16-bit colour; save it with 8 bits")
    return image, int(np.asarray(image).max()) << 8


def _scale_grey(image: Image.Image, bit_depth: int, white_is_zero: bool) -> tuple[Image.Image, int]:
    values = np.asarray(image)
    low, peak, white = int(values.min()), int(values.max()), 2**bit_depth - 1
    if low < 0 or peak > white:
        raise UnreadableImage(f"its values run from {low} to {peak}, but a `bit_depth` of {bit_depth} ends at {white}")
    levels = np.rint(np.linspace(0, 255, white + 1)).astype(np.uint8)
    grey = (levels[::-1] if white_is_zero else levels)[values]
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey).convert("RGB"), peak


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    result, step = Image.new("RGB", image.size), max(1, STRIP_PIXELS // image.width)
    for top in range(0, image.height, step):  # whole, a photo would be held five times
        strip = image.crop((0, top, image.width, min(image.height, top + step))).convert("RGBA")
        result.paste(Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip).convert("RGB"), (0, top))
    return result
