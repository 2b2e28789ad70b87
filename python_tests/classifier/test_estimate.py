"""The estimate and the calibration, on features whose truth is known."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import balanced_accuracy_score, confusion_matrix

from fsl_fast import heads
from fsl_fast.classifier import calibration, fitting, held_out
from fsl_fast.classifier.decision import Decision
from fsl_fast.classifier.estimate import estimate, interval
from fsl_fast.classifier.file import Examples, kept_features
from fsl_fast.classifier.near_copies import spectrum
from fsl_fast.features.embedding import Extractor
from fsl_fast.model import Model
from python_tests.heads.cases import make_bank, make_head

WIDTH = 40


def clouds(head, counts, centres):
    """Gaussian classes, alike in every feature but for the noise."""
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return [1 + centres[labels] + torch.randn(len(labels), WIDTH) for _ in kept_features(head)], labels


def arrange(features, labels):
    ids = [f"{row:04}" for row in range(len(labels))]
    return fitting.arrange(labels.tolist(), ids, ids, features, torch.zeros(len(labels), 0))


def fit(head, features, labels):
    return fitting.fit_head(Extractor(Model(None, None, head)), arrange(features, labels), {"seed": 0})


def draws(head, counts, separation, count):
    """Each classifier, with its probabilities and novelty on new images, and their labels."""
    torch.manual_seed(0)
    for _ in range(count):
        centres = separation * torch.linalg.qr(torch.randn(WIDTH, len(counts))).Q.T
        classifier = fit(head, *clouds(head, counts, centres))
        queries, truth = clouds(head, [100] * len(counts), centres)
        yield classifier, *Decision(classifier)(queries), truth


@pytest.mark.parametrize(("right", "trials"), [(0, 10), (7, 10), (25, 25), (61, 94)])
def test_the_interval_is_clopper_and_pearsons(right, trials):
    assert interval(right / trials, trials) == pytest.approx(stats.binomtest(right, trials).proportion_ci())


def test_accuracy_and_confusions_are_scikit_learns():
    torch.manual_seed(0)
    labels, logits = torch.tensor([0] * 3 + [1] * 12 + [2] * 5), torch.randn(20, 3)
    found = estimate(arrange([torch.eye(20)], labels), torch.arange(20), logits, "")
    assert found.accuracy == pytest.approx(balanced_accuracy_score(labels, logits.argmax(1)))
    assert found.confusion == confusion_matrix(labels, logits.argmax(1)).tolist()


@pytest.mark.parametrize("name", ["mix-ridge", "logistic", "mct"])
@pytest.mark.parametrize("most", [256, 8])
def test_a_held_out_score_is_that_of_a_fit_without_the_image(name, most, monkeypatch):
    monkeypatch.setattr(held_out, "MOST_LEFT_OUT_SINGLY", most)
    monkeypatch.setattr(held_out, "FOLDS_BEYOND", 4)
    head, labels = make_head(name), torch.tensor([0, 0, 0, 0, 1, 2, 2, 3, 3, 3])
    features = [x[:10] for x in make_bank(head)]
    held = held_out.hold_out(head, Examples(features, torch.arange(10), labels, torch.arange(10)), 0)
    folds = [[0, 5, 9], [1, 6], [2, 7], [3, 8]] if most == 8 else [[row] for row in range(10) if row != 4]
    assert held.rows.tolist() == [row for fold in folds for row in fold]
    expected = []
    for fold in folds:
        rest = [row for row in range(10) if row not in fold]
        expected.append(head.score(head.fit([x[rest] for x in features], labels[rest], 4), [x[fold] for x in features]))
    torch.testing.assert_close(held.scores, torch.cat(expected), atol=1e-3, rtol=0)


def test_labels_that_mean_nothing_are_not_learned_by_the_estimate():
    runs = draws(heads.create("mix-ridge"), [5] * 5, 0, 30)
    assert np.mean([classifier.estimate.accuracy for classifier, *_ in runs]) < 0.25


@pytest.mark.parametrize(("counts", "separation"), [([2] * 5, 4), ([5] * 5, 2), ([5] * 5, 4), ([3, 5, 20], 3)])
def test_the_interval_covers_and_probabilities_and_flags_are_calibrated(counts, separation):
    covered, gaps, alarms = [], [], []
    for classifier, probabilities, novelty, truth in draws(heads.create("ridge"), counts, separation, 200):
        accuracy = (probabilities.argmax(1) == truth).float().mean()
        covered.append(classifier.estimate.low <= accuracy <= classifier.estimate.high)
        gaps.append(probabilities.amax(1).mean() - accuracy)
        alarms.append((novelty > 1).float().mean())
    assert np.mean(covered) >= 0.9
    assert abs(np.mean(gaps)) < 0.1
    assert np.mean(alarms) < 2 * calibration.FALSE_ALARMS


@pytest.mark.parametrize("name", ["mix-ridge", "ridge", "logistic", "prototype"])
@pytest.mark.parametrize(("fewest", "separation"), [(3, 2), (1, 6)])
def test_larger_classes_are_not_favoured(name, fewest, separation):
    """A single image gets its share only where it can tell its class from the others."""
    runs = draws(heads.create(name), [fewest, 8, 30], separation, 30)
    shares = sum(probabilities.argmax(1).bincount(minlength=3) for _, probabilities, *_ in runs) / (30 * 300)
    assert (shares - 1 / 3).abs().max() < 0.1


def test_the_inverse_temperature_that_made_the_labels_is_recovered():
    torch.manual_seed(0)
    scores = 0.01 * torch.randn(20_000, 4)
    labels = (150 * scores).softmax(1).multinomial(1)[:, 0]
    assert calibration.fit_inverse_temperature(scores, labels) == pytest.approx(150, rel=0.03)


def test_a_few_right_answers_give_no_certainty():
    scores, labels = torch.eye(2).repeat(2, 1), torch.arange(2).repeat(2)
    assert (calibration.fit_inverse_temperature(scores, labels) * scores).softmax(1).max() == pytest.approx(
        4.25 / 4.5, abs=1e-3
    )


def test_a_near_copy_in_the_support_does_not_widen_what_counts_as_familiar():
    torch.manual_seed(0)
    head, labels = heads.create("ridge"), torch.arange(5).repeat_interleave(5)
    support = torch.randn(25, 64) + 1
    clean = fit(head, [support], labels)
    copied = fit(head, [torch.cat([support, support[:1] + 0.01])], torch.cat([labels, labels[:1]]))
    assert copied.calibration.novelty_thresholds == pytest.approx(clean.calibration.novelty_thresholds, rel=0.1)


@pytest.mark.parametrize("name", ["mix-ridge", "mct"])
def test_a_group_of_near_copies_is_fitted_as_its_mean_and_held_out_as_one_of_its_images(name):
    head, labels = make_head(name), torch.arange(3).repeat_interleave(4)
    firsts = [x[:12] for x in make_bank(head)]
    seconds = [x + 0.2 * torch.randn_like(x) for x in firsts]
    ids = [f"{row:02}{copy}" for copy in "ab" for row in range(12)]
    both = [torch.cat(pair) for pair in zip(firsts, seconds, strict=True)]
    support = fitting.arrange(labels.tolist() * 2, ids, ids, both, spectrum(torch.rand(12, 3, 64, 64)).repeat(2, 1))
    assert support.groups.tolist() == [row for row in range(12) for _ in "ab"]
    held = held_out.hold_out(head, support.examples, 0)
    for row in range(12):
        rest = [other for other in range(12) if other != row]
        fitted = head.fit([(a + b)[rest] / 2 for a, b in zip(firsts, seconds, strict=True)], labels[rest], 3)
        torch.testing.assert_close(
            held.scores[[row]], head.score(fitted, [x[[row]] for x in firsts]), atol=1e-3, rtol=0
        )


def test_a_large_class_does_not_make_the_small_ones_unfamiliar():
    """Its images are alike, as the good parts of a production line are, and the faults of the others are not."""
    torch.manual_seed(0)
    head, alarms = heads.create("prototype"), []
    for _ in range(20):
        centres, spreads = 3 + torch.randn(3, WIDTH), torch.tensor([0.7, 1, 1])[:, None]
        labels, truth = (torch.arange(3).repeat_interleave(torch.tensor(n)) for n in ([150, 3, 3], [100] * 3))
        support, queries = (centres[y] + spreads[y] * torch.randn(len(y), WIDTH) for y in (labels, truth))
        alarms.append((Decision(fit(head, [support], labels))([queries])[1] > 1).view(3, 100).float().mean(1))
    assert torch.stack(alarms).mean(0).max() < 2 * calibration.FALSE_ALARMS


def test_a_class_of_one_image_does_not_vouch_for_strangers():
    torch.manual_seed(0)
    head, centres = heads.create("prototype"), 2 + 2 * torch.randn(24, WIDTH)
    decide = Decision(fit(head, *clouds(head, [20, 20, 20, 1], centres)))
    queries, truth = clouds(head, [50] * 24, centres)
    flagged = (decide(queries)[1] > 1).float()
    assert flagged[truth == 3].mean() < 0.1
    assert flagged[truth > 3].mean() > 0.9


@pytest.mark.parametrize("separation", [1, 1.5, 2, 3])
def test_sound_labels_are_seldom_doubted_however_hard_the_classes(separation):
    runs = draws(heads.create("ridge"), [20] * 5, separation, 20)
    assert np.mean([len(classifier.estimate.suspects) / 100 for classifier, *_ in runs]) < 0.025


def test_a_wrong_label_is_found_among_classes_that_are_clear():
    torch.manual_seed(0)
    head = heads.create("ridge")
    for _ in range(10):
        features, labels = clouds(head, [5] * 5, 2 * torch.randn(5, WIDTH))
        labels[4] = 1
        assert [(one.path, one.predicted) for one in fit(head, features, labels).estimate.suspects] == [("0004", 0)]
