"""Linear, batch normalisation and ReLU. On narrow layers memory traffic is the cost, and this halves it.

`vectors` are bias, gamma, beta, mean and var, as the operator defines them: z leaves out the bias, and the mean has
it. All tensors are contiguous.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

Vectors = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
Grid = tuple[int, int]

ROWS = 64
WIDEST_TILE = 64


@triton.jit
def _load(matrix: tl.tensor, i: tl.tensor, j: tl.tensor, rows: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.load(matrix + i.to(tl.int64) * COLUMNS + j, (i < rows) & (j < COLUMNS), 0.0)


@triton.jit
def _store(matrix: tl.tensor, i: tl.tensor, j: tl.tensor, rows: tl.tensor, COLUMNS: tl.constexpr, x: tl.tensor) -> None:
    tl.store(matrix + i.to(tl.int64) * COLUMNS + j, x.to(matrix.dtype.element_ty), (i < rows) & (j < COLUMNS))


@triton.jit
def _tile(ROWS: tl.constexpr, TILE: tl.constexpr) -> tuple:
    """This program's rows [ROWS,1] and outputs [1,TILE]."""
    i = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return i, tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]


@triton.jit
def _layer(vectors: tl.tuple, j: tl.tensor, var_share: tl.tensor, eps: tl.tensor, OUTPUTS: tl.constexpr) -> tuple:
    """z's mean, one over its deviation, gamma and beta. `var_share` turns an unbiased variance into the batch's own."""
    bias = tl.load(vectors[0] + j, j < OUTPUTS, 0.0).to(tl.float32)
    gamma = tl.load(vectors[1] + j, j < OUTPUTS, 0.0).to(tl.float32)
    beta = tl.load(vectors[2] + j, j < OUTPUTS, 0.0).to(tl.float32)
    deviation = tl.sqrt_rn(tl.load(vectors[4] + j, j < OUTPUTS, 1.0) * var_share + eps)
    inverse = tl.div_rn(tl.full(j.shape, 1.0, tl.float32), deviation)
    return tl.load(vectors[3] + j, j < OUTPUTS, 0.0) - bias, inverse, gamma, beta


@triton.jit
def _activate(z: tl.tensor, layer: tl.tuple) -> tl.tensor:
    y = (z - layer[0]) * layer[1] * layer[2] + layer[3]
    return tl.where(y < 0, 0.0, y)  # unlike a maximum, this keeps a NaN


@triton.jit
def _product(
    x: tl.tensor,
    origin: tl.tensor,
    weight: tl.tensor,
    z: tl.tensor,
    y: tl.tensor,
    moments: tl.tensor,
    vectors: tl.tuple,
    rows: tl.tensor,
    eps: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """z, and then either its tile's `moments [OUTPUTS,blocks,2]` or, from the running statistics, y."""
    i, j = _tile(ROWS, TILE)
    total = tl.zeros((ROWS, TILE), tl.float32)
    for first in range(0, INPUTS, STEP):
        inputs = first + tl.arange(0, STEP)
        left, right = _load(x, i, inputs[None, :], rows, INPUTS), _load(weight, j, inputs[:, None], OUTPUTS, INPUTS)
        if origin is not None:
            left = tl.where(i < rows, left - tl.load(origin + inputs, inputs < INPUTS, 0.0)[None, :], 0.0)
        total = tl.dot(left, right, total, input_precision="tf32x3")
    _store(z, i, j, rows, OUTPUTS, total)
    if moments is None:
        _store(y, i, j, rows, OUTPUTS, _activate(total, _layer(vectors, j, 1.0, eps, OUTPUTS)))
    else:
        # Squares are taken about the tile's own mean, since those about zero cancel far from the origin.
        count = tl.minimum(rows - tl.program_id(0).to(tl.int64) * ROWS, ROWS).to(tl.float32)
        mean = tl.sum(total, 0, keep_dims=True) / count
        spread = tl.where(i < rows, total - mean, 0.0)
        entry = moments + (j.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * 2
        tl.store(entry, mean, j < OUTPUTS)
        tl.store(entry + 1, tl.sum(spread * spread, 0, keep_dims=True), j < OUTPUTS)


@triton.jit
def _merge(moments: tl.tensor, vectors: tl.tuple, rows: tl.tensor, ROWS: tl.constexpr, STEP: tl.constexpr) -> None:
    """One output's mean and unbiased variance, in float64 and about the first tile's mean."""
    j, blocks = tl.program_id(0), tl.cdiv(rows, ROWS)
    moments += j.to(tl.int64) * blocks * 2
    origin = tl.load(moments).to(tl.float64)
    sums, squares = tl.zeros((STEP,), tl.float64), tl.zeros((STEP,), tl.float64)
    for first in range(0, blocks, STEP):
        block = first + tl.arange(0, STEP).to(tl.int64)
        count = tl.minimum(tl.maximum(rows - block * ROWS, 0), ROWS).to(tl.float64)
        shift = tl.load(moments + 2 * block, block < blocks, 0.0).to(tl.float64) - origin
        sums += count * shift
        squares += count * shift * shift + tl.load(moments + 2 * block + 1, block < blocks, 0.0).to(tl.float64)
    mean = tl.sum(sums) / rows
    tl.store(vectors[3] + j, (origin + mean + tl.load(vectors[0] + j).to(tl.float32)).to(tl.float32))
    tl.store(vectors[4] + j, ((tl.sum(squares) - mean * mean * rows) / (rows - 1)).to(tl.float32))


@triton.jit
def _normalise(
    z: tl.tensor,
    y: tl.tensor,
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
    _store(y, i, j, rows, OUTPUTS, _activate(_load(z, i, j, rows, OUTPUTS), layer))


def tile_for(width: int) -> int:
    return min(WIDEST_TILE, max(16, triton.next_power_of_2(width)))


def tiling(z: Tensor) -> tuple[Grid, dict[str, int]]:
    rows, outputs = z.shape
    tile = tile_for(outputs)
    return (triton.cdiv(rows, ROWS), triton.cdiv(outputs, tile)), {"OUTPUTS": outputs, "ROWS": ROWS, "TILE": tile}


def forward(
    x: Tensor, origin: Tensor | None, weight: Tensor, vectors: Vectors, training: bool, eps: float, y: Tensor, z: Tensor
) -> None:
    """Fills y and z = (x - origin) @ weight.T and, in training, the mean and var of `vectors`."""
    (rows, inputs), (grid, shape) = x.shape, tiling(z)
    moments = z.new_empty(len(weight), grid[0], 2) if training else None
    depth = {"INPUTS": inputs, "STEP": min(32, tile_for(inputs)), "num_warps": 4 if inputs % 16 == 0 else 8}
    _product[grid](x, origin, weight, z, y, moments, vectors, rows, eps, **shape, **depth)
    if training:
        _merge[(len(weight),)](moments, vectors, rows, ROWS=ROWS, STEP=2048, num_warps=8)
        _normalise[grid](z, y, vectors, rows, (rows - 1) / rows, eps, **shape)
