"""Batch normalisation with its skip, pooling and activation. Memory traffic is all the cost, and nothing is kept but z.

Maps are channels-last. A program takes a tile of channels, and a run of pixels or of pooling windows. Sums over the
batch are made in two stages, without atomics, so they are the same on every run.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

Layer = tuple[Tensor, Tensor, Tensor, Tensor]  # gamma, beta, and the batch's mean and biased variance

# Enough to fill a large GPU several times over. More would only lengthen the second stage of a sum.
SUMMING_PROGRAMS = 528
FEWEST_ROUNDS = 4  # of a summing program, whose last step across its threads costs about as much as one

# Triton would compile anew for each of these that is 1, or a multiple of 16.
_jit_on_maps = triton.jit(do_not_specialize=["count", "run", "height", "width", "down", "across"])


@triton.jit
def _place(channels: tl.tensor, TILE: tl.constexpr) -> tuple:
    """This program's part of the pixels, and its channels [1,TILE]. Neighbouring programs read neighbouring memory."""
    tiles = tl.cdiv(channels, TILE)
    part, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    return part.to(tl.int64), tile * TILE + tl.arange(0, TILE)[None, :]


@triton.jit
def _load(maps: tl.tensor, at: tl.tensor, there: tl.tensor) -> tl.tensor:
    return tl.load(maps + at, there, 0.0).to(tl.float32)


@triton.jit
def _store(maps: tl.tensor, at: tl.tensor, there: tl.tensor, x: tl.tensor) -> None:
    tl.store(maps + at, x.to(maps.dtype.element_ty), there)


