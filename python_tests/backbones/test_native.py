"""Frozen transformers on the engine, against PyTorch's own layers."""

import copy
import pickle
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torch import nn

import fsl_fast
from fsl_fast import InputError, backbones, heads, ops
from fsl_fast.adapt.base import Classified
from fsl_fast.backbones import LOGITS, MAP, VECTOR, Feature
from fsl_fast.classifier.options import DEFAULT_MODEL
from fsl_fast.common.extension import engine_builds
from fsl_fast.common.job_options import Decoding
from fsl_fast.data import normalise
from fsl_fast.images.finding import images_under
from fsl_fast.images.sources import Source
from fsl_fast.runtime import engine
from python_tests.backbones.transformer_cases import FORMS, form, tiny
from python_tests.ops import targets
from python_tests.runtime.engine_cases import through
from python_tests.runtime.test_engine import AMX, long

pytestmark = pytest.mark.native

IMAGES = torch.randn(5, 3, 56, 56, generator=torch.Generator().manual_seed(0))
DEFAULT_HEAD = heads.create("mix-ridge").needs
NEEDS = (*DEFAULT_HEAD, MAP, Feature("token", -2), Feature("map", -3, mirrored=True))


def errors(found, wanted):
    """Of each image."""
    assert found.shape == wanted.shape
    return (found - wanted).flatten(1).norm(dim=1) / wanted.flatten(1).norm(dim=1)


@pytest.fixture
def kernels_run(monkeypatch):
    seen, call = [], engine.call
    monkeypatch.setattr(engine, "call", lambda *arguments: (seen.append(arguments[1]), call(*arguments)))
    return seen


@pytest.mark.parametrize("title", FORMS)
def test_each_form_runs_on_the_engine_and_agrees_with_pytorch(title, kernels_run):
    backbone = form(title, 64)
    images, frozen = torch.randn(3, 3, 64, 64), backbones.freeze(backbone)
    kernels_run.clear()
    found = [frozen(images), *frozen.extract(images, NEEDS)]
    assert "attention" in kernels_run
    with torch.no_grad():
        wanted = [backbone.double()(images.double()), *backbone.extract(images.double(), NEEDS)]
    for one, other in zip(found, wanted, strict=True):
        assert 0 < errors(one, other).max() < 2e-3


@pytest.mark.parametrize("build", engine_builds())
def test_a_result_depends_on_neither_the_batch_nor_the_threads_nor_what_else_is_read(build, monkeypatch):
    monkeypatch.setenv("FSL_FAST_ISA", build)
    frozen, before = backbones.freeze(form("registers"), "bfloat16"), torch.get_num_threads()
    together = frozen.extract(IMAGES, [VECTOR, MAP])
    try:
        for place, image in enumerate(IMAGES):
            torch.set_num_threads(1 + place)
            assert torch.equal(frozen(image[None])[0], together[0][place])
            assert torch.equal(frozen.extract(image[None], [MAP])[0][0], together[1][place])
    finally:
        torch.set_num_threads(before)
    spoilt = IMAGES.clone()
    spoilt[1, 0, 0, 0] = torch.nan
    found = frozen(spoilt)
    assert found[1].isnan().all() and torch.equal(found[[0, 2, 3, 4]], together[0][[0, 2, 3, 4]])


class Doubling(nn.LayerNorm):
    def forward(self, x):
        return 2 * super().forward(x)


def with_layer(backbone, name, layer):
    backbone.network.set_submodule(name, layer)
    return backbone


