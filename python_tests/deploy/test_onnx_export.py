import json

import numpy as np
import pytest
import torch

import fsl_fast
from fsl_fast import FewShotClassifier, InputError, runtime
from fsl_fast.deploy.onnx_graphs import ClassifierGraph, trace
from fsl_fast.deploy.summary import describe
from fsl_fast.runtime.onnx_model import open_session
from fsl_fast.store.models import load_model
from python_tests.classifier.classifier_cases import copy_some, untrained
from python_tests.deploy.onnx_cases import features_of, long, open_standard, stack

LEARNED = {"can": {"side": 3}, "meta-linear": {"width": 576}, "mct": {"channels": 64}}
LEARNED |= {"matching": {"width": 576}, "relation": {"channels": 64, "side": 3}, "tpn": {"channels": 64, "side": 3}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return untrained(tmp_path_factory.mktemp("model") / "model.safetensors", pools=3)


@pytest.fixture(scope="module")
def folder(stripes, tmp_path_factory):
    return copy_some(stripes / "test", tmp_path_factory.mktemp("images"), names=["a", "b, é", "c", "猫"])


def with_head(path, name):
    return untrained(path, head=fsl_fast.heads.create(name, **LEARNED.get(name, {})), pools=3)


@pytest.mark.parametrize("head", [name if name == "mix-ridge" else long(name) for name in fsl_fast.heads.HEADS])
def test_a_classifier_takes_any_size_and_batch(head, folder, stripes, tmp_path):
    model = with_head(tmp_path / "model", head if head in LEARNED else "prototype")
    tuning = {"adapter": "finetune:epochs=1", "folds": 0} if head == "tuned" else {}
    classifier = fsl_fast.fit(folder, tmp_path / "fitted", model=model, head=head, **tuning)
    exported = fsl_fast.export(tmp_path / "fitted", tmp_path / "x.onnx")
    assert "16 images of the fit" in describe(exported)
    session = open_standard(tmp_path / "x.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["a", "b, é", "c", "猫"]
    for count, width, height in (1, 27, 27), (5, 13, 90), (3, 301, 200):
        images = stack(stripes, [9], slice(count), width, height)
        probabilities, novelty = session.run(None, {"images": images})
        expected = classifier.assess(images)
        np.testing.assert_allclose(probabilities, expected.probabilities, atol=1e-4)
        np.testing.assert_allclose(novelty, expected.novelty, atol=1e-3)
    np.testing.assert_array_equal(runtime.Classifier(tmp_path / "x.onnx").predict(images), expected.labels)


def test_a_run_exports_as_an_embedder(small_run, stripes, tmp_path):
    assert "made-up" in describe(fsl_fast.export(small_run, tmp_path / "x.onnx"))
    images = stack(stripes, [0], slice(5), 40, 33)
    (features,) = open_standard(tmp_path / "x.onnx").run(["features"], {"images": images})
    (expected,) = features_of(load_model(small_run), images, [fsl_fast.backbones.VECTOR])
    np.testing.assert_allclose(features, expected, atol=1e-5)
    with pytest.raises(InputError, match="no classes to predict"):
        fsl_fast.predict(tmp_path / "x.onnx", stripes / "test")


@pytest.mark.parametrize("spec", ["dn4", "mct:passes=2", *map(long, ["prototype", "mct", "can", "simpleshot"])])
def test_an_episode_graph_takes_any_ways_shots_and_queries(spec, stripes, tmp_path):
    model = with_head(tmp_path / "model", spec.partition(":")[0])
    fsl_fast.export(model, tmp_path / "x.onnx", head=spec)
    session, loaded = open_standard(tmp_path / "x.onnx"), load_model(model)
    head = loaded.choose_head(spec)
    for ways, shots, count in (2, 1, 1), (6, 3, 2), (4, 2, 12):
        order = np.random.default_rng(0).permutation(ways * shots)[: None if shots == 1 else -1]  # unequal classes
        support, labels = stack(stripes, range(shots), slice(ways), 30, 50)[order], order // shots
        queries = stack(stripes, [10, 11], slice(None), 24, 24)[:count]
        (probabilities,) = session.run(None, {"support": support, "labels": labels, "queries": queries})
        rows = torch.arange(len(support) + count)[None]
        episode = fsl_fast.Episodes(rows[:, :-count], torch.tensor(labels)[None], rows[:, -count:], ways)
        with torch.no_grad():
            expected = head(features_of(loaded, [*support, *queries], head.needs), episode)[0].softmax(1)
        np.testing.assert_allclose(probabilities, expected, atol=1e-4)


def test_batch_norm_is_folded_into_a_convolution_without_a_bias():
    """Left apart, each batch norm would cost an int8 graph two conversions."""
    layers = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, bias=False), torch.nn.BatchNorm2d(4))
    graph = trace("model", layers, lambda x: [layers(x)], {"x": torch.ones(2, 3, 5, 5)}, ["y"])
    assert [node.op_type for node in graph.graph.node] == ["Conv"]


