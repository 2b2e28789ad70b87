"""Exported files in OpenVINO, OpenCV and an old onnxruntime, against Pillow and PyTorch."""

import json
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from timm.layers import SqueezeExcite

import fsl_fast
from fsl_fast import runtime
from fsl_fast.deploy import onnx_inputs
from fsl_fast.deploy.onnx_graphs import trace
from fsl_fast.images import Preprocessing
from fsl_fast.store.models import load_model
from python_tests.classifier.classifier_cases import copy_some, untrained
from python_tests.deploy.onnx_cases import features_of, long, stack

SIZE, RESIZE = 64, 67
NETWORKS = {"cnn": {"backbone": "timm/test_resnet"}, "vit": {"backbone": "timm/test_vit"}}
# batch, width, height: enlarged, at size, reduced, and with either axis first
SHAPES = [(1, 48, 48), (1, RESIZE, RESIZE), (2, 96, 96), (3, 128, 128), (1, 50, 128), (1, 300, 200)]
IN_OLD_ONNXRUNTIME = """
import sys, numpy, onnxruntime
assert onnxruntime.__version__.startswith("1.17."), onnxruntime.__version__
numpy.savez(sys.argv[3], *onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(numpy.load(sys.argv[2]))))
"""


def in_openvino(path, feeds, precision="f32"):
    """The first call after compiling, which is the one that an `If` spoils."""
    openvino = pytest.importorskip("openvino")  # conftest.py has turned off its telemetry
    settings = {"INFERENCE_NUM_THREADS": 1} | ({"INFERENCE_PRECISION_HINT": precision} if precision else {})
    return openvino.Core().compile_model(path, "CPU", settings)(feeds).to_tuple()


def in_opencv(path, feeds):
    network = pytest.importorskip("cv2").dnn.readNetFromONNX(str(path))
    for name, values in feeds.items():
        network.setInput(values, name)
    return network.forward([output.name for output in onnx.load(path).graph.output])


def in_old_onnxruntime(path, feeds):
    if not (python := os.environ.get("FSL_FAST_OLD_ONNXRUNTIME")):
        pytest.skip("FSL_FAST_OLD_ONNXRUNTIME does not name a Python that has onnxruntime 1.17")
    given, got = path.with_name("inputs.npz"), path.with_name("outputs.npz")
    np.savez(given, **feeds)
    subprocess.run([python, "-I", "-c", IN_OLD_ONNXRUNTIME, path, given, got], check=True)
    with np.load(got) as outputs:
        return list(outputs.values())


class Case(NamedTuple):
    path: Path
    trial: Callable  # images -> the file's inputs, and its outputs according to PyTorch


def make_case(folder, stripes, kind, network, fixed_size):
    source = untrained(folder / "model", size=SIZE, **NETWORKS[network])
    model = load_model(source)
    if kind == "classifier":
        images = copy_some(stripes / "test", folder / "images")
        classifier = fsl_fast.fit(images, folder / "fitted", model=source, head="mix-ridge", precision="float32")
        source = folder / "fitted"
    fsl_fast.export(source, folder / "x.onnx", episode=kind == "episode", fixed_size=fixed_size)

    def trial(images):
        if kind == "classifier":
            expected = classifier.assess(images)
            return {"images": images}, [expected.probabilities, expected.novelty]
        if kind == "embedder":
            return {"images": images}, features_of(model, images, [fsl_fast.backbones.VECTOR])
        support = stack(stripes, [0, 1], slice(3), *([RESIZE] * 2 if fixed_size else [70, 55]))
        labels, rows = np.arange(6) // 2, torch.arange(6 + len(images))[None]
        episode = fsl_fast.Episodes(rows[:, :6], torch.tensor(labels)[None], rows[:, 6:], 3)
        scores = model.head(features_of(model, [*support, *images], model.head.needs), episode)
        return {"support": support, "labels": labels, "queries": images}, scores.softmax(2).unbind()

    return Case(folder / "x.onnx", trial)


def check(run, case, images):
    feeds, expected = case.trial(images)
    for got, wanted in zip(run(case.path, feeds), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4, rtol=1e-4)


@pytest.fixture(
    scope="module",
    params=[("embedder", "cnn"), ("episode", "cnn"), ("classifier", "cnn"), long(("classifier", "vit"))],
    ids="-".join,
)
def any_size(request, stripes, tmp_path_factory):
    return make_case(tmp_path_factory.mktemp("any"), stripes, *request.param, fixed_size=False)


