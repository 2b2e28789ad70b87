"""The native engine of csrc/engine/, on NumPy arrays: which build runs, and its layers. Imports no torch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from fsl_fast.common.arrays import row_products, softmax
from fsl_fast.common.extension import engine_builds, extension
from fsl_fast.common.progress import logger

# The coefficients of `mlp` in csrc/engine/engine.h. GELU's are fitted, to 1.2e-5; the others are exact.
ACTIVATIONS = {
    "gelu": (1.59537361, 7.34695848e-2, -5.12516540e-4, -1.70419314e-5),
    "gelu_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi), 0.0, 0.0),
    "quick_gelu": (1.702, 0.0, 0.0, 0.0),
    "silu": (1.0, 0.0, 0.0, 0.0),
}
INT16 = "int16"  # what `auto` is recorded as, where the engine runs
BFLOAT16_TILES = "bfloat16 tiles"  # another sum than PyTorch's bfloat16
BFLOAT16_BUILD = "amx_bfloat16"
FIRST_USE_TOLERANCES = {INT16: 2e-3, BFLOAT16_TILES: 5e-2}
CACHE_LINE = 64
NOTHING = np.empty(0, np.float32)


class Threads(NamedTuple):
    number: int
    fork: int  # the address of the function that runs them


def own_threads(number: int) -> Threads:
    return Threads(number, extension.own_threads)


ONE_THREAD = Threads(1, 0)


class Norm(NamedTuple):
    gamma: np.ndarray
    beta: np.ndarray
    eps: float


NO_NORM = Norm(NOTHING, NOTHING, 0.0)


class Linear(NamedTuple):
    """A layer norm, which may be `NO_NORM`, and a linear layer with its weight packed."""

    gamma: np.ndarray
    beta: np.ndarray
    eps: float
    weight: np.ndarray
    bias: np.ndarray


class Layer(NamedTuple):
    """As in csrc/engine/engine.h."""

    kind: int
    height: int
    width: int
    channels: int
    input: int
    gate: int
    skip: int
    size: int
    stride: int
    padding: int
    groups: int
    tile: int
    packed: np.ndarray
    weight: np.ndarray
    origin: np.ndarray
    bias: np.ndarray
    eps: float
    function: int
    coefficients: np.ndarray

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels


class Layers(tuple[Layer, ...]):
    """A network's, which are made ready for the extension only once."""

    @cached_property
    def capsules(self) -> list[Any]:
        return [*map(_capsule, self)]

    def __getstate__(self) -> None:
        """Capsules cannot be pickled."""


class Rotation(NamedTuple):
    """Rotary positions, as `attention` in csrc/engine/engine.h takes them."""

    factors: np.ndarray
    halves: bool


NO_ROTATION = Rotation(np.empty((0, 0, 0), np.float32), False)


def call(build: str, kernel: str, threads: Threads, *arguments: Any) -> None:
    """Run a kernel of csrc/engine/engine.h, which fills the array that comes last."""
    getattr(extension.engines[build], kernel)(*threads, *map(_capsule, arguments))


def _capsule(argument: Any) -> Any:
    if (kind := type(argument)) is np.ndarray:
        return argument.__dlpack__()
    if kind in (Linear, Layer, list):
        return [*map(_capsule, argument)]
    return argument.capsules if kind is Layers else argument