def test_a_tiny_epsilon_survives():
    graph = trace("head", torch.nn.Module(), lambda x: [x / (x + 1e-12)], {"x": torch.ones(2)}, ["y"])
    assert open_session(graph.SerializeToString()).run(None, {"x": np.zeros(1, np.float32)}) == [0]


@pytest.mark.parametrize("fault", [2e-4, np.nan])
def test_a_graph_that_disagrees_is_not_written(fault, model, folder, tmp_path, monkeypatch):
    FewShotClassifier(model).fit(folder).save(tmp_path / "fitted")
    expected = ClassifierGraph.expected
    monkeypatch.setattr(ClassifierGraph, "expected", lambda *given: [x + fault for x in expected(*given)])
    with pytest.raises(InputError, match="Nothing was written"):
        fsl_fast.export(tmp_path / "fitted", tmp_path / "x.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["fitted"]


@pytest.mark.parametrize("given", [False, True], ids=["of the fit", "of --images"])
def test_no_image_is_overwritten(given, model, stripes, tmp_path):
    own, others = (copy_some(stripes / name, tmp_path / name, each=2) for name in ("test", "val"))
    fsl_fast.fit(own, tmp_path / "fitted", model=model, head="prototype")
    image = next((others if given else own).glob("*/*.png"))
    content = image.read_bytes()
    with pytest.raises(InputError, match="an input of this job"):
        fsl_fast.export(tmp_path / "fitted", image, images=others, overwrite=True)
    assert image.read_bytes() == content


def test_mistakes(model, stripes, train_small, tmp_path):
    arrays = stack(stripes, [0, 1], slice(2), 24, 24)
    FewShotClassifier(model).fit(arrays, [0, 0, 1, 1]).save(fitted := tmp_path / "fitted")
    (tmp_path / "old.onnx").write_text("mine")
    (tmp_path / "bad.png").touch()
    cases = [
        (fitted, {"out": tmp_path / "old.onnx"}, "overwrite=True"),
        (fitted, {"out": fitted, "overwrite": True}, "an input of this job"),
        (fitted, {"head": "dn4"}, "drop `episode"),
        (fitted, {"int8": True}, "real images"),
        (fitted, {"images": tmp_path / "bad.png"}, "can be read"),
        (tmp_path / "old.onnx", {}, "exported already"),
        (tmp_path / "typo", {}, "does not exist"),
        (model, {"head": "ridge"}, "takes a `head` of prototype"),
        (train_small(tmp_path / "maml", "maml"), {"episode": True}, "adapter 'maml'"),
    ]
    for file, options, message in cases:
        with pytest.raises(InputError, match=message):
            fsl_fast.export(file, **{"out": tmp_path / "x.onnx", **options})
    assert (tmp_path / "old.onnx").read_text() == "mine"
    assert not (tmp_path / "x.onnx").exists()
