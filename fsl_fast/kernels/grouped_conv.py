"""Grouped convolutions of stride 1 that keep the map's size, as products whose image operand is gathered tile by tile.

cuDNN takes wide groups one at a time, each too small to fill a GPU. Here all of them share a launch.

Maps are channels-last, and a weight is [groups*K, taps*C]. Float32 is multiplied in TF32, as cuDNN does by default.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# Several waves of a large GPU, up to which a weight's gradient is split over the pixels.
WARPS = 2112
TURNED_SIDE = 64


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


@triton.jit
def _patches(
    maps: tl.tensor,
    pixel: tl.tensor,
    entry: tl.tensor,
    pixels: tl.tensor,
    stride: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Of one group's maps, the `entry` (tap * CHANNELS + channel) of the patch around each `pixel`. They broadcast."""
    tap, channel = entry // CHANNELS, entry % CHANNELS
    down, across = tap // SIZE - SIZE // 2, tap % SIZE - SIZE // 2
    row, column = pixel // WIDTH % HEIGHT + down, pixel % WIDTH + across
    inside = (row >= 0) & (row < HEIGHT) & (column >= 0) & (column < WIDTH) & (pixel < pixels) & (tap < SIZE * SIZE)
    return tl.load(maps + ((pixel + down * WIDTH + across) * stride + channel), inside, 0.0)


@triton.jit(do_not_specialize=["pixels", "groups"])
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    pixels: tl.tensor,
    groups: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A group's programs are neighbours, so that its maps and weights stay in the cache."""
    TAPS: tl.constexpr = SIZE * SIZE
    across, down = tl.cdiv(OUTPUTS, COLUMNS), tl.cdiv(pixels, ROWS)
    group = tl.program_id(0) // (across * down)
    pixel = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    output = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    x, weight = x + group * INPUTS, weight + group * (OUTPUTS * TAPS * INPUTS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, TAPS * INPUTS, DEPTH):
        entry = first + tl.arange(0, DEPTH)
        patches = _patches(x, pixel, entry[None, :], pixels, groups * INPUTS, HEIGHT, WIDTH, INPUTS, SIZE)
        at = output * (TAPS * INPUTS) + entry[:, None]
        weights = tl.load(weight + at, (output < OUTPUTS) & (entry < TAPS * INPUTS)[:, None], 0.0)
        total = tl.dot(patches, weights, total, input_precision="tf32")
    at = (pixel * groups + group) * OUTPUTS + output
    tl.store(y + at, total.to(y.dtype.element_ty), (pixel < pixels) & (output < OUTPUTS))


