"""A convolutional network on the engine, from a description and its tensors. Imports no torch.

A classifier's file stores the description as JSON, so its keys are part of that format. It lists the operations as the
network wrote them, and they are fused here, so that a stored one gains from any later kernel.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Literal, NotRequired, Self, TypedDict

import numpy as np

from fsl_fast.runtime.engine import Engine, Layers, Threads, aligned
from fsl_fast.runtime.layers import Draft, Function, function_of


class OpSpec(TypedDict):
    """Value 0 is the images, and operation i makes value i + 1. Tensors are named as in a `TransformerSpec`."""

    op: Literal["convolution", "max_pool", "mean", "norm", "affine", "activation", "add", "gate"]
    inputs: list[int]  # a gate's second is of one pixel
    shape: tuple[int, int, int]  # height, width, channels
    window: NotRequired[tuple[int, int, int]]  # size, stride, and the padding above and to the left
    groups: NotRequired[int]
    weight: NotRequired[str]  # [outputs, inputs / groups, size, size], or without the last two
    factors: NotRequired[str]
    bias: NotRequired[str]
    mean: NotRequired[str]  # of each channel of the result, where a BN tells it
    eps: NotRequired[float]
    function: NotRequired[Function]


class ConvnetSpec(TypedDict):
    size: int  # of an image, in pixels
    ops: list[OpSpec]
    vector: int
    stages: list[int]


class Convnet:
    """It packs the weights once, and never changes after that, so any number of threads may run it at once."""

    def __init__(self, spec: ConvnetSpec, tensor: Callable[[str], np.ndarray], engine: Engine) -> None:
        fusion = _Fusion(spec, tensor)
        self.engine, self.depth = engine, len(spec["stages"])
        self.vector, *self.stages = (fusion.maps[value] for value in (spec["vector"], *spec["stages"]))
        self.layers = Layers(draft.packed(engine) for draft in fusion.drafts)

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def run(
        self, images: np.ndarray, wanted: Collection[int], threads: Threads
    ) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """From normalised images [B,size,size,3]: their vectors, and the `wanted` stages [B,C,H,W]."""
        numbers = sorted({self.vector, *(self.stages[place] for place in wanted)})
        maps = {number: aligned((len(images), *self.layers[number - 1].shape)) for number in numbers}
        replace(self.engine, threads=threads).run("network", images, self.layers, np.array(numbers), [*maps.values()])
        return maps[self.vector][:, 0, 0], {place: maps[self.stages[place]].transpose(0, 3, 1, 2) for place in wanted}


class _Fusion:
    """Joins each operation to the last layer, where nothing else reads what that made."""

    def __init__(self, spec: ConvnetSpec, tensor: Callable[[str], np.ndarray]) -> None:
        self.tensor, self.drafts, self.maps = tensor, list[Draft](), [0]  # `maps` has each value's
        self.readers = Counter([spec["vector"], *spec["stages"], *(i for op in spec["ops"] for i in op["inputs"])])
        self.means, self.convolutions = [np.zeros(3, np.float32)], [0]
        for op in spec["ops"]:
            self._add(op)
            self.maps.append(len(self.drafts))
            self.means.append(self._mean_of(op))
            self.convolutions.append(max(self.convolutions[i] for i in op["inputs"]) + (op["op"] == "convolution"))

    def _add(self, op: OpSpec) -> None:
        first, *others = op["inputs"]
        match op["op"]:
            case "convolution":
                self._convolution(op, first)
            case "max_pool":
                self.drafts.append(Draft("max_pool", op["shape"], self.maps[first], op["window"]))
            case "mean":
                self.drafts.append(Draft("mean", op["shape"], self.maps[first]))
            case "norm":
                self.drafts.append(Draft("norm", op["shape"], self.maps[first], eps=op["eps"]))
            case "gate":
                self.drafts.append(Draft("depthwise", op["shape"], self.maps[first], gate=self.maps[others[0]]))
            case "affine":
                layer = self._joined(op, first, lambda last: last.is_linear or last.kind == "norm")
                layer.scale(self.tensor(op["factors"]), self.tensor(op["bias"]))
            case "add":
                earlier, later = sorted(op["inputs"], key=self.maps.__getitem__)
                self._joined(op, later, lambda last: last.is_linear).skip = self.maps[earlier]
            case "activation":
                layer = self._joined(op, first, lambda last: not last.function and last.kind not in ("mean", "norm"))
                layer.function = op["function"]
            case unknown:
                raise ValueError(f"there is no operation '{unknown}'")

    def _convolution(self, op: OpSpec, value: int) -> None:
        weight = self.tensor(op["weight"])
        layer = Draft.convolution(op["shape"], self.maps[value], op["window"], op["groups"], weight, self.means[value])
        layer.earlier = self.convolutions[value]
        layer.keeps_sides = value > 0 and [*self.drafts[layer.input - 1].shape[:2]] == [*op["shape"][:2]]
        if layer.kind == "convolution" and (last := self._private(value)) and last.only_gates:
            layer.input, layer.gate = last.input, self.drafts.pop().gate
        self.drafts.append(layer)

    def _private(self, value: int) -> Draft | None:
        return self.drafts[-1] if self.readers[value] == 1 and 0 < self.maps[value] == len(self.drafts) else None

    def _joined(self, op: OpSpec, value: int, allows: Callable[[Draft], bool]) -> Draft:
        """The layer that made the value or, if that cannot do more, a new one that copies it."""
        if not ((last := self._private(value)) and allows(last)):
            self.drafts.append(Draft("depthwise", op["shape"], self.maps[value]))
        return self.drafts[-1]

    def _mean_of(self, op: OpSpec) -> np.ndarray:
        """A guess at each channel's usual value. A wrong one costs only precision."""
        means = [self.means[value] for value in op["inputs"]]
        if "mean" in op:
            return self.tensor(op["mean"])
        if op["op"] == "activation":
            return function_of(op["function"]).roughly(means[0])
        return np.sum(means, 0) if op["op"] in ("add", "max_pool", "mean") else np.zeros(op["shape"][2], np.float32)
