from itertools import combinations

import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn.linear_model import Ridge

import fsl_fast
from fsl_fast import Episodes, backbones, heads
from fsl_fast.classifier.options import DEFAULT_MODEL
from fsl_fast.heads import mix_ridge
from fsl_fast.runtime.mix_ridge import CentreMean, Correlations

WIDTH = 30


def clouds(counts, centres, noise=(1.0,) * 7, offsets=(0.0,) * 7):
    """Gaussian classes. A feature's offset is a direction that all images share, which lowers its spread."""
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    shared = torch.linspace(-1, 1, centres.shape[1])
    draws = torch.randn(7, len(labels), centres.shape[1])
    return [centres[labels] + a * x + b * shared for x, a, b in zip(draws, noise, offsets, strict=True)], labels


def oracle(support, labels, queries, penalty):
    """The formulas of docs/mix-ridge.md on explicit vectors, with no kernels. Gives the scores and the mix."""
    labels = labels.numpy()
    counts = np.bincount(labels)
    mass = 1 / counts[labels] / len(counts)
    pairs = list(combinations(range(len(labels)), 2))
    alike = [float(labels[i] == labels[j]) for i, j in pairs]
    parts, spreads, logits = [], [], np.log([2, 1, 1, 1, 1, 1.5, 1])
    for k, both in enumerate(zip(support, queries, strict=True)):
        x = stats.zscore(torch.cat(both).double().numpy(), axis=1) / np.sqrt(both[0].shape[1])
        x -= mass @ x[: len(labels)]
        spreads.append(mass @ (x[: len(labels)] ** 2).sum(1))
        parts.append(x / np.sqrt(spreads[k]))
        if any(alike):
            logits[k] += 9 * stats.pearsonr([x[i] @ x[j] for i, j in pairs], alike)[0] * sum(alike) / (sum(alike) + 10)
    logits[:3] += max(-1.5, 10 * np.log(spreads[0] / spreads[4] / 0.7))
    mix = special.softmax(logits)
    known, unknown = np.split(np.hstack([x * np.sqrt(w) for x, w in zip(parts, mix, strict=True)]), [len(labels)])
    targets, weights = np.eye(len(counts))[labels] - 1 / len(counts), mass * len(labels)
    ridge = Ridge(alpha=penalty).fit(known, targets, sample_weight=weights)
    dual = weights[:, None] * (targets - ridge.predict(known)) / penalty
    scatter = sum(n * known[labels == c].var(0).sum() for c, n in enumerate(counts))
    return 10 * (ridge.predict(unknown) + scatter / max(1, len(labels) - len(counts)) * (mass @ dual)), mix


@pytest.mark.parametrize("counts", [[1, 1], [1] * 5, [5] * 3, [1, 2, 9], [1, 150, 250]], ids=str)
@pytest.mark.parametrize("last_offset", [1.2, 9.0], ids=["gate sliding", "gate at its floor"])
def test_scores_are_the_oracles(counts, last_offset):
    torch.manual_seed(0)
    centres = 0.5 * torch.randn(len(counts), WIDTH)
    shape = {"noise": torch.linspace(0.8, 1.6, 7), "offsets": (last_offset, 1, 2, 3, 1, 0, 2)}
    (support, labels), (queries, _) = clouds(counts, centres, **shape), clouds([3] * len(counts), centres, **shape)
    head = heads.create("mix-ridge", penalty=0.3)
    fitted = head.fit(support, labels, len(counts))
    scores, mix = oracle(support, labels, queries, 0.3)
    np.testing.assert_allclose(fitted["mix"], mix, rtol=1e-5)
    np.testing.assert_allclose(head.score(fitted, queries), scores, atol=1e-4)


@pytest.mark.parametrize("most_shared", [0, 2048])
def test_leave_one_out_episodes_equal_separate_fits(most_shared, monkeypatch):
    monkeypatch.setattr(mix_ridge, "SHARED_ROWS", most_shared)
    torch.manual_seed(0)
    bank, labels = clouds([2, 3, 6], torch.randn(3, WIDTH))
    every = torch.arange(len(labels))
    rests = torch.stack([every[every != row] for row in every])
    found = heads.create("mix-ridge")(bank, Episodes(rests, labels[rests], every[:, None], 3))
    for row, rest in enumerate(rests):
        expected, _ = oracle([x[rest] for x in bank], labels[rest], [x[[row]] for x in bank], 0.1)
        np.testing.assert_allclose(found[row], expected, atol=1e-4)


@pytest.mark.parametrize("telling", [0, 3, 6])
def test_the_feature_that_tells_the_classes_apart_gets_most_weight(telling):
    torch.manual_seed(0)
    noise = [0.5 if k == telling else 30 for k in range(7)]
    support, labels = clouds([5] * 5, torch.randn(5, WIDTH), noise)
    assert heads.create("mix-ridge").fit(support, labels, 5)["mix"][telling] > 0.5


