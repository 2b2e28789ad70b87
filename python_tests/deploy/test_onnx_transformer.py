"""The graphs that are written without PyTorch's exporter."""

import numpy as np
import pytest

import fsl_fast
from fsl_fast.deploy import onnx_graphs
from fsl_fast.runtime import Classifier
from python_tests.backbones.transformer_cases import form
from python_tests.classifier.classifier_cases import copy_some
from python_tests.deploy.onnx_cases import long, open_standard
from python_tests.runtime.test_classifier import checkpoint

WRITTEN = ["registers", "dinov2-giant's gates", "distilled deit", "clip", "mean pool"]


@pytest.mark.full
def test_a_hooked_module_is_traced(tmp_path):
    network = form("dinov2").network
    network.blocks[1].register_forward_hook(lambda _layer, _inputs, output: 2 * output)
    assert max(fsl_fast.export(network, tmp_path / "hooked.onnx").float32.differences) < 1e-4


@pytest.mark.parametrize("title", [*WRITTEN, long("siglip"), long("eva02")])
def test_it_agrees_with_pytorch(title, stripes, tmp_path, monkeypatch):
    support, queries = copy_some(stripes / "test", tmp_path / "support", 2, "abc"), stripes / "val" / "val0"
    fitted = fsl_fast.fit(support, tmp_path / "fitted", model=checkpoint(tmp_path, title, 64), device="cpu")
    if title in WRITTEN:
        monkeypatch.delattr(onnx_graphs, "trace")
    fsl_fast.export(tmp_path / "fitted", tmp_path / "fitted.onnx")
    open_standard(tmp_path / "fitted.onnx")
    found, wanted = (
        one.assess(queries) for one in (Classifier(tmp_path / "fitted.onnx"), fitted.set_params(precision="float32"))
    )
    np.testing.assert_allclose(found.probabilities, wanted.probabilities, atol=1e-4)
    np.testing.assert_allclose(found.novelty, wanted.novelty, rtol=1e-3)
