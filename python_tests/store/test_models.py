"""What a MODEL can be: folders, files of weights and hub names; and what their files need when they are opened."""

import json
import shutil
from argparse import Namespace
from unittest import mock

import huggingface_hub
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import fsl_fast
from fsl_fast import InputError, backbones
from fsl_fast.classifier.file import read_classifier
from fsl_fast.store import tensor_file
from fsl_fast.store.checkpoints import BEST, KIND, save_model
from fsl_fast.store.models import load, load_model
from python_tests import processes

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """In place of the hub: a folder for each id under hub/. The working folder is `tmp_path`."""

    def download(hub_id, name, revision):
        if not (path := tmp_path / "hub" / hub_id / name).exists():
            raise OSError("not on the hub")
        return str(path)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", stand_in := mock.Mock(side_effect=download))
    return stand_in


def publish(folder):
    """A timm model of a depth that its architecture does not have by default."""
    arguments = {"depth": 2, "img_size": 32}
    network = timm.create_model("test_vit", num_classes=7, pretrained_cfg_overlay={"mean": (0.1,) * 3}, **arguments)
    timm.models._hub.save_for_hf(network, folder, model_args=arguments, safe_serialization=True)
    network.reset_classifier(0)
    return network.eval()


def test_a_published_timm_model_is_the_same_by_every_name_and_needs_nothing_afterwards(hub, tmp_path):
    theirs = publish(tmp_path / "hub/owner/net")
    shutil.copytree("hub/owner/net", "copy")
    names = ["hf-hub:owner/net", "timm/hf-hub:owner/net", "owner/net", "local-dir:copy", "timm/local-dir:copy"]
    models = [load_model(name, 32) for name in (*names, "copy", tmp_path / "copy/model.safetensors")]
    assert len({model.backbone.digest() for model in models}) == 1
    assert backbones.resolve("owner/net") == ("timm/test_vit", {"config": models[0].backbone.options["config"]})
    assert models[0].preprocessing.mean == (0.1,) * 3
    assert load_model("local-dir:copy:size=64").backbone(torch.zeros(1, 3, 64, 64)).shape == (1, 64)
    save_model(tmp_path / "checkpoint", models[0])
    for folder in "hub", "copy":
        shutil.rmtree(folder)
    hub.reset_mock()
    assert_close(load_model("checkpoint").backbone(IMAGES), theirs(IMAGES))
    hub.assert_not_called()


@pytest.mark.parametrize(
    ("spec", "parsed"),
    [
        ("resnet12:dropout=0", ("resnet12", {"dropout": "0"})),
        ("hf-hub:a/b", ("hf-hub:a/b", {})),
        ("timm/local-dir:/a/b:size=96,weights=c:d.pth", ("timm/local-dir:/a/b", {"size": "96", "weights": "c:d.pth"})),
    ],
)
def test_specs(spec, parsed):
    assert backbones.parse(spec) == parsed


@pytest.mark.parametrize("name", ["runs/typo", "here/typo", "a/b/c", "./typo", "typo", "gone/w.pth", "run-12:30"])
def test_a_mistyped_path_fails_without_the_hub(name, hub, tmp_path):
    (tmp_path / "here").mkdir()
    with pytest.raises(InputError, match="does not exist"):
        load_model(name)
    with pytest.raises(InputError):
        backbones.check_name(name)
    hub.assert_not_called()


def test_an_existing_path_wins(hub, small_run):
    for name in "timm/test_vit", "owner/net", "resnet12":
        shutil.copytree(small_run, name)
        assert load_model(name).backbone.name == "conv64f"
    hub.assert_not_called()
    with pytest.raises(InputError, match="other/net does not exist here, and could not be fetched"):
        load_model("other/net")