@triton.jit(do_not_specialize=["pixels", "groups", "rounds"])
def _weight_gradient(
    grad: tl.tensor,
    x: tl.tensor,
    parts: tl.tensor,
    pixels: tl.tensor,
    groups: tl.tensor,
    rounds: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`parts [splits, groups*K, taps*C]`, each from `rounds` times DEPTH pixels."""
    ENTRIES: tl.constexpr = SIZE * SIZE * INPUTS
    across, down = tl.cdiv(ENTRIES, ROWS), tl.cdiv(OUTPUTS, COLUMNS)
    group, split = tl.program_id(0) // (across * down), tl.program_id(1)
    entry = tl.program_id(0) % across * ROWS + tl.arange(0, ROWS)[:, None]
    output = tl.program_id(0) // across % down * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    x, grad = x + group * INPUTS, grad + group * OUTPUTS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(split * rounds, (split + 1) * rounds):
        pixel = step * DEPTH + tl.arange(0, DEPTH)
        patches = _patches(x, pixel[None, :], entry, pixels, groups * INPUTS, HEIGHT, WIDTH, INPUTS, SIZE)
        there = (pixel < pixels)[:, None] & (output < OUTPUTS)
        pulls = tl.load(grad + (pixel[:, None] * groups * OUTPUTS + output), there, 0.0)
        total = tl.dot(patches, pulls, total, input_precision="tf32")
    at = ((split * groups + group) * OUTPUTS + output) * ENTRIES + entry
    tl.store(parts + at, total.to(parts.dtype.element_ty), (output < OUTPUTS) & (entry < ENTRIES))


@triton.jit
def _turn(
    weight: tl.tensor,
    turned: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    across, down = tl.cdiv(INPUTS, SIDE), tl.cdiv(OUTPUTS, SIDE)
    group, tap = tl.program_id(0) // (across * down * TAPS), tl.program_id(0) // (across * down) % TAPS
    output = tl.program_id(0) // across % down * SIDE + tl.arange(0, SIDE)[:, None]
    channel = tl.program_id(0) % across * SIDE + tl.arange(0, SIDE)[None, :]
    there = (output < OUTPUTS) & (channel < INPUTS)
    tile = tl.load(weight + (((group * OUTPUTS + output) * TAPS + tap) * INPUTS + channel), there)
    at = ((group * INPUTS + channel) * TAPS + TAPS - 1 - tap) * OUTPUTS + output
    tl.store(turned + at, tile.to(turned.dtype.element_ty), there)


def turned(weight: Tensor, groups: int, dtype: torch.dtype) -> Tensor:
    """The weight that convolves the output's gradient into the input's: mirrored, with inputs and outputs exchanged.

    A copy, since tensor cores read float32 fast only along the sum.
    """
    outputs, (inputs, size) = len(weight) // groups, weight.shape[1:3]
    made = weight.new_empty(groups * inputs, size, size, outputs, dtype=dtype).permute(0, 3, 1, 2)
    grid = (groups * size * size * triton.cdiv(inputs, TURNED_SIDE) * triton.cdiv(outputs, TURNED_SIDE),)
    _turn[grid](weight, made, inputs, outputs, size * size, TURNED_SIDE)
    return made


def _product_tile(entries: int, outputs: int, element_size: int) -> Tile:
    """The fastest on an H100 of those that fit in every GPU's shared memory."""
    if entries <= 32:  # a first layer, which only writes
        return Tile(128, 64, 32, 4, 1)
    depth = 128 // element_size
    if outputs % 128 == 0:
        return Tile(128, 128, depth, 8, 3)
    return Tile(128, 64, depth, 8 if outputs % 64 else 4, 3)  # a ragged edge takes more registers


def _gradient_tile(entries: int, outputs: int, element_size: int) -> Tile:
    if entries <= 32:
        return Tile(32, 64, 64, 4, 3)
    if element_size == 4:  # with two warps Triton takes the older instruction, which reads float32 across the sum
        return Tile(64, 128, 16, 2, 4) if outputs % 128 == 0 else Tile(128, 64, 16, 2, 4)
    return _product_tile(entries, outputs, element_size)


def convolve(x: Tensor, weight: Tensor, groups: int, y: Tensor) -> None:
    images, _, height, width = x.shape
    pixels, outputs, (inputs, size) = images * height * width, len(weight) // groups, weight.shape[1:3]
    tile = _product_tile(size * size * inputs, outputs, x.element_size())
    grid = (groups * triton.cdiv(pixels, tile.rows) * triton.cdiv(outputs, tile.columns),)
    shape = height, width, inputs, outputs, size, *tile[:3]
    _convolve[grid](x, weight, y, pixels, groups, *shape, num_warps=tile.warps, num_stages=tile.stages)


def weight_gradient(grad: Tensor, x: Tensor, groups: int, gradient: Tensor) -> None:
    images, _, height, width = x.shape
    pixels, outputs, (inputs, size) = images * height * width, len(gradient) // groups, gradient.shape[1:3]
    tile = _gradient_tile(size * size * inputs, outputs, x.element_size())
    tiles = groups * triton.cdiv(size * size * inputs, tile.rows) * triton.cdiv(outputs, tile.columns)
    rounds = triton.cdiv(pixels, tile.depth * max(1, WARPS // (tiles * tile.warps)))
    splits = triton.cdiv(pixels, tile.depth * rounds)
    parts = gradient if splits == 1 else x.new_empty(splits, gradient.numel(), dtype=torch.float32)
    shape = height, width, inputs, outputs, size, *tile[:3]
    launch = {"num_warps": tile.warps, "num_stages": tile.stages}
    _weight_gradient[tiles, splits](grad, x, parts, pixels, groups, rounds, *shape, **launch)
    if splits > 1:
        gradient.permute(0, 2, 3, 1).view(-1).copy_(parts.sum(0))
