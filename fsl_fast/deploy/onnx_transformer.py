"""A transformer that the engine knows, written as an ONNX graph from its description."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
import onnx
from torch import Tensor

from fsl_fast.deploy.onnx_arrays import Graph, Recorded
from fsl_fast.images import Preprocessing
from fsl_fast.runtime.transformer import BlockSpec, LinearSpec, NormSpec, TransformerSpec


def can_write(spec: TransformerSpec) -> bool:
    """The rarer forms are left to tracing."""
    return spec["class_token"] and not spec["rotation"] and not spec["pool"]


def gelu(op: Any, x: Any, approximate: str = "none") -> Any:
    """Halved last. In the exporter's own order of the factors, OpenCV crashes as it loads the file."""
    if approximate == "tanh":
        step = op.Tanh(op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi)))
    else:
        step = op.Erf(op.Div(x, math.sqrt(2)))
    return op.Mul(op.Mul(x, op.Add(step, 1.0)), 0.5)


ACTIVATIONS: dict[str, Callable[[Any, str], str]] = {
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
    "quick_gelu": lambda op, x: op.Mul(x, op.Sigmoid(op.Mul(x, 1.702))),
    "silu": lambda op, x: op.Mul(x, op.Sigmoid(x)),
}


def write(
    op: Graph, spec: TransformerSpec, tensors: dict[str, Tensor], preprocessing: Preprocessing, wanted: Collection[int]
) -> tuple[Recorded, list[Recorded | None]]:
    """From the input `pixels`: the vector, and the stage of each block that is wanted."""
    size, stages = preprocessing.size, list[Recorded | None]()
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    start, filters = arrays[spec["start"]], arrays[spec["patches"]]
    (tokens, width), side = start.shape, filters.shape[2]
    prefix = tokens - (size // side) ** 2

    def between(x: str, first: int, last: int, axis: int) -> str:
        return op.Slice(x, [first], [last], [axis])

    def norm(x: str, one: NormSpec | None) -> str:
        return op.LayerNormalization(x, arrays[one["gamma"]], arrays[one["beta"]], epsilon=one["eps"]) if one else x

    def linear(x: str, one: LinearSpec) -> str:
        weight = np.concatenate([arrays[name][first:last] for name, first, last in one["weight"]])
        x = op.Add(op.MatMul(x, weight.T), arrays[one["bias"]])
        return op.Mul(x, arrays[one["factors"]]) if one["factors"] else x

    def attention(x: str, block: BlockSpec) -> str:
        inner, heads = linear(norm(x, block["inner"]["norm"]), block["inner"]), block["heads"]
        each = len(arrays[block["inner"]["bias"]]) // 3
        queries, keys, values = (
            op.Transpose(
                op.Reshape(between(inner, i * each, (i + 1) * each, 2), [-1, tokens, heads, each // heads]), perm=order
            )
            for i, order in enumerate([(0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)])
        )
        weights = op.Softmax(op.MatMul(op.Mul(queries, (each / heads) ** -0.5), keys), axis=-1)
        attended = op.Reshape(op.Transpose(op.MatMul(weights, values), perm=(0, 2, 1, 3)), [-1, tokens, each])
        return linear(norm(attended, block["outer"]["norm"]), block["outer"])

    def mlp(x: str, block: BlockSpec) -> str:
        layers = block["mlp"]
        x = norm(x, layers["up"]["norm"])
        hidden = ACTIVATIONS[layers["activation"]](op, linear(x, layers["up"]))
        hidden = op.Mul(hidden, linear(x, layers["values"])) if layers["values"] else hidden
        return linear(norm(hidden, layers["down"]["norm"]), layers["down"])

    def stage(x: str) -> Recorded:
        x = x if prefix == 1 else op.Concat(between(x, 0, 1, 1), between(x, prefix, tokens, 1), axis=1)
        return op.recorded(norm(x, spec["last_norm"]), [1 + tokens - prefix, width])

    pixels = op.input("pixels", (3, size, size), onnx.TensorProto.UINT8)
    mean, std = np.reshape([preprocessing.mean, preprocessing.std], (2, 1, 3, 1, 1))
    x = op.Div(op.Sub(op.Div(op.Cast(pixels, to=onnx.TensorProto.FLOAT), 255.0), mean), std)
    x = op.Conv(x, filters, kernel_shape=(side, side), strides=(side, side))
    x = op.Transpose(op.Reshape(x, [-1, width, tokens - prefix]), perm=(0, 2, 1))
    x = norm(op.Add(op.Pad(x, [0, prefix, 0, 0, 0, 0]), start[None]), spec["first_norm"])
    for place, block in enumerate(spec["blocks"]):
        x = op.Add(x, attention(x, block))
        x = op.Add(x, mlp(x, block))
        stages.append(stage(x) if place in wanted else None)
    pooled = op.ReduceMean(norm(between(x, *spec["pooled"], 1), spec["last_norm"]), [1], keepdims=0)
    return op.recorded(norm(pooled, spec["vector_norm"]), [width]), stages
