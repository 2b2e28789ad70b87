"""`export --int8` keeps the labels and saves time, or writes nothing."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import fsl_fast
from fsl_fast import InputError, runtime
from fsl_fast.deploy import onnx_checks, onnx_int8
from fsl_fast.deploy.summary import describe
from fsl_fast.store.checkpoints import save_model
from fsl_fast.store.models import load_model
from python_tests.classifier.classifier_cases import copy_some, listed, untrained
from python_tests.deploy.onnx_cases import long, open_standard


@pytest.fixture(scope="module")
def own(stripes, tmp_path_factory):
    return copy_some(stripes / "test", tmp_path_factory.mktemp("own"), names="abc")


@pytest.fixture(scope="module")
def others(stripes, tmp_path_factory):
    """120 more images of the same three classes."""
    folder = tmp_path_factory.mktemp("others")
    for path, label in zip(*listed(stripes / "test", range(2, 10), slice(3)), strict=True):
        (folder / label).mkdir(exist_ok=True)
        for shift in range(5):
            Image.fromarray(np.roll(Image.open(path), shift, 0)).save(folder / label / f"{shift}-{path.name}")
    return folder


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    """One channel between the first two convolutions is 10,000 times the rest, which one int8 scale rounds to zero."""
    path = untrained(tmp_path_factory.mktemp("fragile") / "model", pools=3)
    model = load_model(path)
    first, second, *_ = (layer for layer in model.backbone.modules() if isinstance(layer, torch.nn.Conv2d))
    with torch.no_grad():
        first.weight[0] *= 1e4
        second.weight[:, 0] /= 1e4
    save_model(path, model)
    return path


@pytest.fixture(scope="module")
def fitted(fragile, own):
    fsl_fast.fit(own, fragile.with_name("fitted"), model=fragile, head="prototype")
    return fragile.with_name("fitted")


@pytest.fixture
def time_by(monkeypatch):
    """These networks are too small to time, so a rule gives each file its latency."""
    return lambda rule: monkeypatch.setattr(onnx_checks, "latencies", lambda files, _: [rule(one) for one in files])


def test_the_sensitive_layer_stays_in_float_and_half_the_images_are_held_back(
    fitted, own, others, time_by, tmp_path, monkeypatch
):
    time_by(len)
    quantise, calibrated = onnx_int8.quantise, set()

    def recorded(network, layers, pixels):
        calibrated.update(image.tobytes() for image in pixels)
        return quantise(network, layers, pixels)

    monkeypatch.setattr(onnx_int8, "quantise", recorded)
    mixed = shutil.copytree(own, shutil.copytree(others, tmp_path / "mixed") / "own").parent
    exported = fsl_fast.export(fitted, tmp_path / "x.onnx", int8=True, images=mixed)
    open_standard(tmp_path / "x.onnx")
    int8 = exported.int8
    assert (int8.layers, int8.float_layers, int8.calibrated_on, int8.checked_on) == (3, 1, 60, 60)
    assert (tmp_path / "x.onnx").stat().st_size == int8.size < 0.8 * exported.float32.size

    classifier = fsl_fast.FewShotClassifier.load(fitted)
    pixels = load_model(fitted.with_name("model")).preprocessing.pixels
    held = [p for p in others.glob("*/*") if pixels(Image.open(p)).transpose(2, 0, 1).tobytes() not in calibrated]
    assert len(held) == len(calibrated) == 60
    got, wanted = runtime.Classifier(tmp_path / "x.onnx").assess(held), classifier.assess(held)
    assert int8.agreement == np.mean(got.labels == wanted.labels) >= 0.98
    assert int8.differences[0] == pytest.approx(np.abs(got.probabilities - wanted.probabilities).max(), abs=1e-4)
    assert f"same label for {int8.agreement:.1%}" in describe(exported).splitlines()[4]


@pytest.mark.full
def test_a_transformer_is_quantised(own, others, time_by, tmp_path):
    time_by(len)
    model = untrained(tmp_path / "model", "timm/test_vit", size=32)
    classifier = fsl_fast.fit(own, tmp_path / "fitted", model=model)
    exported = fsl_fast.export(tmp_path / "fitted", tmp_path / "x.onnx", int8=True, images=others, fixed_size=True)
    open_standard(tmp_path / "x.onnx")
    assert exported.int8.size < 0.9 * exported.float32.size
    assert np.mean(runtime.Classifier(tmp_path / "x.onnx").predict(others) == classifier.predict(others)) >= 0.98


@pytest.mark.parametrize("kind", ["classifier", "embedder", long("episode")])
def test_a_file_that_changes_labels_is_refused(kind, fragile, fitted, others, time_by, tmp_path, monkeypatch):
    time_by(len)
    layers = onnx_int8.layers
    monkeypatch.setattr(onnx_int8, "layers", lambda network: layers(network)[:1])  # only the one that breaks
    (out := tmp_path / "x.onnx").write_text("the last good file")
    source = fitted if kind == "classifier" else fragile
    with pytest.raises(InputError, match=r"Nothing was written: on the 60 images held back.* of the labels"):
        fsl_fast.export(source, out, episode=kind == "episode", int8=True, images=others, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["the last good file"]


@pytest.mark.parametrize("episode", [False, True], ids=["embedder", "episode"])
@pytest.mark.full
def test_the_other_graphs_are_judged_on_episodes(episode, fragile, others, time_by, tmp_path):
    time_by(len)
    exported = fsl_fast.export(fragile, tmp_path / "x.onnx", episode=episode, int8=True, images=others)
    assert exported.int8.float_layers >= 1
    assert "one-shot episodes of 60 others" in describe(exported)


def test_a_file_that_saves_no_time_is_refused(fitted, others, time_by, tmp_path):
    time_by(lambda content: 1.0)
    with pytest.raises(InputError, match="saves no time"):
        fsl_fast.export(fitted, tmp_path / "x.onnx", int8=True, images=others)
    assert not (tmp_path / "x.onnx").exists()


def test_the_images_must_be_enough_new_and_varied(fitted, own, others, tmp_path):
    """The fit's images are known by their pixels, under any name and format."""
    for name in "few", "alike":
        (tmp_path / name).mkdir()
    for number, path in enumerate([*own.glob("*/*"), *sorted(others.glob("*/*"))[:99]]):
        for copy in "ab":
            Image.open(path).save(tmp_path / "few" / f"{number}{copy}.bmp")
    for number in range(100):
        image = Image.open(own / "a" / "0.png")
        image.putpixel((0, 0), (number, 0, 0))
        image.save(tmp_path / "alike" / f"{number}.png")
    cases = {None: "at least 100", own: "Only 0 of", tmp_path / "few": "Only 99 of", tmp_path / "alike": "one label"}
    for images, message in cases.items():
        with pytest.raises(InputError, match=message):
            fsl_fast.export(fitted, tmp_path / "x.onnx", int8=True, images=images)


