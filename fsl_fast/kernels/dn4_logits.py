"""DN4 as a tiled product with a running top-k. A tile of cosines lives in registers, and is never stored.

Unit descriptors lie in [-1, 1], so two float16 numbers hold one as exactly as float32 does, and float16 products run
at twice the speed of tf32's. They are split once, when an episode's descriptors are packed.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

NORM_FLOOR = tl.constexpr(1e-12)
SCALE = tl.constexpr(256.0)  # keeps the low parts clear of float16's subnormals
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _locate(
    rows: tl.tensor, numbers: tl.tensor, inside: tl.tensor, bank_rows: tl.tensor, positions: tl.tensor
) -> tuple:
    """The row of the bank and the position of descriptors that are numbered through a list of images."""
    row = tl.load(rows + numbers // positions, inside, 0)
    return tl.minimum(tl.maximum(row, 0), bank_rows - 1), (numbers % positions).to(tl.int64)


@triton.jit
def _pack(
    bank: tl.tensor,
    rows: tl.tensor,
    packed: tl.tensor,
    images: tl.tensor,
    bank_rows: tl.tensor,
    positions: tl.tensor,
    row_stride: tl.tensor,
    position_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    numbers = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = numbers // positions < images
    row, position = _locate(rows, numbers, inside, bank_rows, positions)
    source = bank + (row * row_stride + position * position_stride)[:, None]
    squares = tl.zeros((BLOCK, STEP), tl.float32)
    for first in range(0, PADDED, STEP):
        channels = first + tl.arange(0, STEP)[None, :]
        x = tl.load(source + channels, channels < CHANNELS, 0.0).to(tl.float32)
        squares += x * x
    norm = tl.sqrt_rn(tl.sum(squares, 1))
    scale = tl.div_rn(tl.full((BLOCK,), SCALE, tl.float32), tl.where(norm < NORM_FLOOR, NORM_FLOOR, norm))[:, None]
    for first in range(0, PADDED, STEP):
        channels = first + tl.arange(0, STEP)[None, :]
        unit = tl.load(source + channels, channels < CHANNELS, 0.0).to(tl.float32) * scale
        high, target = unit.to(tl.float16), packed + numbers[:, None] * (2 * PADDED) + channels
        tl.store(target, high, inside[:, None])
        tl.store(target + PADDED, (unit - high.to(tl.float32)).to(tl.float16), inside[:, None])


@triton.jit
def _cosines(queries: tl.tensor, known: tl.tensor, PADDED: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """SCALE^2 times the cosines of the descriptors at `queries [n,1]` with those at `known [1,m]`."""
    total = tl.zeros((queries.shape[0], known.shape[1]), tl.float32)
    for first in range(0, PADDED, STEP):
        left, right = queries + (first + tl.arange(0, STEP))[None, :], known + (first + tl.arange(0, STEP))[:, None]
        left_high, right_high = tl.load(left), tl.load(right)
        # Tensor cores round their sums toward zero, so each step starts afresh, with its small terms.
        small = tl.dot(left_high, tl.load(right + PADDED), tl.dot(tl.load(left + PADDED), right_high))
        total += tl.dot(left_high, right_high, small)
    return total


@triton.jit
def _first_equal(values: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """In each row, the first column that holds the wanted value."""
    return tl.min(tl.where(values == wanted[:, None], tl.arange(0, values.shape[1])[None, :], values.shape[1]), 1)


@triton.jit
def _nearest(
    packed: tl.tensor,
    bounds: tl.tensor,
    order: tl.tensor,
    sums: tl.tensor,
    neighbours: tl.tensor,
    items: tl.tensor,
    queries: tl.tensor,
    positions: tl.tensor,
    ways: tl.tensor,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One block of an episode's query descriptors against one class."""
    count = queries * positions
    blocks = tl.cdiv(count, BLOCK)
    label, episode = tl.program_id(0) % ways, (tl.program_id(0) // ways // blocks).to(tl.int64)
    numbers = tl.program_id(0) // ways % blocks * BLOCK + tl.arange(0, BLOCK)
    packed += episode * (items + queries) * positions * (2 * PADDED)
    own = packed + (items * positions + tl.minimum(numbers, count - 1)).to(tl.int64)[:, None] * (2 * PADDED)
    begin = tl.load(bounds + episode * (ways + 1) + label) * positions
    end = tl.load(bounds + episode * (ways + 1) + label + 1) * positions

    # The k best so far, in no order. The spare slots are never the worst, so they are never taken.
    slots, columns = tl.arange(0, SLOTS)[None, :], tl.arange(0, TILE)[None, :]
    kept = tl.where(slots < K, tl.full((BLOCK, SLOTS), -INFINITY, tl.float32), INFINITY)
    found = tl.zeros((BLOCK, SLOTS), tl.int32)
    for first in range(begin, end, TILE):
        tile = _cosines(own, packed + tl.minimum(first + columns, end - 1).to(tl.int64) * (2 * PADDED), PADDED, STEP)
        # A maximum passes over NaN, so infinity stands in for it.
        tile = tl.where(first + columns < end, tl.where(tile == tile, tile, INFINITY), -INFINITY)
        for _ in tl.static_range(K if K < TILE else TILE):  # in Triton 3.5, min() gives no constant
            best, worst = tl.max(tile, 1), tl.min(kept, 1)
            column = _first_equal(tile, best)[:, None]
            taken = (slots == _first_equal(kept, worst)[:, None]) & (best > worst)[:, None]
            kept, found = tl.where(taken, best[:, None], kept), tl.where(taken, first + column, found)
            tile = tl.where(columns == column, -INFINITY, tile)

    total = tl.sum(tl.where(slots < K, kept, 0.0), 1) * (1 / (SCALE * SCALE))
    entries = (episode * count + numbers) * ways + label
    tl.store(sums + entries, tl.where(total == INFINITY, float("nan"), total), numbers < count)
    if neighbours is not None:
        place = tl.load(order + episode * items + found // positions).to(tl.int32)
        wanted = (numbers < count)[:, None] & (slots < K)
        tl.store(neighbours + entries[:, None] * K + slots, place * positions + found % positions, wanted)


def _step(channels: int) -> int:
    return min(64, max(16, triton.next_power_of_2(channels)))


def packed_channels(channels: int) -> int:
    return _step(channels) * triton.cdiv(channels, _step(channels))


def pack(bank: Tensor, rows: Tensor) -> Tensor:
    """[E,n,P,2,padded C]: the high and low parts of the unit descriptors of the images `rows [E,n]`."""
    bank_rows, positions, channels = bank.shape
    padded = packed_channels(channels)
    packed = bank.new_empty(*rows.shape, positions, 2, padded, dtype=torch.float16)
    sizes = rows.numel(), bank_rows, positions, *bank.stride()[:2]
    grid = (triton.cdiv(rows.numel() * positions, 32),)
    _pack[grid](bank, rows, packed, *sizes, CHANNELS=channels, PADDED=padded, BLOCK=32, STEP=_step(channels))
    return packed


def nearest(packed: Tensor, bounds: Tensor, order: Tensor, k: int, neighbours: Tensor | None) -> Tensor:
    """[E,Q,P,ways]: the sum of each query descriptor's k largest cosines with each class.

    `packed` holds the support, in the `order [E,S]` that sorts it by class, and then the queries. Class c lies from
    `bounds[e,c]` to `bounds[e,c+1]`, which are int32. All tensors are contiguous.
    """
    episodes, images, positions, _, padded = packed.shape
    items, ways = order.shape[1], bounds.shape[1] - 1
    sums = packed.new_empty(episodes, images - items, positions, ways, dtype=torch.float32)
    slots = max(8, triton.next_power_of_2(k))
    block, warps = (128, 8) if slots <= 32 else (16, 4)
    grid = (episodes * triton.cdiv(sums.shape[1] * positions, block) * ways,)
    shape = {"K": k, "SLOTS": slots, "PADDED": padded, "BLOCK": block, "TILE": 64, "STEP": _step(padded)}
    _nearest[grid](
        packed, bounds, order, sums, neighbours, items, *sums.shape[1:], **shape, num_warps=warps, num_stages=2
    )
    return sums


@triton.jit
def _pull_units(
    grad: tl.tensor,
    bank: tl.tensor,
    norms: tl.tensor,
    support: tl.tensor,
    query: tl.tensor,
    neighbours: tl.tensor,
    pulls: tl.tensor,
    items: tl.tensor,
    queries: tl.tensor,
    all_queries: tl.tensor,
    bank_rows: tl.tensor,
    positions: tl.tensor,
    ways: tl.tensor,
    k: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A block of query descriptors, numbered through all episodes, and a step of their channels."""
    steps = (CHANNELS + STEP - 1) // STEP
    numbers = (tl.program_id(0) // steps).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    channels = tl.program_id(0) % steps * STEP + tl.arange(0, STEP)[None, :]
    image = numbers // positions
    inside = image < all_queries
    both = inside[:, None] & (channels < CHANNELS)
    row, position = _locate(query, numbers, inside, bank_rows, positions)
    own = (row * positions + position)[:, None]
    norm = tl.load(norms + own)
    unit = tl.load(bank + own * CHANNELS + channels, both, 0.0).to(tl.float32) / norm
    # The normalisation will drop what lies along a descriptor, unless its norm is at the floor. Where all are alike
    # that is nearly everything, so it is kept out of the sums, whose rounding would swamp the rest.
    dropped = tl.where(norm > NORM_FLOOR, unit, 0.0)
    known = support + image // queries * items

    pull = tl.zeros((BLOCK, STEP), tl.float32)
    for entry in range(ways * k):
        weight = tl.load(grad + image * ways + entry // k, inside, 0.0)[:, None]
        number = tl.load(neighbours + numbers * (ways * k) + entry, inside, 0)
        number = tl.minimum(tl.maximum(number, 0), items * positions - 1)
        other_row, other_position = _locate(known, number, inside, bank_rows, positions)
        other = (other_row * positions + other_position)[:, None]
        other_norm = tl.load(norms + other)
        other_unit = tl.load(bank + other * CHANNELS + channels, both, 0.0).to(tl.float32) * (1 / other_norm)
        pull += weight * (other_unit - dropped)
        across = unit - tl.where(other_norm > NORM_FLOOR, other_unit, 0.0)
        tl.atomic_add(pulls + other * CHANNELS + channels, weight * across, both, "relaxed")
    tl.atomic_add(pulls + own * CHANNELS + channels, pull, both, "relaxed")


def pull_units(grad: Tensor, bank: Tensor, norms: Tensor, support: Tensor, query: Tensor, neighbours: Tensor) -> Tensor:
    """The float32 gradient of the unit descriptors `bank / norms`, up to a multiple of each. Tensors are contiguous."""
    pulls = torch.zeros_like(bank, dtype=torch.float32)
    channels, step = bank.shape[2], _step(bank.shape[2])
    sizes = support.shape[1], query.shape[1], query.numel(), len(bank), *neighbours.shape[2:]
    grid = (triton.cdiv(query.numel() * bank.shape[1], 16) * triton.cdiv(channels, step),)
    tensors = grad, bank, norms, support, query, neighbours, pulls
    _pull_units[grid](*tensors, *sizes, CHANNELS=channels, BLOCK=16, STEP=step)
    return pulls
