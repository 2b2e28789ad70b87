"""ONNX graphs without PyTorch's exporter, which takes seconds even to start.

`Graph` adds nodes by hand. `Recorded` stands in for a NumPy array, so that the default head's own code writes them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import helper, numpy_helper

from fsl_fast.deploy import onnx_inputs

EXAMPLE_BATCH = 2
UFUNCS: dict[Any, str] = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.divide: "Div",
    np.power: "Pow",
    np.matmul: "MatMul",
    np.sqrt: "Sqrt",
    np.exp: "Exp",
    np.maximum: "Max",
}


class Graph:
    """`graph.Add(x, 1.0)` adds a node, and returns its output's name. Numbers and arrays become constants."""

    def __init__(self, scope: str) -> None:
        self.scope, self.model = scope, onnx.ModelProto(ir_version=onnx_inputs.IR_VERSION)
        self.model.opset_import.add(domain="", version=onnx_inputs.OPSET)
        self.model.graph.name = scope

    def __getattr__(self, kind: str) -> Callable[..., str]:
        def add(*inputs: Any, **attributes: Any) -> str:
            nodes = self.model.graph.node
            name = f"{self.scope}/{kind}{len(nodes)}"
            nodes.append(helper.make_node(kind, [*map(self._name_of, inputs)], [name], name, **attributes))
            return name

        return add

    def input(self, name: str, shape: Sequence[int], dtype: int = onnx.TensorProto.FLOAT) -> Recorded:
        """`shape` is that of one image's part."""
        self.model.graph.input.append(helper.make_tensor_value_info(name, dtype, [None, *shape]))
        return self.recorded(name, shape)

    def recorded(self, name: str, shape: Sequence[int]) -> Recorded:
        return Recorded(self, name, np.ones((EXAMPLE_BATCH, *shape), np.float32))

    def output(self, name: str, x: Recorded) -> None:
        self.model.graph.node.append(helper.make_node("Identity", [x.name], [name], f"{self.scope}/{name}"))
        self.model.graph.output.append(
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, *x.shape[1:]])
        )

    def _name_of(self, value: Any) -> str:
        if isinstance(value, Recorded | str):
            return value if isinstance(value, str) else value.name
        constants, array = self.model.graph.initializer, np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)
        constants.append(numpy_helper.from_array(array, f"{self.scope}/constant{len(constants)}"))
        return constants[-1].name


class Recorded(NDArrayOperatorsMixin):
    """A value in a graph, whose first axis is the batch. NumPy works on its `example`, which gives the shapes."""

    def __init__(self, graph: Graph, name: str, example: np.ndarray) -> None:
        self.graph, self.name, self.example = graph, name, example
        self.shape, self.ndim, self.dtype = example.shape, example.ndim, example.dtype

    def _then(self, example: np.ndarray, kind: str, *inputs: Any, **attributes: Any) -> Recorded:
        return Recorded(self.graph, getattr(self.graph, kind)(*inputs, **attributes), example)

    def __array_ufunc__(self, ufunc: np.ufunc, _method: str, *inputs: Any) -> Recorded:
        operands = [x if isinstance(x, Recorded) else np.asarray(x, np.float32) for x in inputs]
        with np.errstate(all="ignore"):
            example = ufunc(*(x.example if isinstance(x, Recorded) else x for x in operands))
        return self._then(example, UFUNCS[ufunc], *operands)

    def __array_function__(self, function: Any, _types: Any, arguments: Any, options: Any) -> Recorded:
        return getattr(self, f"_{function.__name__}")(*arguments, **options)

    def __getitem__(self, index: Any) -> Recorded:
        """A run or a single place along the second axis, or new axes of one."""
        example, x = self.example[index], self
        if index[0] is not Ellipsis:
            kept = range(self.shape[1])[index[1]]
            first, last = (kept.start, kept.stop) if isinstance(kept, range) else (kept, kept + 1)
            x = self._then(self.example[:, first:last], "Slice", self, [first], [last], [1])
        return x if x.shape == example.shape else x.reshape(*example.shape)

    def reshape(self, *shape: int) -> Recorded:
        example = self.example.reshape(shape)
        return self._then(example, "Reshape", self, [-1, *example.shape[1:]])

    def swapaxes(self, first: int, second: int) -> Recorded:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self._then(self.example.transpose(order), "Transpose", self, perm=order)

    def take(self, places: np.ndarray, axis: int) -> Recorded:
        return self._then(self.example.take(places, axis), "Gather", self, places, axis=axis)

    def clip(self, min: float) -> Recorded:
        return self.__array_ufunc__(np.maximum, "__call__", self, min)

    def sum(self, axis: Any, keepdims: bool = False) -> Recorded:
        return self._reduced("ReduceSum", axis, keepdims)

    def mean(self, axis: Any, keepdims: bool = False) -> Recorded:
        return self._reduced("ReduceMean", axis, keepdims)

    def max(self, axis: Any, keepdims: bool = False) -> Recorded:
        return self._reduced("ReduceMax", axis, keepdims)

    def _reduced(self, kind: str, axis: Any, keepdims: bool) -> Recorded:
        example = self.example.mean(axis, keepdims=keepdims)
        return self._then(example, kind, self, np.atleast_1d(axis) % self.ndim, keepdims=int(keepdims))

    # NumPy's functions of these names, as far as common/arrays.py and the default head use them.

    def _amin(self, x: Recorded, axis: int) -> Recorded:
        return x._reduced("ReduceMin", axis, False)

    def _norm(self, x: Recorded, axis: int, keepdims: bool) -> Recorded:
        return x._reduced("ReduceL2", axis, keepdims)

    def _einsum(self, _row_products: str, x: Recorded, y: np.ndarray) -> Recorded:
        return x @ y.T

    def _concatenate(self, parts: Sequence[Recorded], axis: int) -> Recorded:
        return self._then(np.concatenate([x.example for x in parts], axis), "Concat", *parts, axis=axis)

    def _pad(self, x: Recorded, widths: Sequence[tuple[int, int]]) -> Recorded:
        return self._then(np.pad(x.example, widths), "Pad", x, np.transpose(widths).ravel())
