"""A convolutional network's fused layers: which kind of product each gets, and its weights packed for that."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np

from fsl_fast.runtime.engine import ACTIVATIONS, INT16, NOTHING, Engine, Layer, aligned

Function = tuple[str, float, float]  # its name and, for "clipped", its slope below zero and its highest value

# The enums of `Layer` in csrc/engine/engine.h.
KINDS = ("exact", "rounded", "winograd", "depthwise", "max_pool", "mean", "norm")
FUNCTIONS = ("clipped", "smooth", "sigmoid", "hard_sigmoid", "hard_swish")
NONE = -1
UNBOUNDED = -1.0  # as a highest value, since JSON has no infinity
IDENTITY: Function = ("clipped", 1.0, UNBOUNDED)
EXACT_PANEL = 32
# Rounding a shallow window costs as much as it saves. The layers just after the first magnify its errors the most.
DEEPEST_EXACT, DEEPEST_EXACT_SECOND = 32, 64
FEWEST_WINOGRAD_INPUTS = 32
LEAST_SIDES = {4: 11, 2: 4}  # of a map, for each of Winograd's tiles


class Nonlinearity(NamedTuple):
    name: str
    coefficients: np.ndarray

    def roughly(self, x: np.ndarray) -> np.ndarray:
        if "sigmoid" in self.name:
            return np.zeros_like(x)
        return x.clip(0, self.coefficients[1] if self.name == "clipped" else None)


def function_of(function: Function) -> Nonlinearity:
    name, slope, highest = function
    coefficients = ACTIVATIONS.get(name, (slope, math.inf if highest == UNBOUNDED else highest, 0, 0))
    return Nonlinearity("smooth" if name in ACTIVATIONS else name, np.array(coefficients, np.float32))


@dataclass
class Draft:
    """function(factors * operation(gate * input) + bias + skip). A depthwise one without a weight is a copy."""

    kind: Literal["convolution", "depthwise", "max_pool", "mean", "norm"]
    shape: tuple[int, int, int]
    input: int
    window: tuple[int, int, int] = (1, 1, 0)
    groups: int = 1
    weight: np.ndarray | None = None  # [outputs,size,size,inputs]
    mean: np.ndarray | None = None  # of the input's channels
    earlier: int = 0  # the most convolutions on a way from the images to its input
    keeps_sides: bool = False  # a window says nothing of further padding below and to the right
    factors: np.ndarray | None = None
    bias: np.ndarray | None = None
    gate: int = NONE
    skip: int = NONE
    eps: float = 0.0
    function: Function | None = None

    @classmethod
    def convolution(
        cls,
        shape: tuple[int, int, int],
        source: int,
        window: tuple[int, int, int],
        groups: int,
        weight: np.ndarray,
        mean: np.ndarray,
    ) -> Self:
        filters = weight.reshape(len(weight), -1, window[0], window[0]).transpose(0, 2, 3, 1)
        if groups == len(filters) and filters.shape[3] == 1 and window[1] <= 2:
            return cls("depthwise", shape, source, window, weight=filters)
        filters, groups = _in_wider_groups(filters, groups)
        return cls("convolution", shape, source, window, groups, filters, mean)

    @property
    def is_linear(self) -> bool:
        return self.kind in ("convolution", "depthwise") and self.skip == NONE and not self.function

    @property
    def only_gates(self) -> bool:
        return self.is_linear and self.gate != NONE and self.weight is None and self.factors is None

    def scale(self, factors: np.ndarray, bias: np.ndarray) -> None:
        self.bias = bias if self.bias is None else factors * self.bias + bias
        self.factors = factors if self.factors is None else factors * self.factors

    def packed(self, engine: Engine) -> Layer:
        """It shares no memory with the tensors that it was drafted from."""
        channels, (name, coefficients) = self.shape[2], function_of(self.function or IDENTITY)
        factors = np.ones(channels, np.float32) if self.factors is None else self.factors
        bias = np.zeros(channels, np.float32) if self.bias is None else self.bias.copy()
        places = self.input, self.gate, self.skip
        operands = np.empty((0, 0, 0), np.uint32), np.empty((0, 0, 0), np.float32), NOTHING, bias
        layer = Layer(0, *self.shape, *places, *self.window, self.groups, 0, *operands, self.eps, 0, coefficients)
        layer = layer._replace(function=FUNCTIONS.index(name))
        if self.kind == "convolution":
            return self._with_product(layer, factors, engine)
        taps = np.ones((1, 1, 1), np.float32) if self.weight is None else self.weight[..., 0].transpose(1, 2, 0)
        return layer._replace(kind=KINDS.index(self.kind), weight=_aligned_copy(taps * factors))

    def _with_product(self, layer: Layer, factors: np.ndarray, engine: Engine) -> Layer:
        assert self.weight is not None and self.mean is not None
        filters = np.ascontiguousarray(self.weight)
        rows = filters.reshape(self.groups, len(filters) // self.groups, -1)
        if self.earlier == 0 or rows.shape[2] <= (DEEPEST_EXACT_SECOND if self.earlier == 1 else DEEPEST_EXACT):
            return layer._replace(
                kind=KINDS.index("exact"), weight=_in_panels(rows * factors.reshape(*rows.shape[:2], 1))
            )
        # A channel's constant part would take up most of the range, and meet each weight's rounding error.
        origin = np.tile(self.mean.reshape(self.groups, -1), layer.size**2)
        layer = layer._replace(bias=layer.bias + factors * np.einsum("gok,gk->go", rows, origin).ravel())
        if tile := self._tile(engine):
            packed = engine.pack_points(filters, factors, tile)
            return layer._replace(kind=KINDS.index("winograd"), tile=tile, packed=packed, origin=self.mean.copy())
        parts = [*map(engine.pack, rows, factors.reshape(self.groups, -1))]
        packed = parts[0] if len(parts) == 1 else _aligned_copy(np.concatenate(parts))
        return layer._replace(kind=KINDS.index("rounded"), packed=packed, origin=origin.ravel())

    def _tile(self, engine: Engine) -> int:
        """Of Winograd's method, or 0. bfloat16 is too coarse for it, and its products too quick to need it."""
        assert self.weight is not None
        plain = self.keeps_sides and tuple(self.window) == (3, 1, 1) and self.groups == 1 and self.gate == NONE
        if not plain or self.weight.shape[3] < FEWEST_WINOGRAD_INPUTS or engine.arithmetic != INT16:
            return 0
        return next((tile for tile, side in LEAST_SIDES.items() if min(self.shape[:2]) >= side), 0)


def _in_wider_groups(filters: np.ndarray, groups: int) -> tuple[np.ndarray, int]:
    """Narrow groups side by side, with zeros between them, as long as they fit one panel of a product."""
    each, size, _, inputs = len(filters) // groups, *filters.shape[1:]
    joined = max(count for count in range(1, max(1, EXACT_PANEL // each) + 1) if groups % count == 0)
    if joined == 1:
        return filters, groups
    spread = filters.reshape(-1, joined, each, size, size, 1, inputs) * np.eye(joined, dtype="f").reshape(
        joined, 1, 1, 1, joined, 1
    )
    return spread.reshape(len(filters), size, size, -1), groups // joined


def _in_panels(rows: np.ndarray) -> np.ndarray:
    """[groups,outputs,depth] -> [groups * parts,depth,EXACT_PANEL]"""
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % EXACT_PANEL), (0, 0)])
    return _aligned_copy(padded.reshape(-1, EXACT_PANEL, rows.shape[2]).swapaxes(1, 2))


def _aligned_copy(x: np.ndarray) -> np.ndarray:
    copy = aligned(x.shape, x.dtype.type)
    copy[...] = x
    return copy