def test_at_one_shot_the_last_stage_leads_only_where_it_spreads_the_images():
    def last_stages_share(offset):
        torch.manual_seed(0)
        support, labels = clouds([1] * 5, torch.randn(5, 400), offsets=(offset, 0, 0, 0, 0, 0, 0))
        return heads.create("mix-ridge").fit(support, labels, 5)["mix"][:3].sum()

    assert last_stages_share(0) > 0.95
    assert last_stages_share(4) < 0.2


@pytest.mark.parametrize("counts", [[1, 20], [1, 4, 30]], ids=str)
def test_a_class_of_one_image_is_not_swamped(counts):
    torch.manual_seed(0)
    head, centres = heads.create("mix-ridge"), 0.3 * torch.randn(len(counts), 400)
    fitted = head.fit(*clouds(counts, centres), len(counts))
    queries, truth = clouds([50] * len(counts), centres)
    right = (head.score(fitted, queries).argmax(1) == truth).float()
    assert right[truth == 0].mean() > 0.7  # without the offset, it is 0
    assert right[truth > 0].mean() > 0.95


def test_images_that_are_much_alike_score_as_precisely_in_float32():
    torch.manual_seed(0)
    centres = torch.randn(3, 2880)
    (support, labels), (queries, _) = (clouds([4] * 3, centres, offsets=(300,) * 7) for _ in range(2))
    head = heads.create("mix-ridge")
    expected, _ = oracle(support, labels, queries, 0.1)
    np.testing.assert_allclose(head.score(head.fit(support, labels, 3), queries), expected, atol=1e-4)


@pytest.mark.parametrize("constant", [0.0, 1.0])
@pytest.mark.parametrize("dead", range(7))
def test_a_feature_that_never_varies_does_no_harm(dead, constant):
    """As the correlations of a map of one position."""
    torch.manual_seed(0)
    head, centres = heads.create("mix-ridge"), 2 * torch.randn(3, WIDTH)
    (support, labels), (queries, truth) = clouds([1, 2, 3], centres), clouds([5] * 3, centres)
    support[dead], queries[dead] = (constant * centres[0].expand_as(x[dead]) for x in (support, queries))
    assert head.score(head.fit(support, labels, 3), queries).argmax(1).equal(truth)


def gaussian(height, width, sigma):
    down, across = (stats.norm.pdf((np.arange(side) + 0.5) / side, 0.5, sigma) for side in (height, width))
    return np.outer(down, across).ravel()


@pytest.mark.parametrize(("layout", "height", "width"), [("map", 5, 3), ("map", 1, 1), ("tokens", 4, 4)])
@pytest.mark.parametrize("channels", [32, 21])
def test_features_are_numpys_weighted_moments(layout, height, width, channels):
    torch.manual_seed(0)
    patches = (3 + torch.randn(2, height * width, channels)) * torch.logspace(-2, 1, channels)
    patches[..., 4] = 0
    with_token = torch.cat([torch.full((2, 1, channels), 99.0), patches], 1)
    stages = [None, with_token if layout == "tokens" else patches.mT.unflatten(2, (height, width)), None, None]
    means, correlations = (kind("mean", depth=0.5).read(stages) for kind in (CentreMean, Correlations))
    for x, mean, found in zip(patches.double().numpy(), means, correlations, strict=True):
        np.testing.assert_allclose(mean, np.average(x, 0, gaussian(height, width, 0.2)), rtol=1e-5)
        covariance = np.cov(x.T, aweights=gaussian(height, width, 0.25), bias=True)
        scale = np.sqrt(covariance.diagonal() + 0.01 * covariance.diagonal().mean() + 1e-12)
        whole = np.pad(covariance / np.outer(scale, scale), (0, 32 - channels))
        expected = [whole[first + i, first + j] for first in (0, 16) for i, j in combinations(range(16), 2)]
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("name", backbones.BACKBONES)
def test_every_backbone_supplies_seven_different_features(name):
    needs = heads.create("mix-ridge").needs
    features = backbones.freeze(backbones.create(name)).extract(torch.randn(2, 3, 84, 84), needs)
    assert all(x.ndim == 2 and x.isfinite().all() for x in features)
    assert not any(a.shape == b.shape and torch.allclose(a, b) for a, b in combinations(features, 2))


@pytest.mark.parametrize(("model", "size"), [(DEFAULT_MODEL, 112), ("timm/resnet18.a1_in1k", 128)])
def test_it_beats_the_last_layer_on_real_skin_lesions(model, size, real_data, tmp_path):
    rows = [f"{path},{one.name}" for one in sorted(real_data("isic").iterdir()) for path in sorted(one.iterdir())[:15]]
    table = tmp_path / "lesions.csv"
    table.write_text("\n".join(["path,label", *rows]))
    ridge, mixed = fsl_fast.evaluate(model, table, head=["ridge", "mix-ridge"], query=10, episodes=100, image_size=size)
    assert mixed["accuracy"] > ridge["accuracy"] + 4
