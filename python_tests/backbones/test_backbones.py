import copy
from unittest import mock

import pytest
import safetensors.torch
import timm
import torch
from torch.testing import assert_close

from fsl_fast import InputError, backbones
from fsl_fast.backbones import MAP, VECTOR, Feature
from fsl_fast.backbones.layers import DropBlock
from fsl_fast.ops import native

PUBLISHED = {  # parameters; the vector, the last map and the one before it at 84 px
    "conv64f": (113_088, [(1600,), (5, 5, 64), (10, 10, 64)]),
    "resnet10": (4_905_792, [(512,), (3, 3, 512), (6, 6, 256)]),
    "resnet12": (12_424_320, [(640,), (5, 5, 640), (10, 10, 320)]),
    "resnet12-mct": (9_378_432, [(512,), (6, 6, 512), (11, 11, 256)]),
    "resnet18": (11_168_832, [(512,), (11, 11, 512), (21, 21, 256)]),
}
EVERY = [*backbones.BACKBONES, "timm/test_resnet", "timm/test_vit"]


def create(name, **options):
    torch.manual_seed(0)
    size = {"size": 32} if name.startswith("timm/") else {}
    network = backbones.create(name, pretrained=False, **size, **options)
    for vector in network.state_dict().values():  # fresh BN is the identity, which would hide a wrong fold
        if vector.ndim == 1:
            vector.add_(0.3 * torch.rand_like(vector))
    return network


@pytest.mark.parametrize("name", backbones.BACKBONES)
def test_published_sizes(name):
    network = backbones.create(name)
    count, shapes = PUBLISHED[name]
    assert sum(parameter.numel() for parameter in network.parameters()) == count
    assert network.shapes([VECTOR, MAP, Feature("map", -2)], 84) == shapes
    assert network.training


@pytest.mark.parametrize("name", EVERY)
def test_frozen_copy_gives_the_same_features(name):
    network, images = create(name), torch.randn(3, 3, 32, 32)
    before = copy.deepcopy(network.state_dict())
    frozen = backbones.freeze(network, "float32")
    assert network.training
    assert_close(network.state_dict(), before, rtol=0, atol=0)
    wanted = [VECTOR, MAP, Feature("map", -2, mirrored=True)]
    exact = network.double().eval().extract(images.double(), wanted)
    for got, want in zip(frozen.extract(images, wanted), exact, strict=True):
        assert (got - want).norm() / want.norm() < 1e-5
    assert_close(exact[0], network(images.double()))
    assert_close(exact[2], network.extract(images.double().flip(-1), [Feature("map", -2)])[0])


@pytest.mark.parametrize("name", [*backbones.BACKBONES, "timm/test_resnet"])
@pytest.mark.native
def test_training_on_the_kernels_equals_plain_pytorch(name):
    network, images = create(name, dropout=0.0), torch.randn(4, 3, 38, 38)
    exact = copy.deepcopy(network).double()
    with mock.patch.object(native, "call", wraps=native.call) as call:
        vectors = network(images)
        vectors.square().mean().backward()
    assert {"conv3x3", "conv3x3_weight_gradient"} <= {made.args[0] for made in call.call_args_list}
    wanted = exact(images.double())
    wanted.square().mean().backward()
    assert (vectors - wanted).norm() / wanted.norm() < 1e-4
    assert_close(network.state_dict(), exact.state_dict(), check_dtype=False, rtol=1e-4, atol=1e-5)
    found, truth = (torch.cat([weight.grad.flatten() for weight in net.parameters()]) for net in (network, exact))
    assert (found - truth).norm() / truth.norm() < 0.02  # rounding flips a few pooling winners and activations


@pytest.mark.parametrize("name", backbones.BACKBONES)
def test_no_dropout_leaves_nothing_random(name):
    images, steady, dropping = torch.randn(2, 3, 32, 32), create(name, dropout=0.0), create(name, dropout=0.3)
    assert torch.equal(steady(images), steady(images))
    assert not torch.equal(dropping(images), dropping(images))


def test_dropblock_zeroes_whole_squares_at_the_ramped_rate():
    torch.manual_seed(0)
    layer, ones = DropBlock(0.1), torch.ones(64, 64, 10, 10)
    layer.steps += 19_999
    out = layer(ones)
    dropped = (out == 0).float()
    assert dropped.mean() == pytest.approx(0.05, abs=0.006)
    assert out.mean() == pytest.approx(1, abs=1e-5)
    squares = (torch.nn.functional.avg_pool2d(dropped, 5, 1) == 1).float().flatten(0, 1)[:, None]
    covered = torch.nn.functional.conv_transpose2d(squares, torch.ones(1, 1, 5, 5)) > 0
    assert torch.equal(covered.view_as(dropped), dropped.bool())
    assert torch.equal(layer.eval()(ones), ones)
    assert layer.steps == 20_000


@pytest.mark.parametrize(("name", "size"), [("test_resnet", 160), ("vit_small_patch14_dinov2", 224)])
def test_timm_keeps_its_own_input_up_to_224_px(name, size):
    preprocessing, config = (
        backbones.create(f"timm/{name}", pretrained=False).preprocessing,
        timm.get_pretrained_cfg(name),
    )
    assert (preprocessing.size, preprocessing.mean, preprocessing.std) == (size, config.mean, config.std)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet-12", "Did you mean 'resnet12'"),
        ("timm/resnet18.a1_in1", "timm/resnet18.a1_in1k"),
        ("timm/", "no model"),
    ],
)
def test_wrong_names(name, message):
    with pytest.raises(InputError, match=message):
        backbones.create(name)


@pytest.mark.parametrize(("name", "size"), [("conv64f", 15), ("timm/vit_tiny_patch16_224", 64)])
def test_wrong_sizes(name, size):
    with pytest.raises(InputError, match=f"{name} cannot take {size} px"):
        create(name).shapes([VECTOR], size)


@pytest.mark.parametrize("name", backbones.BACKBONES)
def test_a_new_network_can_be_saved_by_safetensors_as_it_is(name):
    state = backbones.create(name).state_dict()
    assert_close(safetensors.torch.load(safetensors.torch.save(state)), dict(state), rtol=0, atol=0)


def test_a_hiera_gives_the_maps_of_its_stages():
    network = backbones.create("timm/hiera_tiny_224", pretrained=False)
    assert network.shapes([MAP, Feature("map", depth=0.5)], 224) == [(7, 7, 768), (28, 28, 192)]


@pytest.mark.parametrize(
    "exhaust",
    [
        lambda *_, **__: torch.empty(2**58),  # more than any machine's address space
        mock.Mock(side_effect=torch.OutOfMemoryError("of a GPU")),
    ],
)
def test_running_out_of_memory_is_not_blamed_on_the_size_or_the_connection(exhaust):
    network = create("conv64f")
    with mock.patch.object(network, "run", exhaust), pytest.raises(RuntimeError, match=r"allocate|of a GPU"):
        network.shapes([VECTOR], 84)
    with mock.patch.object(timm, "create_model", exhaust), pytest.raises(RuntimeError, match=r"allocate|of a GPU"):
        backbones.create("timm/test_vit")
