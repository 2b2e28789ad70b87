"""A vision transformer on the engine, from a description and its tensors. Imports no torch.

A classifier's file stores the description as JSON, so its keys are part of that format. A tensor goes by its name
in the backbone's state dict or, if it had to be derived, by a number.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple, Self, TypedDict

import numpy as np

from fsl_fast.runtime.engine import NO_NORM, NO_ROTATION, Engine, Linear, Norm, Rotation, Threads, aligned

# Tokens that pass through the layers together, for each thread. More would leave its cache between two layers.
TOKENS_A_THREAD = 256


class NormSpec(TypedDict):
    gamma: str
    beta: str
    eps: float


class LinearSpec(TypedDict):
    """x -> factors * (norm(x) weight^T + bias)"""

    norm: NormSpec | None
    weight: list[tuple[str, int, int]]  # the rows of one tensor or more: its name, the first, and one past the last
    bias: str
    factors: str | None


class MlpSpec(TypedDict):
    """x -> x + down(activation(up(x)) * values(x))"""

    up: LinearSpec
    values: LinearSpec | None
    activation: str
    down: LinearSpec


class BlockSpec(TypedDict):
    heads: int
    inner: LinearSpec  # the queries, keys and values; or, where a block pools, the keys and values
    outer: LinearSpec
    mlp: MlpSpec


class TransformerSpec(TypedDict):
    size: int  # of an image, in pixels
    patches: str  # the first layer's weight [D,3,side,side]
    start: str  # [N,D]: the tokens of an image of zeros, that is, the prefix and then the positions and the bias
    first_norm: NormSpec | None
    rotation: str | None  # the factors of a `Rotation`
    rotates_halves: bool
    blocks: list[BlockSpec]
    last_norm: NormSpec | None  # of the final tokens, and of each stage
    class_token: bool  # whether stages begin with the first token
    pooled: tuple[int, int]  # the run of tokens that make the vector, by their mean unless there is a `pool`
    pool: BlockSpec | None
    pool_query: str | None  # [D]
    vector_norm: NormSpec | None


class Block(NamedTuple):
    heads: int
    inner: Linear
    outer: Linear
    mlp: tuple[Linear, Linear | None, str, Linear]


class Transformer:
    """It packs the weights once, and never changes after that, so any number of threads may run it at once."""

    def __init__(self, spec: TransformerSpec, tensor: Callable[[str], np.ndarray], engine: Engine) -> None:
        def norm(one: NormSpec | None) -> Norm:
            return Norm(tensor(one["gamma"]).copy(), tensor(one["beta"]).copy(), one["eps"]) if one else NO_NORM

        def linear(one: LinearSpec) -> Linear:
            rows = [tensor(name)[first:last] for name, first, last in one["weight"]]
            weight = rows[0] if len(rows) == 1 else np.concatenate(rows)
            factors = tensor(one["factors"]) if one["factors"] else None
            return engine.layer(weight, tensor(one["bias"]).copy(), norm(one["norm"]), factors)

        def block(one: BlockSpec) -> Block:
            mlp = one["mlp"]
            values = linear(mlp["values"]) if mlp["values"] else None
            layers = linear(mlp["up"]), values, mlp["activation"], linear(mlp["down"])
            return Block(one["heads"], linear(one["inner"]), linear(one["outer"]), layers)

        self.spec, self.engine, self.depth = spec, engine, len(spec["blocks"])
        filters = tensor(spec["patches"])
        self.side, self.start = filters.shape[2], tensor(spec["start"])
        self.filters = engine.pack(filters.transpose(0, 2, 3, 1).reshape(len(filters), -1))
        self.colours = np.ascontiguousarray(filters.sum((2, 3), np.float64).T, np.float32)
        self.grid = spec["size"] // self.side
        self.prefix = len(self.start) - self.grid**2
        self.rotation = Rotation(tensor(spec["rotation"]), spec["rotates_halves"]) if spec["rotation"] else NO_ROTATION
        self.blocks = [block(one) for one in spec["blocks"]]
        self.pool = block(spec["pool"]) if spec["pool"] else None
        self.pool_query = tensor(spec["pool_query"]) if spec["pool_query"] else None
        self.first_norm, self.last_norm = norm(spec["first_norm"]), norm(spec["last_norm"])
        self.vector_norm = norm(spec["vector_norm"])

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def run(
        self, images: np.ndarray, wanted: Collection[int], threads: Threads
    ) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """From normalised images [B,size,size,3]: their vectors, and the stages of the `wanted` blocks.

        A stage is as `Backbone.run` gives it.
        """
        engine, step = replace(self.engine, threads=threads), -(-threads.number * TOKENS_A_THREAD // len(self.start))
        groups = [self._run(engine, images[first : first + step], wanted) for first in range(0, len(images), step)]
        vectors, *stages = groups[0] if len(groups) == 1 else map(np.concatenate, zip(*groups, strict=True))
        return vectors, dict(zip(sorted(wanted), map(self._as_stage, stages), strict=True))

    def _run(self, engine: Engine, images: np.ndarray, wanted: Collection[int]) -> list[np.ndarray]:
        """The vectors, and then the tokens of each wanted block."""
        x, (first, last), stages = aligned((len(images), *self.start.shape)), self.spec["pooled"], []
        x[:] = self.start
        engine.run("embed_patches", images, self.side, self.filters, self.colours, x[:, self.prefix :])
        x = _normalised(engine, x, self.first_norm)
        for place, block in enumerate(self.blocks):
            inner, width = _linear(engine, x, block.inner), len(block.inner.bias) // 3
            if place == len(self.blocks) - 1 and place not in wanted:  # nothing reads the other tokens
                x = np.ascontiguousarray(x[:, :last])
            queries, keys, values = inner[:, : x.shape[1], :width], inner[..., width:-width], inner[..., -width:]
            _finish_block(engine, block, engine.attention(queries, keys, values, block.heads, self.rotation), x)
            if place in wanted:
                stages.append(x.copy() if self.last_norm is NO_NORM else _normalised(engine, x, self.last_norm))
        x = _normalised(engine, np.ascontiguousarray(x[:, first:last]), self.last_norm)
        return [_normalised(engine, self._pooled(engine, x), self.vector_norm), *stages]

    def _pooled(self, engine: Engine, x: np.ndarray) -> np.ndarray:
        if self.pool is None or self.pool_query is None:
            return x.mean(1)
        keys, values = np.split(_linear(engine, x, self.pool.inner), 2, 2)
        queries = np.tile(self.pool_query, (len(x), 1, 1))
        pooled = np.zeros((len(x), 1, len(self.pool.outer.bias)), np.float32)
        _finish_block(engine, self.pool, engine.attention(queries, keys, values, self.pool.heads), pooled)
        return pooled[:, 0]

    def _as_stage(self, tokens: np.ndarray) -> np.ndarray:
        patches = tokens[:, self.prefix :]
        if not self.spec["class_token"]:
            return patches.reshape(len(tokens), self.grid, self.grid, -1).transpose(0, 3, 1, 2)
        return tokens if self.prefix == 1 else np.concatenate([tokens[:, :1], patches], 1)


def _rows(x: np.ndarray) -> np.ndarray:
    return x.reshape(-1, x.shape[-1])


def _linear(engine: Engine, x: np.ndarray, layer: Linear) -> np.ndarray:
    return engine.linear(_rows(x), layer).reshape(*x.shape[:-1], -1)


def _normalised(engine: Engine, x: np.ndarray, norm: Norm) -> np.ndarray:
    return x if norm is NO_NORM else engine.layer_norm(_rows(x), norm).reshape(x.shape)


def _finish_block(engine: Engine, block: Block, attended: np.ndarray, x: np.ndarray) -> None:
    """`x` is contiguous, and is changed in place."""
    engine.add_linear(_rows(attended), block.outer, _rows(x))
    engine.add_mlp(_rows(x), *block.mlp)
