"""What a large support is given in place of the exact steps, against those steps on a small one."""

import numpy as np
import pytest
import torch

from fsl_fast import Episodes, heads
from fsl_fast.classifier import calibration, held_out, near_copies
from fsl_fast.classifier.file import Support
from fsl_fast.heads import large_ridge, mix_ridge
from python_tests.heads.test_mix_ridge import clouds

COUNTS = [60, 45, 25, 70]


@pytest.fixture
def as_large(monkeypatch):
    def switch():
        for module in mix_ridge, held_out, near_copies, calibration:
            monkeypatch.setattr(module, "LARGE_SUPPORT", 50)
        monkeypatch.setattr(large_ridge, "BLOCK", 64)
        monkeypatch.setattr(near_copies, "PART", 24)

    torch.manual_seed(0)
    return switch


def support_of(features, labels, groups=None):
    names, groups = [""] * len(labels), torch.arange(len(labels)) if groups is None else groups
    return Support([*range(int(labels.max()) + 1)], labels, names, names, features, torch.zeros(len(labels), 0), groups)


@pytest.mark.parametrize("width", [12, 90], ids=["fewer features", "fewer images"])
def test_the_fit_is_the_same(width, as_large):
    head = heads.create("mix-ridge")
    features, labels = clouds(COUNTS, torch.randn(4, width), np.linspace(1, 4, 7), np.linspace(0, 30, 7))
    episode = Episodes(torch.arange(200)[None], labels[None], torch.arange(9)[None], 4)
    wanted, scores = head.fit(features, labels, 4), head(features, episode)
    as_large()
    for name, found in head.fit(features, labels, 4).items():
        assert (found - wanted[name]).norm() < 2e-3 * wanted[name].norm(), name
    torch.testing.assert_close(head(features, episode), scores, atol=5e-3, rtol=0)


@pytest.mark.parametrize("width", [12, 90], ids=["fewer features", "fewer images"])
def test_one_fit_gives_each_held_out_score_and_tells_nothing_of_random_labels(width, as_large):
    head, (features, labels) = heads.create("mix-ridge"), clouds(COUNTS, 0.3 * torch.randn(4, width))
    for x in features:
        x[1] = x[0] + 0.2 * torch.randn(width)
    examples = support_of(features, labels, (torch.arange(200) - 1).clamp(min=0)).examples
    some = torch.arange(0, 199, 9)
    wanted = held_out.score_folds(head, examples, some.split(1), 0)
    as_large()
    found = held_out.hold_out(head, examples, 0)
    assert found.method == "leave-one-out"
    differences = (found.scores[found.rows.argsort()][some] - wanted).norm(dim=1)
    assert differences.max() < 0.1 * wanted.norm(dim=1).mean()
    noise = held_out.hold_out(head, support_of(*clouds(COUNTS, torch.zeros(4, width))).examples, 0)
    assert (noise.scores.argmax(1) == labels[noise.rows]).float().mean() < 0.36


@pytest.mark.parametrize("width", [12, 90], ids=["fewer features", "fewer images"])
@pytest.mark.parametrize("counts", [[2] * 100, [2, 3, 5, 10] * 10], ids=["pairs", "uneven"])
def test_one_fit_serves_small_classes_too(counts, width, as_large):
    head, (features, labels) = heads.create("mix-ridge"), clouds(counts, 0.7 * torch.randn(len(counts), width))
    examples, some = support_of(features, labels).examples, torch.arange(0, 200, 9)
    wanted = held_out.score_folds(head, examples, some.split(1), 0)
    as_large()
    found = head.leave_one_out(features, labels, len(counts))[1][some]
    own, refitted = (scores.gather(1, labels[some, None]).mean() for scores in (found, wanted))
    assert (found - wanted).norm() < 0.05 * wanted.norm() and abs(own / refitted - 1) < 0.03


def test_near_copies_are_found_across_a_class_that_is_compared_in_parts(as_large):
    features, labels = clouds(COUNTS, torch.randn(4, 40))
    for x in features:
        x[[50, 57, 199]] = x[[3, 3, 131]] + 0.05 * torch.randn(3, 40)
    wanted = near_copies.group_near_copies(labels, features, torch.zeros(200, 0))
    as_large()
    assert wanted.max() == 196 and torch.equal(
        near_copies.group_near_copies(labels, features, torch.zeros(200, 0)), wanted
    )


def test_novelty_thresholds_are_nearly_the_same(as_large):
    features, labels = clouds(COUNTS, torch.randn(4, 40))
    wanted = calibration.novelty_thresholds(features[0] + 2, support := support_of(features, labels), 0)
    as_large()
    np.testing.assert_allclose(calibration.novelty_thresholds(features[0] + 2, support, 0), wanted, rtol=0.12)