@pytest.fixture(
    scope="module",
    params=[("classifier", "cnn"), ("classifier", "vit"), long(("embedder", "vit")), long(("episode", "cnn"))],
    ids="-".join,
)
def fixed_size(request, stripes, tmp_path_factory):
    return make_case(tmp_path_factory.mktemp("fixed"), stripes, *request.param, fixed_size=True)


def test_openvino_is_right_on_its_first_call(any_size, stripes):
    for count, width, height in SHAPES:
        check(in_openvino, any_size, stack(stripes, [9], slice(count), width, height))


def test_an_old_onnxruntime_takes_any_size(any_size, stripes):
    check(in_old_onnxruntime, any_size, stack(stripes, [9], slice(2), 100, 48))


@pytest.mark.parametrize("precision", ["f32", None], ids=["float32", "default"])
def test_openvino_comes_to_pillows_very_pixels(precision, tmp_path):
    preprocessing = Preprocessing(size=SIZE, resize=73, mean=(0, 0, 0), std=(1, 1, 1))
    onnx.save(onnx_inputs.front(onnx_inputs.IMAGES, preprocessing), tmp_path / "front.onnx")
    for shape in (48, 48), (100, 100), (128, 50), (1500, 2000):
        image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
        (pixels,) = in_openvino(tmp_path / "front.onnx", {"images": image[None]}, precision)
        np.testing.assert_array_equal(pixels[0].transpose(1, 2, 0), preprocessing.pixels(Image.fromarray(image)))


@pytest.mark.parametrize("run", [in_openvino, in_opencv, in_old_onnxruntime])
def test_a_fixed_size_file_runs_elsewhere(run, fixed_size, stripes, request):
    if run is in_opencv and "episode" in request.node.callspec.id:
        request.applymarker(pytest.mark.xfail(reason="OpenCV mixes up its integer types in this graph", strict=True))
    for count in 1, 3:
        check(run, fixed_size, stack(stripes, [9], slice(count), RESIZE, RESIZE))


BLOCKS = {
    "gelu": torch.nn.GELU,
    "gelu by tanh": lambda: torch.nn.GELU("tanh"),
    "hard gate": lambda: torch.nn.Sequential(torch.nn.Hardswish(), SqueezeExcite(8, gate_layer="hard_sigmoid")),
    "soft gate": lambda: torch.nn.Sequential(torch.nn.SiLU(), SqueezeExcite(8, gate_layer="sigmoid")),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_opencv_takes_the_blocks_that_it_fuses(name, tmp_path):
    block, x = BLOCKS[name]().eval(), 3 * torch.randn(2, 8, 5, 5)
    onnx.save(trace("model", block, lambda x: [block(x)], {"x": x}, ["y"]), tmp_path / "x.onnx")
    np.testing.assert_allclose(in_opencv(tmp_path / "x.onnx", {"x": x.numpy()})[0], block(x).detach(), atol=1e-5)


def test_a_fixed_size_file_is_plain_and_states_its_size(fixed_size):
    model = onnx.load(fixed_size.path)
    assert not {node.op_type for node in model.graph.node} & {"If", "Loop", "Scan"}
    assert model.ir_version == onnx.helper.find_min_ir_version_for(model.opset_import) == 8
    assert [axis.dim_value for axis in model.graph.input[-1].type.tensor_type.shape.dim] == [0, RESIZE, RESIZE, 3]
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert json.loads(metadata["fixed_size"]) is True
    assert json.loads(metadata["preprocessing"])["resize"] == RESIZE


@pytest.mark.parametrize("fixed_size", [("classifier", "cnn")], indirect=True, ids="-".join)
def test_predict_resizes_for_a_fixed_size_file(fixed_size, stripes):
    images = stack(stripes, [9], slice(4), 150, 41)
    _, (probabilities, _) = fixed_size.trial(images)
    np.testing.assert_allclose(runtime.Classifier(fixed_size.path).predict_proba(images), probabilities, atol=1e-4)
    from_file, from_fit = (
        fsl_fast.predict(fixed_size.path.with_name(x), stripes / "val") for x in ("x.onnx", "fitted")
    )
    np.testing.assert_allclose(from_file.probabilities, from_fit.probabilities, atol=1e-4)
