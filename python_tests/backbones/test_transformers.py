"""Each family of transformers, on a tiny random config, against the library's own outputs."""

import copy
import json
import shutil
import sys

import pytest
import torch
from torch.testing import assert_close

import fsl_fast
from fsl_fast import InputError, backbones
from fsl_fast.backbones import MAP, Feature
from fsl_fast.backbones.transformers_model import FAMILIES
from fsl_fast.store.checkpoints import save_model
from fsl_fast.store.models import load_model

transformers = pytest.importorskip("transformers")

VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
WIDE = {**VIT, "intermediate_size": 32}
CNN = {"hidden_sizes": [8, 16], "depths": [1, 1]}
TINY = {
    "clip_vision_model": WIDE,
    "convnext": {**CNN, "num_stages": 2},
    "convnextv2": {**CNN, "num_stages": 2},
    "deit": WIDE,
    "dinov2": VIT,
    "dinov2_with_registers": VIT,
    "dinov3_vit": {**WIDE, "num_register_tokens": 4},
    "regnet": {**CNN, "embedding_size": 8, "groups_width": 4},
    "resnet": {**CNN, "embedding_size": 8},
    "siglip_vision_model": WIDE,
    "swin": {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4},
    "vit": WIDE,
}
MEAN, STD = (0.1, 0.2, 0.3), (0.4, 0.5, 0.6)
IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def tiny(model_type, model_class=None, **changes):
    model_class = getattr(transformers, model_class or FAMILIES[model_type].model_class)
    torch.manual_seed(0)
    return model_class(model_class.config_class(**TINY[model_type] | changes)).eval()


def saved(model, folder):
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(size=32, image_mean=MEAN, image_std=STD).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_folder_gives_the_librarys_features_and_so_does_its_checkpoint_alone(model_type, tmp_path):
    theirs = tiny(model_type)
    model = load_model(saved(theirs, tmp_path / "folder"))
    assert (model.preprocessing.size, model.preprocessing.mean, model.preprocessing.std) == (32, MEAN, STD)
    output = theirs(IMAGES)
    pooled = output.last_hidden_state[:, 0] if model_type in ("vit", "deit") else output.pooler_output.flatten(1)
    assert_close(model.backbone(IMAGES), pooled)
    last, early = backbones.freeze(model.backbone).extract(IMAGES, [MAP, Feature("map", depth=0.3)])
    assert early.shape[1] == early.shape[2] >= last.shape[1]
    if FAMILIES[model_type].final_norm and model_type != "clip_vision_model":  # CLIP's last state is not normalised
        assert_close(last.flatten(1, 2), output.last_hidden_state[:, -16:], rtol=1e-4, atol=1e-4)
    save_model(tmp_path / "checkpoint", model)
    shutil.rmtree(tmp_path / "folder")
    again = load_model(tmp_path / "checkpoint")
    assert_close(again.backbone(IMAGES), pooled)
    assert again.backbone.digest() == model.backbone.digest()
    assert str(tmp_path) not in json.dumps(again.backbone.describe())
    assert again.backbone.shapes([MAP], 64)[0][0] == 2 * last.shape[1]


def test_a_classification_checkpoint_gives_what_its_classifier_reads(tmp_path):
    theirs = tiny("vit", "ViTForImageClassification")
    for source in saved(theirs, tmp_path), theirs, transformers.AutoModel.from_pretrained(tmp_path):
        assert_close(theirs.classifier(load_model(source, 32).backbone(IMAGES)), theirs(IMAGES).logits)


def test_an_instance_has_the_preprocessing_of_its_folder_and_keeps_its_pooler(tmp_path):
    theirs = transformers.AutoModel.from_pretrained(saved(tiny("vit"), tmp_path))
    model = load_model(theirs)
    assert (model.backbone.name, model.preprocessing.mean) == ("module", MEAN)
    assert theirs.pooler is not None


@pytest.mark.parametrize("name", ["CLIP", "Siglip"])
def test_the_vision_tower_of_a_model_with_text(name, tmp_path):
    text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = getattr(transformers, f"{name}Config")(vision_config=copy.copy(WIDE), text_config=text)
    theirs = getattr(transformers, f"{name}Model")(config).eval()
    for source in saved(theirs, tmp_path), theirs:
        assert_close(load_model(source).backbone(IMAGES), theirs.vision_model(IMAGES).pooler_output)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"num_hidden_layers": 1}, "is missing"),
        ({"num_hidden_layers": 3}, "not expected"),
        ({"mlp_ratio": 2}, r"\], not"),
    ],
)
def test_weights_that_do_not_fit_are_refused(changes, fault, tmp_path):
    saved(tiny("dinov2"), tmp_path / "one")
    saved(tiny("dinov2", "Dinov2ForImageClassification", **changes), tmp_path / "other")
    with pytest.raises(InputError, match=f"(?s)do not fit.*{fault}"):
        load_model(f"{tmp_path}/one:weights={tmp_path}/other/model.safetensors")


def test_a_checkpoint_with_the_layer_names_of_an_earlier_release_opens(tmp_path):
    from safetensors.torch import load_file

    backbone = load_model(saved(tiny("vit"), tmp_path)).backbone
    fresh = backbones.rebuild(backbone.name, **backbone.options).eval()
    # The library saves under the first names that it gave, whatever its layers are called now.
    fresh.load_state_dict({f"network.{key}": x for key, x in load_file(tmp_path / "model.safetensors").items()})
    assert_close(fresh(IMAGES), backbone(IMAGES))


def test_a_config_cannot_name_code_or_kernels(tmp_path):
    plain = load_model(saved(tiny("dinov2"), tmp_path)).backbone
    (tmp_path / "own.py").write_text("raise SystemExit")
    more = {"auto_map": {"AutoModel": "own.Model"}, "attn_implementation": "none", "_attn_implementation": "none"}
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | more))
    assert load_model(tmp_path).backbone.digest() == plain.digest()
    described = json.loads(plain.options["config"])
    described["fields"] |= more
    backbones.rebuild(plain.name, config=json.dumps(described))
    with pytest.raises(InputError, match="'timm_wrapper' are not supported"):
        backbones.rebuild(plain.name, config=json.dumps(described | {"model_type": "timm_wrapper"}))


def test_without_the_library_the_extra_is_named(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r'pip install "\.\[transformers\]"'):
        load_model(tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "microsoft/resnet-50"])
def test_published_models(name):
    model, images = load_model(name), torch.randn(1, 3, 224, 224)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    assert (model.preprocessing.size, list(model.preprocessing.std)) == (224, list(processor.image_std))
    wanted = transformers.AutoModel.from_pretrained(name)(images).pooler_output.flatten(1)
    assert_close(model.backbone(images), wanted, rtol=1e-3, atol=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_family_is_fine_tuned_and_exported(model_type, stripes, tmp_path):
    options = {"image_size": 64, "adapter": "finetune:epochs=1", "folds": 0, "device": "cpu"}
    fsl_fast.fit(stripes / "test", tmp_path / "fitted", model=saved(tiny(model_type), tmp_path / "folder"), **options)
    fsl_fast.export(tmp_path / "fitted", tmp_path / "fitted.onnx")  # which refuses a graph that disagrees
