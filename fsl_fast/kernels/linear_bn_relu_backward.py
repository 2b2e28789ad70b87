"""The gradients of Linear-BN-ReLU. ReLU's mask is found again from z, and a narrow layer never stores z's gradient."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from fsl_fast.kernels.linear_bn_relu import (
    WIDEST_TILE,
    Vectors,
    _activate,
    _layer,
    _load,
    _store,
    _tile,
    tile_for,
    tiling,
)

# Each of these keeps a part of the weight's gradient: enough to fill a large GPU, and few enough to add up at once.
NARROW_PROGRAMS = 1024


@triton.jit
def _through_relu(
    grad: tl.tensor, z: tl.tensor, i: tl.tensor, j: tl.tensor, layer: tl.tuple, rows: tl.tensor, OUTPUTS: tl.constexpr
) -> tuple:
    """The gradient of BN's output, and the standardised z."""
    own = _load(z, i, j, rows, OUTPUTS)
    passed = tl.where(_activate(own, layer) <= 0, 0.0, _load(grad, i, j, rows, OUTPUTS).to(tl.float32))
    return passed, (own - layer[0]) * layer[1]


@triton.jit
def _reduce(
    grad: tl.tensor,
    z: tl.tensor,
    parts: tl.tensor,
    vectors: tl.tuple,
    rows: tl.tensor,
    var_share: tl.tensor,
    eps: tl.tensor,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`parts [2,OUTPUTS,blocks]` of the gradients of gamma and beta."""
    i, j = _tile(ROWS, TILE)
    passed, standard = _through_relu(grad, z, i, j, _layer(vectors, j, var_share, eps, OUTPUTS), rows, OUTPUTS)
    blocks = tl.num_programs(0).to(tl.int64)
    entry = parts + j * blocks + tl.program_id(0)
    tl.store(entry, tl.sum(passed * standard, 0, keep_dims=True), j < OUTPUTS)
    tl.store(entry + OUTPUTS * blocks, tl.sum(passed, 0, keep_dims=True), j < OUTPUTS)


@triton.jit
def _through_norm(
    saved: tl.tuple, i: tl.tensor, j: tl.tensor, layer: tl.tuple, rows: tl.tensor, OUTPUTS: tl.constexpr
) -> tl.tensor:
    """z's gradient, from the gradient of y, z, and `means [2,OUTPUTS]`: what returns through a batch's statistics."""
    passed, standard = _through_relu(saved[0], saved[1], i, j, layer, rows, OUTPUTS)
    slope, shift = tl.load(saved[2] + j, j < OUTPUTS, 0.0), tl.load(saved[2] + OUTPUTS + j, j < OUTPUTS, 0.0)
    return tl.where(i < rows, (passed - shift - standard * slope) * (layer[1] * layer[2]), 0.0)


@triton.jit
def _wide(
    saved: tl.tuple,
    dz: tl.tensor,
    vectors: tl.tuple,
    rows: tl.tensor,
    var_share: tl.tensor,
    eps: tl.tensor,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    i, j = _tile(ROWS, TILE)
    layer = _layer(vectors, j, var_share, eps, OUTPUTS)
    _store(dz, i, j, rows, OUTPUTS, _through_norm(saved, i, j, layer, rows, OUTPUTS))


@triton.jit
def _narrow(
    saved: tl.tuple,
    x: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    parts: tl.tensor,
    vectors: tl.tuple,
    rows: tl.tensor,
    var_share: tl.tensor,
    eps: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """x's gradient, and `parts [programs,OUTPUTS,INPUTS]` of the weight's. Either may be None."""
    outputs, inputs = tl.arange(0, TILE), tl.arange(0, DEPTH)[None, :]
    layer = _layer(vectors, outputs[None, :], var_share, eps, OUTPUTS)
    matrix = _load(weight, outputs[:, None], inputs, OUTPUTS, INPUTS)
    part = tl.zeros((TILE, DEPTH), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        i = tl.cast(block, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        dz = _through_norm(saved, i, outputs[None, :], layer, rows, OUTPUTS).to(matrix.dtype)
        if dx is not None:
            _store(dx, i, inputs, rows, INPUTS, tl.dot(dz, matrix, input_precision="tf32x3"))
        if parts is not None:
            # Tensor cores read float32 slowly across the sum.
            part = tl.dot(tl.trans(dz), _load(x, i, inputs, rows, INPUTS), part, input_precision="ieee")
    if parts is not None:
        _store(parts + tl.program_id(0) * (OUTPUTS * INPUTS), outputs[:, None], inputs, OUTPUTS, INPUTS, part)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, z: Tensor, vectors: Vectors, training: bool, eps: float, *outputs: Tensor
) -> Tensor:
    """Fills those of `outputs`, the gradients of x and weight, that have rows. Returns gamma's and beta's, stacked."""
    dx, dweight = outputs
    (rows, inputs), (grid, shape) = x.shape, tiling(z)
    norm = vectors, rows, (rows - 1) / rows if training else 1.0, eps
    parts = z.new_empty(2, len(weight), grid[0])
    _reduce[grid](grad, z, parts, *norm, **shape)
    sums = parts.sum(2)
    saved = grad, z, sums * (training / rows)

    if max(weight.shape) <= WIDEST_TILE:
        # As many rows as the registers hold. Those that cannot be loaded as vectors take more for their addresses.
        block, warps, stages = (16, 8, 1) if any(width % 16 for width in weight.shape) else (16, 4, 3)
        programs = min(NARROW_PROGRAMS, triton.cdiv(rows, block))
        weight_parts = z.new_empty(programs, *weight.shape) if len(dweight) else None
        shape |= {"ROWS": block, "INPUTS": inputs, "DEPTH": tile_for(inputs), "num_warps": warps, "num_stages": stages}
        _narrow[(programs,)](saved, x, weight, dx if len(dx) else None, weight_parts, *norm, **shape)
        if weight_parts is not None:
            dweight.copy_(weight_parts.sum(0))
    else:  # products bound a wide layer, and cuBLAS's are as fast as any
        dz = torch.empty_like(z, dtype=x.dtype)
        _wide[grid](saved, dz, *norm, **shape)
        if len(dx):
            torch.mm(dz, weight, out=dx)
        if len(dweight):
            torch.mm(dz.T, x, out=dweight)
    return sums
