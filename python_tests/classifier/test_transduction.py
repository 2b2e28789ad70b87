"""`predict --transductive` on a user's images."""

import numpy as np
import pytest
import torch

import fsl_fast
from fsl_fast import Episodes, FewShotClassifier, InputError, heads
from python_tests.classifier.classifier_cases import copy_some, listed, untrained


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return untrained(tmp_path_factory.mktemp("model") / "model", pools=3)


@pytest.mark.parametrize(
    "head", ["tim", "alpha-tim:steps=20", "pt-map", "bd-cspn", "laplacianshot", "mct", "rdc", "ldp:rounds=7"]
)
def test_a_head_that_assumes_balance_needs_it_declared(head, model, stripes, tmp_path):
    folder = copy_some(stripes / "test", tmp_path / "images", each=2)
    fsl_fast.fit(folder, tmp_path / "fitted", model=model, head=head)
    with pytest.raises(InputError, match="Add `balanced=True` if they do"):
        fsl_fast.predict(tmp_path / "fitted", folder, tmp_path / "labels.csv", transductive=True)
    assert not (tmp_path / "labels.csv").exists()
    alone = fsl_fast.predict(tmp_path / "fitted", stripes / "test")
    together = fsl_fast.predict(tmp_path / "fitted", stripes / "test", transductive=True, balanced=True)
    assert np.abs(together.probabilities - alone.probabilities).max() > 1e-3


def test_rdc_takes_two_sparse_support_images_and_one_query():
    torch.manual_seed(0)
    vectors, rows = (torch.randn(30, 576) - 1).relu(), torch.arange(30).view(10, 3)
    vectors[2::3] += vectors[1::3]
    scores = heads.create("rdc")([vectors], Episodes(rows[:, :2], torch.arange(2).repeat(10, 1), rows[:, 2:], 2))
    assert (scores.argmax(2) == 1).all()


def test_the_default_head_needs_no_declaration(model, stripes):
    classifier = FewShotClassifier(model, head="mix-ridge:penalty=2").fit(*listed(stripes / "test", [0]))
    paths = listed(stripes / "test", range(1, 12))[0]
    alone = classifier.predict_proba(paths)
    classifier.set_params(transductive=True)
    assert np.abs(classifier.predict_proba(paths) - alone).max() > 0.01
    np.testing.assert_allclose(classifier.predict_proba(paths[0]), alone[:1], atol=1e-4)
