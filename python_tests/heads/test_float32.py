"""What the heads compute on a GPU that is slow in float64, or has none, here computed on the CPU."""

import pytest
import torch
from torch.testing import assert_close

from fsl_fast import Episodes, heads
from fsl_fast.classifier.near_copies import group_near_copies
from fsl_fast.heads.base import score_inductively
from fsl_fast.ops import linear_head

WAYS, IMAGES = 5, 200
LABELS = torch.arange(IMAGES) % WAYS


@pytest.fixture
def narrow(monkeypatch):
    return lambda: monkeypatch.setattr(linear_head, "solver_dtype", lambda device: torch.float32)


def features(shape, spread):
    """As after a ReLU. With a small `spread`, all images are much alike."""
    own = torch.randn(WAYS, *shape)[LABELS] + 3 * torch.randn(IMAGES, *shape)
    return (torch.randn(shape) + spread * own).relu()


def episodes(count, shots):
    places = torch.stack([torch.randperm(IMAGES // WAYS)[: shots + 10] for _ in range(count)])
    support, query = (places[..., None] * WAYS + torch.arange(WAYS)).flatten(1).tensor_split([WAYS * shots], 1)
    return Episodes(support, LABELS[support], query, WAYS)


@pytest.mark.parametrize("name", ["mix-ridge", "transductive-mix-ridge"])
@pytest.mark.parametrize(("count", "shots", "spread"), [(2, 1, 1.0), (2, 5, 1e-3), (12, 20, 1.0), (12, 20, 1e-3)])
def test_mix_ridge_needs_no_float64(name, count, shots, spread, narrow):
    """Twelve episodes share one table of cosines."""
    torch.manual_seed(0)
    head, drawn = heads.create(name), episodes(count, shots)
    bank = [features((128,), spread) for _ in head.needs]
    wide = head(bank, drawn), score_inductively(head, bank, drawn[:1])
    narrow()
    assert wide[0].std(2).mean() > 0.1
    assert_close((head(bank, drawn), score_inductively(head, bank, drawn[:1])), wide, rtol=0, atol=5e-4)


@pytest.mark.parametrize(("shots", "penalty"), [(1, 1.0), (20, 1.0), (1, 0.01)])
def test_frns_batched_form_equals_its_definition_in_both_precisions(shots, penalty, narrow):
    torch.manual_seed(0)
    head, maps, drawn = heads.create("frn", penalty=penalty), features((3, 3, 64), 0.1), episodes(2, shots)
    wanted = score_inductively(head, [maps], drawn)
    assert_close(head.by_inverses(maps, drawn), wanted, rtol=0, atol=1e-6)
    narrow()
    assert_close(head.by_inverses(maps, drawn), wanted, rtol=0, atol=1e-5)


@pytest.mark.parametrize("spread", [1.0, 1e-2])
def test_near_copies_need_no_float64(spread, narrow):
    torch.manual_seed(0)
    labels, order = LABELS.sort(stable=True)
    vectors = features((128,), spread)[order]
    vectors[1::10] = vectors[::10].lerp(vectors[1::10], 0.1)
    wide = group_near_copies(labels, [vectors], torch.zeros(IMAGES, 0))
    narrow()
    assert len(wide.unique()) == 0.9 * IMAGES
    assert torch.equal(group_near_copies(labels, [vectors], torch.zeros(IMAGES, 0)), wide)
