"""What the tests of `export` share."""

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from fsl_fast.runtime.onnx_model import open_session
from python_tests.classifier.classifier_cases import listed


def long(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def stack(stripes, numbers, classes, width, height):
    return np.stack([Image.open(p).resize((width, height)) for p in listed(stripes / "test", numbers, classes)[0]])


def features_of(model, images, needs):
    pixels = np.stack([model.preprocessing.pixels(Image.fromarray(image)) for image in images])
    normalised = (pixels / 255 - model.preprocessing.mean) / model.preprocessing.std
    with torch.no_grad():
        return model.backbone.extract(torch.tensor(normalised).float().permute(0, 3, 1, 2), needs)


def open_standard(path):
    """A session on one self-contained file of standard operators, which names no folder of this machine."""
    graph = onnx.load(path)
    onnx.checker.check_model(graph, full_check=True)
    assert {opset.domain for opset in graph.opset_import} | {node.domain for node in graph.graph.node} == {""}
    assert not graph.functions
    for folder in b"site-packages", b"/fsl_fast/", bytes(path.parents[1]):
        assert folder not in path.read_bytes()
    return open_session(path.read_bytes(), threads=1)
