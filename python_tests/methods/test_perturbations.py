"""FWT and ATA, which combine with any episodic method."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fsl_fast import InputError, backbones
from fsl_fast.methods import METHODS, EpisodicRecipe, ata, fwt
from fsl_fast.store.checkpoints import LAST
from fsl_fast.store.models import load_model
from python_tests.methods.cases import make_batch, make_method

EPISODIC = [name for name, kind in METHODS.items() if issubclass(kind.recipe_type, EpisodicRecipe)]


def gradients(method, batch):
    torch.manual_seed(1)
    method.train().objective(batch).backward()
    assert all(module.training for module in method.modules())
    trained = [parameter.grad for parameter in method.parameters() if parameter.grad is not None]
    return torch.cat([gradient.flatten() for gradient in trained])


@pytest.mark.parametrize("name", EPISODIC)
def test_each_changes_every_episodic_method(name):
    batch = make_batch(count=1)
    plain = gradients(make_method(name), batch)
    for settings in {"fwt": True}, {"ata": True, "ata_steps": 1, "ata_unfiltered": 1}:
        changed = gradients(make_method(name, **settings), batch)
        assert changed.isfinite().all() and (changed - plain).norm() > 1e-3 * plain.norm()


def test_fwt_is_noise_on_the_output_of_each_blocks_last_normalisations():
    method = make_method("protonet", "resnet10", 32, fwt=True).double()
    plain, batch = copy.deepcopy(method), make_batch(32, 1, torch.float64)
    torch.manual_seed(1)
    for stage in plain.backbone.stages[1:]:
        for unit in stage[0].second, stage[0].skip:
            if not isinstance(unit, nn.Identity):
                e1, e2 = (torch.randn_like(unit.bn.weight).view(-1, 1, 1) for _ in range(2))
                unit.bn.register_forward_hook(lambda _, x, y, e1=e1, e2=e2: (1 + 0.3 * e1) * y + 0.5 * e2)
    plain.recipe = replace(plain.recipe, fwt=False)
    assert_close(gradients(method, batch), gradients(plain, batch))
    assert_close(method.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("backbone", "count", "one"),
    [
        ("conv64f", 4, "stages.0.0.bn"),
        ("resnet12", 8, "stages.3.third.bn"),
        ("resnet18", 11, "stages.1.1.second.bn"),
        ("timm/resnet18", 11, "network.layer2.0.bn2"),
        ("timm/test_vit", 6, "network.blocks.0.norm2"),
    ],
)
def test_fwt_finds_the_blocks_of_any_backbone(backbone, count, one):
    changed = fwt.perturbed(backbones.create(backbone, pretrained=False), 0.3, 0.5)
    assert len(changed) == 2 * count and f"{one}.bias" in changed


def test_fwt_refuses_a_backbone_without_normalisation():
    with pytest.raises(InputError, match="has none"):
        fwt.perturbed(backbones.freeze(backbones.create("conv64f")), 0.3, 0.5)


def test_ata_ascends_each_episodes_own_loss_in_eval_mode():
    method = make_method("protonet", ata=True, ata_unfiltered=1, ata_steps=2).double()
    plain, batch = copy.deepcopy(method).eval(), make_batch(dtype=torch.float64)
    images = batch.images.clone().requires_grad_()
    optimizer = torch.optim.SGD([images], 80, maximize=True)
    for _ in range(2):
        optimizer.zero_grad()
        for one in slice(0, 1), slice(1, 2):
            episode = replace(batch, images=images, episodes=batch.episodes[one], answers=batch.answers[one])
            plain.loss(episode).backward()
        optimizer.step()
    assert_close(method.objective(batch), plain.train().loss(replace(batch, images=images.detach())))
    assert_close(method.state_dict(), plain.state_dict())
    assert all(parameter.grad is None for parameter in method.parameters())


def test_ata_gives_each_episode_one_filter_or_none():
    torch.manual_seed(0)
    episodes = make_batch(count=200).episodes
    impulses = torch.zeros(1400, 3, 15, 15)
    impulses[:, 0, 7, 7] = 1
    responses = ata.filtered(impulses, episodes, 0.3).unflatten(0, (200, 7))
    assert_close(responses, responses[:, :1].expand_as(responses))
    kept = (responses[:, 0] == impulses[0]).flatten(1).all(1)
    assert 40 < kept.sum() < 80
    kernels = responses[~kept, 0]
    areas = (kernels[:, 0].abs() > 1e-6).sum((1, 2))
    assert set(areas.tolist()) == {side**2 for side in (1, 3, 5, 7, 11, 15)}
    assert kernels.square().sum((1, 2, 3)).mean().item() == pytest.approx(1, rel=0.15)  # Xavier's keeps the energy


def test_a_resumed_run_equals_an_unbroken_one(train_small, tmp_path):
    settings = {"method": "ldp-net", "pretrain": False, "fwt": True, "ata": True, "ata_steps": 1, "val_episodes": 0}
    whole = train_small(tmp_path / "whole", steps=3, **settings)
    train_small(tmp_path / "parts", steps=2, **settings)
    parts = train_small(tmp_path / "parts", steps=3, resume=True, **settings)
    plain = train_small(tmp_path / "plain", steps=3, **settings | {"fwt": False, "ata": False})
    digests = [load_model(folder / LAST).backbone.digest() for folder in (whole, parts, plain)]
    assert digests[0] == digests[1] != digests[2]