@_jit_on_maps
def _moments(
    z: tl.tensor,
    moments: tl.tensor,
    count: tl.tensor,
    run: tl.tensor,
    channels: tl.tensor,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`moments [parts,2,C]`: the mean of each `run` pixels, and their summed squares about it."""
    part, c = _place(channels, TILE)
    start = part * run
    length, i = tl.minimum(count - start, run), tl.arange(0, ROWS)[:, None]
    # Squares about zero would cancel far from the origin, so they are taken about the first pixels' mean.
    head = _load(z, (start + i) * channels + c, (i < length) & (c < channels))
    origin = tl.sum(head, 0, keep_dims=True) / tl.minimum(length, ROWS).to(tl.float32)
    sums, squares = tl.zeros((ROWS, TILE), tl.float32), tl.zeros((ROWS, TILE), tl.float32)
    for first in range(0, run, ROWS):
        there = (first + i < length) & (c < channels)
        spread = tl.where(there, _load(z, (start + first + i) * channels + c, there) - origin, 0.0)
        sums += spread
        squares += spread * spread
    total = tl.sum(sums, 0, keep_dims=True)
    shift = total / length.to(tl.float32)
    entry = moments + part * 2 * channels + c
    tl.store(entry, origin + shift, c < channels)
    tl.store(entry + channels, tl.sum(squares, 0, keep_dims=True) - total * shift, c < channels)


@_jit_on_maps
def _merge_moments(
    moments: tl.tensor,
    mean: tl.tensor,
    var: tl.tensor,
    count: tl.tensor,
    run: tl.tensor,
    channels: tl.tensor,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """In float64, and about the first part's mean."""
    c = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    origin = tl.load(moments + c, c < channels, 0.0).to(tl.float64)
    sums, squares = tl.zeros((ROWS, TILE), tl.float64), tl.zeros((ROWS, TILE), tl.float64)
    for first in range(0, tl.cdiv(count, run), ROWS):
        part = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        length = tl.minimum(tl.maximum(count - part * run, 0), run)
        entry, there = moments + part * 2 * channels + c, (length > 0) & (c < channels)
        shift = tl.load(entry, there, 0.0).to(tl.float64) - origin
        sums += length * shift
        squares += length * shift * shift + tl.load(entry + channels, there, 0.0).to(tl.float64)
    shift = tl.sum(sums, 0, keep_dims=True) / count
    spread = tl.sum(squares, 0, keep_dims=True) / count - shift * shift
    _store(mean, c, c < channels, origin + shift)
    _store(var, c, c < channels, tl.where(spread < 0, 0.0, spread))


@triton.jit
def _vectors(layer: tl.tuple, c: tl.tensor, channels: tl.tensor, eps: tl.tensor) -> tuple:
    """gamma, beta, the mean, and one over the deviation."""
    deviation = tl.sqrt_rn(_load(layer[3], c, c < channels) + eps)
    inverse = tl.div_rn(tl.full(c.shape, 1.0, tl.float32), deviation)
    return _load(layer[0], c, c < channels), _load(layer[1], c, c < channels), _load(layer[2], c, c < channels), inverse


@triton.jit
def _pixel(window: tl.tensor, corner: tl.constexpr, sides: tl.tuple, SIDE: tl.constexpr) -> tuple:
    """The number of a window's pixel, and whether the map has it. `sides` are the map's, then those in windows."""
    if SIDE == 1:
        pixel, inside = window, window >= 0
    else:
        height, width, down, across = sides
        line = window // across
        row, column = line % down * SIDE + corner // SIDE, window % across * SIDE + corner % SIDE
        pixel, inside = (line // down * height + row) * width + column, (row < height) & (column < width)
    return pixel, inside


@triton.jit
def _largest(
    z: tl.tensor,
    skip: tl.tensor,
    vectors: tl.tuple,
    window: tl.tensor,
    c: tl.tensor,
    there: tl.tensor,
    channels: tl.tensor,
    sides: tl.tuple,
    SIDE: tl.constexpr,
) -> tuple:
    """Each window's largest value before the activation, which corner has it, and that corner's standardised z.

    As in torch, the first of equals wins, and a NaN beats all.
    """
    gamma, beta, mean, inverse = vectors
    for corner in tl.static_range(SIDE * SIDE):
        pixel, inside = _pixel(window, corner, sides, SIDE)
        standard = (_load(z, pixel * channels + c, there & inside) - mean) * inverse
        value = standard * gamma + beta
        if skip is not None:
            value += _load(skip, pixel * channels + c, there & inside)
        if corner == 0:
            best, winner, best_standard = value, tl.zeros(value.shape, tl.int32), standard
        else:
            wins = inside & ((value > best) | (value != value))
            best, winner = tl.where(wins, value, best), tl.where(wins, corner, winner)
            best_standard = tl.where(wins, standard, best_standard)
    return best, winner, best_standard


@_jit_on_maps
def _normalise(
    z: tl.tensor,
    skip: tl.tensor,
    y: tl.tensor,
    layer: tl.tuple,
    slope: tl.tensor,
    eps: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    SIDE: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    part, c = _place(channels, TILE)
    window = part * ROWS + tl.arange(0, ROWS)[:, None]
    there, vectors = (window < count) & (c < channels), _vectors(layer, c, channels, eps)
    best, _, _ = _largest(z, skip, vectors, window, c, there, channels, (height, width, down, across), SIDE)
    _store(y, window * channels + c, there, tl.where(best < 0, best * slope, best))


@_jit_on_maps
def _gradient_sums(
    grad: tl.tensor,
    z: tl.tensor,
    skip: tl.tensor,
    sums: tl.tensor,
    layer: tl.tuple,
    slope: tl.tensor,
    eps: tl.tensor,
    count: tl.tensor,
    run: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    SIDE: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`sums [parts,2,C]`: what each `run` windows add to the gradients of gamma and beta."""
    part, c = _place(channels, TILE)
    vectors, sides = _vectors(layer, c, channels, eps), (height, width, down, across)
    dgamma, dbeta = tl.zeros((ROWS, TILE), tl.float32), tl.zeros((ROWS, TILE), tl.float32)
    for first in range(0, run, ROWS):
        window = part * run + first + tl.arange(0, ROWS)[:, None]
        there = (window < count) & (c < channels)
        best, _, standard = _largest(z, skip, vectors, window, c, there, channels, sides, SIDE)
        pull = _load(grad, window * channels + c, there) * tl.where(best <= 0, slope, 1.0)
        dgamma += pull * standard
        dbeta += pull
    entry = sums + part * 2 * channels + c
    tl.store(entry, tl.sum(dgamma, 0, keep_dims=True), c < channels)
    tl.store(entry + channels, tl.sum(dbeta, 0, keep_dims=True), c < channels)


@_jit_on_maps
def _merge_sums(
    sums: tl.tensor,
    dgamma: tl.tensor,
    dbeta: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    c = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    along, common = tl.zeros((ROWS, TILE), tl.float32), tl.zeros((ROWS, TILE), tl.float32)
    for first in range(0, count, ROWS):
        part = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        at, there = part * 2 * channels + c, (part < count) & (c < channels)
        along += _load(sums, at, there)
        common += _load(sums, at + channels, there)
    tl.store(dgamma + c, tl.sum(along, 0, keep_dims=True), c < channels)
    tl.store(dbeta + c, tl.sum(common, 0, keep_dims=True), c < channels)


@_jit_on_maps
def _gradient_maps(
    grad: tl.tensor,
    z: tl.tensor,
    skip: tl.tensor,
    dz: tl.tensor,
    dskip: tl.tensor,
    dgamma: tl.tensor,
    dbeta: tl.tensor,
    layer: tl.tuple,
    slope: tl.tensor,
    eps: tl.tensor,
    share: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    SIDE: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Its windows cover the map, even an odd edge that pooling dropped. `share` is one over the number of pixels."""
    part, c = _place(channels, TILE)
    window = part * ROWS + tl.arange(0, ROWS)[:, None]
    there, vectors = (window < count) & (c < channels), _vectors(layer, c, channels, eps)
    if SIDE == 1:
        sides, output, pooled = (height, width, down, across), window, there
    else:
        sides = height, width, tl.cdiv(height, SIDE), tl.cdiv(width, SIDE)
        line, column = window // sides[3], window % sides[3]
        output = (line // sides[2] * down + line % sides[2]) * across + column
        pooled = there & (line % sides[2] < down) & (column < across)
    best, winner, _ = _largest(z, skip, vectors, window, c, there, channels, sides, SIDE)
    pull = _load(grad, output * channels + c, pooled) * tl.where(best <= 0, slope, 1.0)

    gamma, _, mean, inverse = vectors
    along, common = _load(dgamma, c, c < channels) * share, _load(dbeta, c, c < channels) * share
    for corner in tl.static_range(SIDE * SIDE):
        pixel, inside = _pixel(window, corner, sides, SIDE)
        at, own = pixel * channels + c, tl.where(winner == corner, pull, 0.0)
        standard = (_load(z, at, there & inside) - mean) * inverse
        _store(dz, at, there & inside, (own - common - standard * along) * (gamma * inverse))
        if skip is not None:
            _store(dskip, at, there & inside, own)


def _tiling(z: Tensor, side: int, backward: bool = False) -> tuple[int, dict[str, int]]:
    """How many tiles the channels make, and the shape that is fastest on an H100. A window holds four pixels."""
    tile = 64 if z.shape[1] % 64 == 0 else 32
    numbers = 8192 // z.element_size() if side == 1 else 1024 if backward else 512
    return triton.cdiv(z.shape[1], tile), {"ROWS": numbers // tile, "TILE": tile}


def _runs(count: int, tiles: int, rows: int) -> tuple[int, int]:
    """Into how many parts a sum over `count` is cut, and their length, which is a multiple of `rows`."""
    run = rows * max(FEWEST_ROUNDS, triton.cdiv(count, rows * triton.cdiv(SUMMING_PROGRAMS, tiles)))
    return triton.cdiv(count, run), run


def _merging(channels: int, parts: int) -> tuple[tuple[int], dict[str, int]]:
    """The grid and the tile of a sum's second stage."""
    rows, tile = (128, 8) if parts > 32 else (16, 32)
    return (triton.cdiv(channels, tile),), {"ROWS": rows, "TILE": tile}


def _pixels(maps: Tensor) -> int:
    return maps.numel() // maps.shape[1]


def statistics(z: Tensor, mean: Tensor, var: Tensor) -> None:
    """Fills each channel's mean and biased variance."""
    channels = z.shape[1]
    tiles, tile = _tiling(z, 1)
    parts, run = _runs(_pixels(z), tiles, tile["ROWS"])
    moments = mean.new_empty(parts, 2, channels)
    _moments[(parts * tiles,)](z, moments, _pixels(z), run, channels, **tile)
    grid, few = _merging(channels, parts)
    _merge_moments[grid](moments, mean, var, _pixels(z), run, channels, **few)


def forward(z: Tensor, skip: Tensor | None, layer: Layer, slope: float, side: int, eps: float, y: Tensor) -> None:
    """Fills y. `side` is that of a pooling window, and 1 for none."""
    tiles, tile = _tiling(z, side)
    grid = (triton.cdiv(_pixels(y), tile["ROWS"]) * tiles,)
    _normalise[grid](z, skip, y, layer, slope, eps, _pixels(y), *z.shape[1:], *y.shape[2:], side, **tile)


def backward(
    grad: Tensor, z: Tensor, skip: Tensor | None, layer: Layer, slope: float, side: int, eps: float, *gradients: Any
) -> None:
    """Fills `gradients`, which are those of z, gamma, beta and skip."""
    dz, dgamma, dbeta, dskip = gradients
    images, channels, height, width = z.shape
    shape = channels, height, width, *grad.shape[2:], side
    tiles, tile = _tiling(z, side, backward=True)
    parts, run = _runs(_pixels(grad), tiles, tile["ROWS"])
    sums = dgamma.new_empty(parts, 2, channels)
    _gradient_sums[(parts * tiles,)](grad, z, skip, sums, layer, slope, eps, _pixels(grad), run, *shape, **tile)
    grid, few = _merging(channels, parts)
    _merge_sums[grid](sums, dgamma, dbeta, parts, channels, **few)
    windows = images * triton.cdiv(height, side) * triton.cdiv(width, side)
    grid = (triton.cdiv(windows, tile["ROWS"]) * tiles,)
    settings = slope, eps, 1 / _pixels(z), windows
    _gradient_maps[grid](grad, z, skip, dz, dskip, dgamma, dbeta, layer, *settings, *shape, **tile)