def prefixed(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


@pytest.mark.parametrize("name", ["timm/test_resnet", "conv64f"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"state_dict": prefixed("module.", state), "args": Namespace(lr=1), "epoch": 3},
        lambda state: {"model": {**prefixed("encoder.", state), "projector.weight": torch.ones(1)}},
    ],
)
def test_a_file_of_weights(name, wrap, hub):
    theirs = timm.create_model("test_resnet") if "/" in name else backbones.create(name)
    torch.save(wrap(theirs.state_dict()), "w.pth")
    save_file(theirs.state_dict(), "w.safetensors")
    model, other = (load_model(f"{name}:weights={file}") for file in ("w.pth", "w.safetensors"))
    theirs.fc = nn.Identity()
    assert_close(model.backbone(IMAGES), theirs.eval()(IMAGES), rtol=1e-4, atol=1e-4)
    assert model.backbone.describe() == backbones.create(name, pretrained=False).describe()
    assert model.backbone.digest() == other.backbone.digest()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: dict(list(state.items())[1:]), "conv1.0.weight is missing"),
        (lambda state: {**state, "layer1.1.conv1.weight": torch.ones(1)}, "is not expected"),
        (lambda state: {**state, "bn1.bias": torch.ones(1)}, r"bn1.bias is \[1\], not"),
        (lambda state: prefixed("student.", state) | prefixed("teacher.", state), "several networks"),
        (lambda state: nn.Linear(1, 1), "could run code"),
    ],
)
def test_weights_that_do_not_fit_are_refused(spoil, message, hub):
    torch.save(spoil(timm.create_model("test_resnet").state_dict()), "w.pth")
    with pytest.raises(InputError, match=message):
        load_model("timm/test_resnet:weights=w.pth")
    with pytest.raises(InputError, match=":weights=FILE"):
        load_model("w.pth")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("hf-hub:owner/net", {}),
        ("timm/hf-hub:owner/net", {}),
        ("owner/net", {}),
        ("conv64f", {"weights": "w.pth"}),
        ("timm/test_vit", {"pretrained": True}),
        ("timm/test_vit", {"config": json.dumps({"model_args": {"checkpoint_path": "w.pth", "pretrained": True}})}),
        ("timm/test_vit", {"config": "{"}),
    ],
)
def test_a_description_cannot_make_us_fetch_or_read_anything(name, options, hub, small_run, tmp_path):
    description, tensors = tensor_file.read(small_run / BEST, KIND)
    tensor_file.write(tmp_path / "x", KIND, description | {"backbone": {"name": name, "options": options}}, tensors)
    with mock.patch.object(timm, "create_model", wraps=timm.create_model) as create, pytest.raises(InputError):
        load_model("x")
    hub.assert_not_called()
    for call in create.call_args_list:
        assert call.args == ("test_vit", False) and call.kwargs.keys() == {"img_size", "num_classes", "drop_rate"}


def test_load_gives_a_module_that_is_a_model_again(small_run, stripes):
    network, model = load(small_run, device="cpu"), load_model(small_run)
    images = fsl_fast.data.open_images(stripes / "test")
    wanted = fsl_fast.data.normalise(fsl_fast.data.load_pixels(images, [0], model.preprocessing), model.preprocessing)
    with Image.open(images.paths[0]) as image:
        assert_close(network.transform(image)[None], wanted)
    assert not any(layer.training for layer in network.modules())
    assert_close(network(wanted), model.backbone(wanted))
    again = load_model(network.train())
    assert network.backbone.training and not again.backbone.training
    assert (again.backbone.digest(), again.head.describe()) == (model.backbone.digest(), model.head.describe())


def test_a_classifier_fitted_on_a_module_takes_the_architecture_again(stripes, tmp_path):
    def network(width=16):
        return nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, width, 3, 2), nn.ReLU())

    fitted = fsl_fast.FewShotClassifier(network(), image_size=24, device="cpu").fit(stripes / "test")
    fitted.save(path := tmp_path / "classifier")
    paths = sorted((stripes / "val" / "val0").iterdir())
    again = fsl_fast.FewShotClassifier.load(path, model=network(), device="cpu")
    assert_close(again.predict_proba(paths), fitted.predict_proba(paths))
    with pytest.raises(InputError, match=r"load\(path, model=module\)"):
        read_classifier(path, torch.device("cpu"))
    with pytest.raises(InputError, match="not the module"):
        read_classifier(path, torch.device("cpu"), network(8))


@pytest.mark.full
def test_a_name_on_the_hub_gives_timms_own_model():
    ours, named = load_model("hf-hub:timm/resnet18.a1_in1k"), load_model("timm/resnet18.a1_in1k")
    assert ours.preprocessing == named.preprocessing
    assert_close(ours.backbone.state_dict(), named.backbone.state_dict(), rtol=0, atol=0)


def test_a_study_of_a_local_model_trains_again_when_its_weights_change(stripes, tmp_path):
    local = f'backbone = "local-dir:{tmp_path / "net"}"'
    (tmp_path / "study.toml").write_text(processes.STUDY.replace("16", "32").replace('backbone = "conv64f"', local))

    def folders():
        done = fsl_fast.study(tmp_path / "study.toml", stripes, tmp_path / "study", device="cpu", target="test")
        assert not done.failures
        return set(json.loads((tmp_path / "study" / "study.json").read_text())["runs"].values())

    publish(tmp_path / "net")
    first = folders()
    assert len(first) == 2 and folders() == first
    publish(tmp_path / "net")  # other random weights
    assert not first & folders()