@pytest.mark.full
@pytest.mark.parametrize("model", ["timm/mobilenetv3_large_100.ra_in1k", "timm/resnet18.a1_in1k"])
def test_a_pretrained_network_keeps_its_accuracy_or_is_refused(model, real_data, tmp_path):
    """Quantised whole, MobileNetV3 changes a quarter of these labels."""
    classes = [sorted(folder.iterdir()) for folder in sorted(real_data("cropdisease").iterdir())[:15:3]]
    for paths in classes:
        for name, some in ("own", paths[:5]), ("others", paths[5:45]):
            (folder := tmp_path / name / paths[0].parent.name).mkdir(parents=True)
            for path in some:
                shutil.copy(path, folder)
    classifier = fsl_fast.fit(tmp_path / "own", tmp_path / "fitted", model=model)
    try:
        fsl_fast.export(tmp_path / "fitted", tmp_path / "x.onnx", int8=True, images=tmp_path / "others")
    except InputError as refusal:
        assert "Export without `int8=True`" in str(refusal)
        assert not (tmp_path / "x.onnx").exists()
        return
    unseen = [path for paths in classes for path in paths[45:]]
    truth = [path.parent.name for path in unseen]
    before, after = (np.mean(x.predict(unseen) == truth) for x in (classifier, runtime.Classifier(tmp_path / "x.onnx")))
    assert after >= before - 0.02
