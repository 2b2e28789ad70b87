"""Training's small copies of the images, which can be made while the files are first checked."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

MOST_KEPT_BYTES = 2**30


class Square(NamedTuple):
    pixels: bytes  # [3,side,side]
    original_size: tuple[int, int]


def square(image: Image.Image, side: int) -> Square:
    return Square(
        np.asarray(image.resize((side, side), Image.Resampling.BILINEAR)).transpose(2, 0, 1).tobytes(), image.size
    )


@dataclass
class Squares:
    side: int
    by_digest: dict[str, Square] = field(default_factory=dict)  # of the pixels

    @property
    def room(self) -> int:
        """For so many more."""
        return MOST_KEPT_BYTES // (3 * self.side**2) - len(self.by_digest)


kept: ContextVar[Squares | None] = ContextVar("kept", default=None)


@contextmanager
def keeping_squares(side: int | None) -> Iterator[None]:
    """Within the block, a file that has to be decoded to be checked leaves its square, for `take_squares`."""
    token = kept.set(Squares(side) if side else None)
    try:
        yield
    finally:
        kept.reset(token)


def take_squares(side: int) -> dict[str, Square]:
    """Those of that side. None is kept any longer."""
    squares = kept.get()
    if squares is None:
        return {}
    found, squares.by_digest = squares.by_digest, {}
    return found if squares.side == side else {}