def with_another_scale(backbone):
    """Nothing in its structure shows this, so the trial image must."""
    backbone.network.blocks[1].attn.scale, backbone.network.blocks[1].attn.fused_attn = 1.0, False
    return backbone


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny("vit_small_patch14_dinov2", qk_norm=True),
        lambda: tiny("vit_small_patch14_dinov2", global_pool="max"),
        lambda: tiny("vit_base_patch16_rpn_224"),
        lambda: with_layer(form("dinov2"), "blocks.0.mlp.act", nn.ReLU()),
        lambda: with_layer(form("dinov2"), "blocks.2.norm1", Doubling(48)),
        lambda: with_another_scale(form("dinov2")),
    ],
)
@torch.no_grad()
def test_what_is_not_recognised_runs_in_pytorch(make):
    backbone = make()
    frozen = backbones.freeze(backbone)
    assert frozen.native_pass is None
    torch.testing.assert_close(frozen(IMAGES), backbone(IMAGES), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_float32_and_the_reference_back_end_are_exact(kernels_run):
    backbone = form("dinov2")
    torch.testing.assert_close(backbones.freeze(backbone, "float32")(IMAGES), backbone(IMAGES))
    assert not kernels_run
    frozen = backbones.freeze(backbone)
    with ops.backend("reference"):
        torch.testing.assert_close(frozen(IMAGES), backbone(IMAGES))
    with pytest.raises(InputError, match="precision"):
        backbones.freeze(backbone, "int8")


@pytest.mark.parametrize("module", [nn.Conv2d(3, 4, 3), backbones.create("conv64f")], ids=["module", "backbone"])
@torch.no_grad()
def test_bfloat16_is_autocast_without_the_engine(module):
    assert 1e-4 < errors(backbones.freeze(module, "bfloat16")(IMAGES).float(), module.eval()(IMAGES)).max() < 5e-2


def scale_a_weight(network):
    with torch.no_grad():
        network.network.blocks[0].mlp.fc2.weight.mul_(2)


@pytest.mark.parametrize(
    "change",
    [
        scale_a_weight,
        lambda network: network.load_state_dict({key: x.flip(0) for key, x in network.state_dict().items()}),
        lambda network: network.network.blocks[1].register_forward_hook(lambda _layer, _inputs, output: 2 * output),
        lambda network: with_layer(network, "blocks.1", nn.Identity()),
        lambda network: setattr(network, "network", form("registers").network),
        lambda network: setattr(network.network, "global_pool", "avg"),
    ],
)
def test_a_frozen_copy_that_is_changed_is_not_served_its_old_weights(change):
    backbone = form("dinov2").requires_grad_(False)
    with torch.inference_mode():
        frozen = backbones.freeze(backbone)
        change(frozen), change(backbone)
        assert errors(frozen(IMAGES), backbone(IMAGES)).max() < 2e-3


def test_a_frozen_copy_is_still_a_module():
    backbone = form("dinov3", 64)
    frozen, images = backbones.freeze(backbone), torch.randn(2, 3, 64, 64)
    given = images.clone().requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(one(given).sum(), given)[0] for one in (frozen, backbone)))
    with torch.no_grad():
        for other in copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen)):
            torch.testing.assert_close(other(images), backbone(images))
        torch.testing.assert_close(frozen(images[..., :32, :32]), backbone(images[..., :32, :32]))
    with torch.inference_mode():
        assert torch.equal(backbones.freeze(backbone)(images), frozen(images))


@torch.no_grad()
def test_a_loaded_model_and_a_fine_tuned_one_run_on_the_engine():
    loaded = fsl_fast.load(form("dinov2"), device="cpu")
    assert 0 < errors(backbones.freeze(loaded)(IMAGES), loaded(IMAGES)).max() < 2e-3
    tuned = Classified(loaded.backbone, torch.randn(4, 48), torch.randn(4))
    assert 1e-5 < errors(*(one.extract(IMAGES, [LOGITS])[0] for one in (backbones.freeze(tuned), tuned))).max() < 4e-3


@pytest.mark.parametrize(("each", "as_bytes"), [(1, False), long(12, False), long(4, True)])
@torch.no_grad()
def test_the_default_model_keeps_its_bounds_on_real_images(each, as_bytes, real_data, request, monkeypatch, tmp_path):
    """`as_bytes` takes the products of AMX and NEON, emulated."""
    if as_bytes:
        program = targets.build_replay(tmp_path, 64, f"-O3 {AMX} -DFSL_BYTES", engine=True)
        stack = ExitStack()
        request.addfinalizer(stack.close)
        monkeypatch.setattr(engine, "call", through(stack.enter_context(targets.replayed(program))))
    backbone = backbones.create(DEFAULT_MODEL).eval()
    paths = [images_under(real_data(name)) for name in ("chestx", "omniglot", "eurosat", "pacs_sketch", "isic")]
    sources = [Source(path) for some in paths for path in some[:: len(some) // each][:each]]
    pixels = [backbone.preprocessing.pixels(one.read(Decoding())[0]) for one in sources]
    images = normalise(torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2), backbone.preprocessing)
    found, wanted = (one.extract(images, DEFAULT_HEAD) for one in (backbones.freeze(backbone), backbone))
    vector, *others = (errors(*pair).max() for pair in zip(found, wanted, strict=True))
    assert 1e-5 < vector < 4e-3 and max(others) < 1e-2
    print(f"The worst errors: {vector:.1e}, {max(others):.1e}")
