"""Any nn.Module as a model."""

import copy

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

from fsl_fast import InputError, backbones
from fsl_fast.backbones import MAP, VECTOR, Feature
from fsl_fast.backbones.base import IMAGENET
from fsl_fast.images import Preprocessing
from fsl_fast.runtime.features import EVERY_STAGE
from fsl_fast.store.models import load_model

IMAGES = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))


class LeNet(nn.Module):
    """It calls one layer twice, and flattens with `view`."""

    preprocessing = Preprocessing(size=32, resize=40, mean=(0.5,) * 3, std=(0.25,) * 3)

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 5), nn.Conv2d(8, 8, 3)
        self.pool, self.out = nn.MaxPool2d(2), nn.Linear(8 * 6 * 6, 10)

    def forward(self, x):
        x = self.pool(self.second(self.pool(self.first(x).relu())).relu())
        return self.out(x.view(len(x), -1))


def test_a_resnet_has_its_stages_and_is_left_as_it_was():
    network = torchvision.models.resnet18()
    network.fc = nn.Identity()
    before, images = copy.deepcopy(network.state_dict()), torch.randn(2, 3, 64, 64)
    model = load_model(network, 64)
    vectors, stages = model.backbone.run(images, EVERY_STAGE)
    assert network.training and all(type(layer).__module__.startswith("torch") for layer in network.modules())
    assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert (model.backbone.name, model.preprocessing.mean) == ("module", IMAGENET.mean)
    nodes = ["relu", "layer1", "layer2", "layer3", "layer4"]
    wanted = torchvision.models.feature_extraction.create_feature_extractor(network, nodes).eval()(images)
    assert_close(stages, list(wanted.values()), rtol=1e-3, atol=1e-3)
    assert_close(vectors, network.eval()(images), rtol=1e-3, atol=1e-3)


def test_a_transformers_stages_are_its_blocks():
    network = torchvision.models.VisionTransformer(32, 8, num_layers=3, num_heads=2, hidden_dim=16, mlp_dim=16)
    assert [stage.shape for stage in load_model(network, 32).backbone.run(IMAGES, EVERY_STAGE)[1]] == [(3, 17, 16)] * 3


def test_a_hand_written_network_runs_frozen_with_its_own_preprocessing():
    network = LeNet()
    model = load_model(nn.DataParallel(network))
    assert model.preprocessing == network.preprocessing
    images = IMAGES.to(memory_format=torch.channels_last)
    vectors, last, first = backbones.freeze(model.backbone).extract(images, [VECTOR, MAP, Feature("map", -4)])
    assert_close(vectors, network(IMAGES))
    assert (last.shape[1], first.shape[1]) == (6, 28)
    assert model.backbone.digest() == load_model(network).backbone.digest()


def test_maps_and_tokens_are_pooled():
    convolution = nn.Conv2d(3, 5, 8, 8)
    tokens = nn.Sequential(convolution, nn.Flatten(2))
    tokens.register_forward_hook(lambda _, __, output: output.mT)
    for network in convolution, tokens:
        assert_close(load_model(network, 32).backbone(IMAGES), convolution(IMAGES).mean((2, 3)))


def test_a_network_without_maps_serves_heads_on_vectors():
    backbone = load_model(nn.Flatten(), 32).backbone
    assert backbone.shapes([VECTOR], 32) == [(3072,)]
    with pytest.raises(InputError, match="`head='prototype'`"):
        backbone.shapes([MAP], 32)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (nn.Sequential(nn.Flatten(), nn.Linear(3072, 4)), "fails on a batch of RGB images of 224 px"),
        (nn.MaxPool2d(2, return_indices=True), "must return one tensor.*not tuple"),
        (LeNet, "nn.Module too, but not type"),
    ],
)
def test_what_is_no_image_model_is_refused(network, message):
    with pytest.raises(InputError, match=message):
        load_model(network)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_timm_instance_is_treated_as_its_name_is(name):
    network = timm.create_model(name).eval()
    model, images = load_model(network), torch.randn(2, 3, 160, 160)
    assert model.preprocessing == load_model(backbones.create(f"timm/{name}", pretrained=False)).preprocessing
    wanted = network.forward_head(network.forward_features(images), pre_logits=True)
    assert_close(model.backbone(images), wanted, rtol=1e-4, atol=1e-4)
    assert network.num_classes == 1000
    assert load_model(network, 64).backbone.shapes([MAP], 64)


def test_modules_with_the_same_weights_and_other_settings_have_other_digests():
    convolution = nn.Conv2d(3, 4, 3)
    one, other = (load_model(nn.Sequential(convolution, nn.LeakyReLU(slope))).backbone for slope in (0.1, 0.2))
    assert one.digest() != other.digest()
