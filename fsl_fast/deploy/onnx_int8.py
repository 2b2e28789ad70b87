"""A network in eight bits, by onnxruntime's quantiser, in standard operators."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

# Without VNNI, x86 adds pairs of byte products in 16 bits, which weights of the full eight bits would overflow.
WEIGHTS = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}

Layer = list[str]  # the names of its nodes


class _Pixels(quantization.CalibrationDataReader):
    def __init__(self, pixels: np.ndarray) -> None:
        self.feeds = ({"pixels": image[None]} for image in pixels)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


@contextmanager
def _without_advice() -> Iterator[None]:
    """The quantiser logs to the root logger, about steps that a user of `export` cannot take."""
    root, silent = logging.getLogger(), logging.NullHandler()
    level = root.level
    root.addHandler(silent)  # or `logging.warning` would configure the caller's logging
    root.setLevel(logging.ERROR)
    try:
        yield
    finally:
        root.setLevel(level)
        root.removeHandler(silent)


def _is_convolutional(network: onnx.ModelProto) -> bool:
    """Whether most weights are in convolutions, which are quick only with scales that are fixed from real images."""
    sizes = {tensor.name: np.prod(tensor.dims) for tensor in network.graph.initializer}
    convolved = sum(sizes.get(node.input[1], 0) for node in network.graph.node if node.op_type == "Conv")
    return 2 * convolved > sum(sizes.values())


def _trunk(network: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The nodes from the second convolution to the last. What is before and after is cheap, and suffers most."""
    trunk, needed = list[onnx.NodeProto](), set[str]()
    for node in reversed(network.graph.node):
        if node.op_type == "Conv" or needed.intersection(node.output):
            trunk.insert(0, node)
            needed.update(node.input)
    convolutions = [place for place, node in enumerate(trunk) if node.op_type == "Conv"]
    return trunk[convolutions[:2][-1] :]


def layers(network: onnx.ModelProto) -> list[Layer]:
    """All that can be quantised, in order: each convolution with the nodes that follow it, or each linear layer."""
    if not _is_convolutional(network):
        weights = {tensor.name for tensor in network.graph.initializer}
        return [[node.name] for node in network.graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    found: list[Layer] = []
    for node in _trunk(network):
        if node.op_type == "Conv":
            found.append([])
        found[-1].append(node.name)
    return found


def quantise(network: onnx.ModelProto, chosen: Iterable[Layer], pixels: np.ndarray) -> onnx.ModelProto:
    """`pixels [n,3,size,size]` set a convolutional network's scales. A transformer takes them from each input."""
    options = {"nodes_to_quantize": [name for layer in chosen for name in layer], **WEIGHTS}
    with tempfile.TemporaryDirectory() as folder, _without_advice():
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(network, source)
        if _is_convolutional(network):
            activations = quantization.QuantType.QUInt8
            quantization.quantize_static(source, target, _Pixels(pixels), activation_type=activations, **options)
        else:
            quantization.quantize_dynamic(source, target, op_types_to_quantize=["MatMul"], **options)
        quantised = onnx.load(target)
    # The quantiser declares its own domains, whether or not it has used them.
    del quantised.opset_import[:], quantised.metadata_props[:], quantised.graph.value_info[:]
    quantised.opset_import.extend(network.opset_import)
    return quantised
