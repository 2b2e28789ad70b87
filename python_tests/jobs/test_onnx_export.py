import json

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import fsl_fast
from fsl_fast import FewShotClassifier, InputError, runtime
from fsl_fast.jobs.onnx_graphs import ClassifierGraph, trace
from fsl_fast.reports.onnx_export import describe
from fsl_fast.store.checkpoints import load_model
from python_tests.jobs.classifier_cases import copy_some, listed, untrained

VIT = {"backbone": "timm/test_vit", "size": 32}
LEARNED = {"can": {"side": 3}, "meta-linear": {"width": 576}, "mct": {"channels": 64}}
LEARNED |= {"matching": {"width": 576}, "relation": {"channels": 64, "side": 3}, "tpn": {"channels": 64, "side": 3}}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return untrained(tmp_path_factory.mktemp("model") / "model.safetensors", pools=3)


@pytest.fixture(scope="module")
def folder(stripes, tmp_path_factory):
    return copy_some(stripes / "test", tmp_path_factory.mktemp("images"), names=["a", "b, é", "c", "猫"])


def with_head(path, name):
    return untrained(path, head=fsl_fast.heads.create(name, **LEARNED.get(name, {})), pools=3)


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
    return runtime.open_session(path.read_bytes(), threads=1)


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


@pytest.mark.parametrize("network", [{"pools": 3}, VIT], ids=["convolutional", "transformer"])
def test_int8_is_smaller_and_its_agreement_is_as_reported(network, stripes, folder, tmp_path):
    classifier = fsl_fast.fit(folder, tmp_path / "fitted", model=untrained(tmp_path / "model", **network))
    others = copy_some(stripes / "val", tmp_path / "others", each=8)
    exported = fsl_fast.export(tmp_path / "fitted", tmp_path / "x.onnx", int8=True, images=others)
    open_standard(tmp_path / "x.onnx")
    quantised = runtime.Classifier(tmp_path / "x.onnx")
    assert (tmp_path / "x.onnx").stat().st_size == exported.int8.size < 0.8 * exported.float32.size
    assert exported.int8.agreement == np.mean(quantised.predict(others) == classifier.predict(others))
    assert np.mean(quantised.predict(folder) == classifier.predict(folder)) > 0.9
    assert f"same label for {exported.int8.agreement:.1%}" in describe(exported).splitlines()[3]


def test_a_run_exports_as_an_embedder(small_run, stripes, tmp_path):
    assert "made-up" in describe(fsl_fast.export(small_run, tmp_path / "x.onnx"))
    images = stack(stripes, [0], slice(5), 40, 33)
    (features,) = open_standard(tmp_path / "x.onnx").run(["features"], {"images": images})
    (expected,) = features_of(load_model(small_run), images, [fsl_fast.backbones.VECTOR])
    np.testing.assert_allclose(features, expected, atol=1e-5)
    with pytest.raises(InputError, match="no classes to predict"):
        fsl_fast.predict(tmp_path / "x.onnx", stripes / "test")


@pytest.mark.parametrize("spec", ["prototype", "dn4", "mct:passes=2", *map(long, ["mct", "can", "simpleshot"])])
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


def test_a_tiny_epsilon_survives():
    graph = trace("head", torch.nn.Module(), lambda x: [x / (x + 1e-12)], {"x": torch.ones(2)}, ["y"])
    assert runtime.open_session(graph.SerializeToString()).run(None, {"x": np.zeros(1, np.float32)}) == [0]


@pytest.mark.parametrize("fault", [2e-4, np.nan])
def test_a_graph_that_disagrees_is_not_written(fault, model, folder, tmp_path, monkeypatch):
    FewShotClassifier(model).fit(folder).save(tmp_path / "fitted")
    expected = ClassifierGraph.expected
    monkeypatch.setattr(ClassifierGraph, "expected", lambda *given: [x + fault for x in expected(*given)])
    with pytest.raises(InputError, match="Nothing was written"):
        fsl_fast.export(tmp_path / "fitted", tmp_path / "x.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["fitted"]


def test_mistakes(model, stripes, train_small, tmp_path):
    arrays = stack(stripes, [0, 1], slice(2), 24, 24)
    FewShotClassifier(model).fit(arrays, [0, 0, 1, 1]).save(fitted := tmp_path / "fitted")
    (tmp_path / "old.onnx").write_text("mine")
    (tmp_path / "bad.png").touch()
    cases = [
        (fitted, {"out": tmp_path / "old.onnx"}, "--overwrite"),
        (fitted, {"out": fitted, "overwrite": True}, "an input of this job"),
        (fitted, {"head": "dn4"}, "drop --episode"),
        (fitted, {"int8": True}, "real images"),
        (fitted, {"images": tmp_path / "bad.png"}, "can be read"),
        (tmp_path / "old.onnx", {}, "exported already"),
        (tmp_path / "typo", {}, "does not exist"),
        (model, {"head": "ridge"}, "takes a --head of prototype"),
        (train_small(tmp_path / "maml", "maml"), {"episode": True}, "adapter 'maml'"),
    ]
    for file, options, message in cases:
        with pytest.raises(InputError, match=message):
            fsl_fast.export(file, **{"out": tmp_path / "x.onnx", **options})
    assert (tmp_path / "old.onnx").read_text() == "mine"
    assert not (tmp_path / "x.onnx").exists()
