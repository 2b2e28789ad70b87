"""Gradients under the trainer's mixed precision, against those of float32."""

import copy
from dataclasses import replace

import pytest
import torch

from fsl_fast.common.parts import seeded
from fsl_fast.methods import METHODS
from python_tests.golden.cases import batch as real_batch
from python_tests.methods.cases import make_batch, make_method


def gradients(method, batch, mixed):
    method = copy.deepcopy(method).train()
    # With autocast's cache left on, as in a user's own loop.
    with seeded(0, torch.device("cpu")), torch.autocast("cpu", torch.bfloat16, enabled=mixed):
        loss = method.objective(batch)
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in method.parameters() if weight.requires_grad]).double()


def cosine(name, **settings):
    """On one episode of 24 real images. With only a few, BN's statistics magnify any rounding."""
    method, drawn = make_method(name, size=32, projector="full", **settings), real_batch(32, 1, 2, 4, 8)
    batch = replace(drawn, images=drawn.images.float(), classes=drawn.classes % 2)
    return torch.cosine_similarity(gradients(method, batch, True), gradients(method, batch, False), 0).item()


@pytest.mark.parametrize("name", METHODS)
def test_mixed_precision_keeps_the_gradients_direction(name):
    assert cosine(name) > (0.9999 if name in ("maml", "boil", "relationnet") else 0.95)


@pytest.mark.parametrize("name", ["matchingnet", "tpn", "protonet"])
def test_mixed_precision_keeps_atas_gradient(name):
    assert cosine(name, ata=True) > 0.95


def test_mixed_precision_leaves_atas_images_as_they_are():
    method, batch, seen = make_method("protonet", ata=True, ata_unfiltered=0), make_batch(), []
    loss = method.loss
    method.loss = lambda batch: seen.append(batch.images) or loss(batch)
    final = []
    for mixed in (False, True):
        with seeded(0, torch.device("cpu")), torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            method.eval().objective(batch)
        final.append(seen[-1])
    assert not torch.equal(final[0], batch.images)
    assert torch.equal(*final)