def aligned(shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    """An empty array of 4-byte numbers that starts on a cache line, so that no vector straddles two."""
    size = 4 * math.prod(shape)
    memory = np.empty(size + CACHE_LINE, np.uint8)
    start = -memory.__array_interface__["data"][0] % CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


@dataclass(frozen=True)
class Engine:
    """One build's layers on some threads. What one build has packed, no other can read."""

    build: str
    threads: Threads = ONE_THREAD

    @property
    def arithmetic(self) -> str:
        return BFLOAT16_TILES if self.build == BFLOAT16_BUILD else INT16

    def run(self, kernel: str, *arguments: Any) -> np.ndarray:
        call(self.build, kernel, self.threads, *arguments)
        return arguments[-1]

    def pack(self, weight: np.ndarray, factors: np.ndarray | None = None) -> np.ndarray:
        """`weight [outputs,inputs]`, with each row multiplied by its one of `factors`."""
        shape = self.run("packed_shape", *weight.shape, np.zeros(3, np.int64))
        factors = np.ones(len(weight), np.float32) if factors is None else factors
        return self.run("pack", np.ascontiguousarray(weight), factors, aligned(tuple(shape), np.uint32))

    def pack_points(self, filters: np.ndarray, factors: np.ndarray, tile: int) -> np.ndarray:
        """`filters [outputs,3,3,inputs]`, for Winograd's method."""
        panels, *rest = self.run("packed_shape", len(filters), filters.shape[3], np.zeros(3, np.int64))
        return self.run("pack_points", filters, factors, tile, aligned((panels * (tile + 2) ** 2, *rest), np.uint32))

    def layer(self, weight: np.ndarray, bias: np.ndarray, norm: Norm = NO_NORM, factors: Any = None) -> Linear:
        """x -> factors * (norm(x) weight^T + bias)"""
        return Linear(*norm, self.pack(weight, factors), bias if factors is None else factors * bias)

    def linear(self, x: np.ndarray, layer: Linear) -> np.ndarray:
        return self.run("linear", x, layer, False, aligned((len(x), len(layer.bias))))

    def add_linear(self, x: np.ndarray, layer: Linear, to: np.ndarray) -> None:
        self.run("linear", x, layer, True, to)

    def add_mlp(self, x: np.ndarray, up: Linear, values: Linear | None, activation: str, down: Linear) -> None:
        values = values or up._replace(weight=up.weight[:0], bias=NOTHING)
        self.run("mlp", up, values, np.array(ACTIVATIONS[activation], np.float32), down, x)

    def attention(
        self, queries: np.ndarray, keys: np.ndarray, values: np.ndarray, heads: int, rotation: Rotation = NO_ROTATION
    ) -> np.ndarray:
        scale = (keys.shape[2] / heads) ** -0.5
        return self.run("attention", queries, keys, values, heads, scale, *rotation, aligned(queries.shape))

    def layer_norm(self, x: np.ndarray, norm: Norm) -> np.ndarray:
        return self.run("layer_norm", x, *norm, aligned(x.shape))


def choose_engine(precision: str) -> Engine | None:
    """The fastest that `precision` allows here. None for float32, and where there is no build for this CPU."""
    if precision == "float32":
        return None
    allowed = (build for build in engine_builds() if precision == "bfloat16" or build != BFLOAT16_BUILD)
    return next((Engine(build) for build in allowed if _passes_first_use(build)), None)


@cache
def _passes_first_use(build: str) -> bool:
    """Some builds have run only under emulation, so each is held to NumPy before it is trusted."""
    engine = Engine(build)
    waves = np.sin(np.arange(35 * 432, dtype=np.float32) ** 2 % 997)
    images, filters = waves.reshape(35, 12, 12, 3), np.resize(waves[::-1], (37, 12, 12, 3)) / 8
    weight, bias, norm = np.resize(waves[7:], (37, 37)) / 4, waves[:37], Norm(waves[:37] + 2, waves[37:74], 1e-5)

    found = np.zeros((35, 1, 37), np.float32)
    packed, colours = engine.pack(filters.reshape(37, -1)), filters.sum((1, 2)).T.copy()
    found = engine.run("embed_patches", images, 12, packed, colours, found)[:, 0]
    engine.add_mlp(found, engine.layer(weight, bias, norm), None, "silu", engine.layer(weight, bias))
    found = engine.linear(found, engine.layer(weight, bias))[None]
    found = engine.attention(found[..., :36] / 8, found[..., :36], found[..., 1:], 1)[0]

    x = row_products(images.reshape(35, -1), filters.reshape(37, -1))
    normalised = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + norm.eps) * norm.gamma + norm.beta
    hidden = row_products(normalised, weight) + bias
    x = row_products(x + row_products(hidden / (1 + np.exp(-hidden)), weight) + bias, weight) + bias
    wanted = row_products(softmax(row_products(x[:, :36] / 8, x[:, :36]) / 6), x[:, 1:].T)

    error = np.abs(found - wanted).max() / np.abs(wanted).max()
    if not error <= FIRST_USE_TOLERANCES[engine.arithmetic]:
        logger.warning(f"The engine's build '{build}' is off by {error:.1g} on this CPU, and will not be used.")
        return False
    return True
