"""Gram matrices of gathered rows, which are never copied.

Far from the origin all rows point nearly one way, and float32 products would lose what tells them apart. So every row
but an episode's first, m, is written x = a m + r, and only the residuals r are multiplied. The caller puts the two
parts together again in float64.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

# Two waves of a large GPU.
PROGRAMS = 256
# The columns that a program sums in float32, before it adds its result in float64.
SHORTEST_SPAN, LONGEST_SPAN = 256, 4096
STEP = 16


@triton.jit
def _row_starts(
    rows: tl.tensor, places: tl.tensor, count: tl.tensor, bank_rows: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    """A place past the end reads the first row, and its results are not stored."""
    chosen = tl.load(rows + tl.where(places < count, places, 0))
    return tl.minimum(tl.maximum(chosen, 0), bank_rows - 1) * stride


@triton.jit
def _along(
    bank: tl.tensor,
    rows: tl.tensor,
    along: tl.tensor,
    count: tl.tensor,
    bank_rows: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(count, ROWS)
    episode = (tl.program_id(0) // tiles).to(tl.int64)
    places = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    starts = _row_starts(rows + episode * count, places, count, bank_rows, stride)
    first_start = _row_starts(rows + episode * count, 0, count, bank_rows, stride)
    dots, squares = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((1, COLUMNS), tl.float32)
    for first in range(0, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        m = tl.load(bank + first_start + columns, columns < width, 0.0).to(tl.float32)
        dots += tl.load(bank + starts[:, None] + columns, columns < width, 0.0).to(tl.float32) * m
        squares += m * m
    square = tl.sum(squares, 1)
    share = tl.where((places > 0) & (square > 1e-30), tl.sum(dots, 1) / tl.maximum(square, 1e-30), 0.0)
    tl.store(along + episode * count + places, share, places < count)


@triton.jit
def _high_part(x: tl.tensor) -> tl.tensor:
    """Rounded to tf32's 11 bits."""
    return ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _residual_gram(
    bank: tl.tensor,
    rows: tl.tensor,
    along: tl.tensor,
    gram: tl.tensor,
    count: tl.tensor,
    bank_rows: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    span: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    ONE_TILE: tl.constexpr,
) -> None:
    tiles, spans = tl.cdiv(count, TILE), tl.cdiv(width, span)
    tile, piece = tl.program_id(0) % (tiles * tiles), tl.program_id(0) // (tiles * tiles)
    episode, begin = (piece // spans).to(tl.int64), piece % spans * span
    rows, along = rows + episode * count, along + episode * count
    i = tile // tiles * TILE + tl.arange(0, TILE)
    j = tile % tiles * TILE + tl.arange(0, TILE)
    i_rows = bank + _row_starts(rows, i, count, bank_rows, stride)[:, None]
    j_rows = bank + _row_starts(rows, j, count, bank_rows, stride)[:, None]
    first_row = bank + _row_starts(rows, 0, count, bank_rows, stride)
    i_along, j_along = tl.load(along + i, i < count, 0.0)[:, None], tl.load(along + j, j < count, 0.0)[:, None]

    total = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, tl.minimum(span, width - begin), STEP):
        columns = begin + first + tl.arange(0, STEP)[None, :]
        m = tl.load(first_row + columns, columns < width, 0.0).to(tl.float32)
        right = tl.load(j_rows + columns, columns < width, 0.0).to(tl.float32) - j_along * m
        right_high = _high_part(right)
        if ONE_TILE:
            left_high = right_high
        else:
            left_high = _high_part(tl.load(i_rows + columns, columns < width, 0.0).to(tl.float32) - i_along * m)
        # Tensor cores round their sums toward zero, so each step starts afresh, with its small term.
        small = tl.dot(left_high, tl.trans(2 * (right - right_high)), input_precision="tf32")
        total += tl.dot(left_high, tl.trans(right_high), small, input_precision="tf32")
    inside = (i < count)[:, None] & (j < count)[None, :]
    corner = gram + (episode * count + tile // tiles * TILE) * count + tile % tiles * TILE
    within = tl.arange(0, TILE)[:, None] * count + tl.arange(0, TILE)[None, :]
    tl.atomic_add(corner + within, total.to(tl.float64), inside, "relaxed")


def add_residual_gram(bank: Tensor, rows: Tensor, along: Tensor, gram: Tensor) -> None:
    """For `rows [E,n]` of `bank [M,D]`, fill `along [E,n]` with each a (0 for m), and add to float64 `gram [E,n,n]`.

    What is added is high (high + 2 low)^T. Its symmetric part is the residuals' Gram matrix, for two products in place
    of three. All but the bank are contiguous.
    """
    (episodes, count), width = rows.shape, bank.shape[1]
    sizes = count, len(bank), width, bank.stride(0)
    _along[(episodes * triton.cdiv(count, 4),)](bank, rows, along, *sizes, ROWS=4, COLUMNS=512)

    tile = min(128, max(32, triton.next_power_of_2(count)))
    tiles = episodes * triton.cdiv(count, tile) ** 2
    even_span = STEP * triton.cdiv(width, STEP * max(PROGRAMS // tiles, triton.cdiv(width, LONGEST_SPAN)))
    span = max(SHORTEST_SPAN, even_span)
    shape = {"TILE": tile, "STEP": STEP, "ONE_TILE": count <= tile, "num_warps": 8 if tile == 128 else 4}
    _residual_gram[(tiles * triton.cdiv(width, span),)](bank, rows, along, gram, *sizes, span, **shape, num_stages=3)
