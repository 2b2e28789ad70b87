"""What every head in the registry must do."""

from functools import partial
from unittest import mock

import pytest
import torch

import fsl_fast
from fsl_fast import Episodes, heads, ops
from python_tests import oracles
from python_tests.heads.alone import ALONE
from python_tests.heads.cases import WAYS, make_bank, make_episodes, make_head

assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


@pytest.fixture(params=heads.HEADS)
def case(request):
    head = make_head(request.param)
    with ops.backend("native"):
        yield head, make_bank(head), make_episodes()


def changed(episodes, **changes):
    fields = {name: getattr(episodes, name) for name in ("support", "labels", "query", "ways", "seeds")}
    return Episodes(**{**fields, **changes})


def test_all_episodes_at_once_equal_fit_then_score(case):
    head, bank, episodes = case
    expected = ALONE[head.name](head, bank, episodes) if head.transductive else head(bank, episodes)
    for e, scores in enumerate(expected):
        fitted = head.fit([x[episodes.support[e]] for x in bank], episodes.labels[e], WAYS, int(episodes.seeds[e]))
        assert all(isinstance(tensor, torch.Tensor) for tensor in fitted.values())
        assert_close(head.score(fitted, [x[episodes.query[e]] for x in bank]), scores)


def test_scores_permute_with_queries(case):
    head, bank, episodes = case
    order = torch.randperm(episodes.query.shape[1])
    assert_close(head(bank, changed(episodes, query=episodes.query[:, order])), head(bank, episodes)[:, order])


def test_scores_permute_with_classes(case):
    head, bank, episodes = case
    renamed = torch.tensor([2, 0, 3, 1])
    # An adapter's classifier has its columns by class already.
    kinds = [feature.kind for feature in head.needs]
    other = [x[:, renamed.argsort()] if kind == "logits" else x for x, kind in zip(bank, kinds, strict=True)]
    assert_close(head(other, changed(episodes, labels=renamed[episodes.labels]))[..., renamed], head(bank, episodes))


def test_only_a_transductive_head_sees_other_queries(case):
    head, bank, episodes = case
    alone, among = head(bank, changed(episodes, query=episodes.query[:, :1])), head(bank, episodes)[:, :1]
    assert alone.isfinite().all()
    assert torch.allclose(alone, among, rtol=1e-4, atol=1e-4) != head.transductive


def test_episodes_leak_nothing(case):
    head, bank, episodes = case
    together = head(bank, episodes)
    unused = torch.ones(len(bank[0]), dtype=torch.bool)
    unused[episodes.support[1]] = unused[episodes.query[1]] = False
    for x in bank:
        x[unused] = torch.nan
    assert_close(head(bank, episodes[1:2]), together[1:2])


def test_identical_images_give_finite_scores(case):
    head, bank, episodes = case
    for same in [x[:1].expand_as(x).contiguous() for x in bank], [torch.zeros_like(x) for x in bank]:
        assert head(same, episodes).isfinite().all()


def test_a_repeated_view_changes_nothing(case):
    head, bank, episodes = case
    assert_close(head.over_views([bank, bank], episodes).softmax(-1), head(bank, episodes).softmax(-1))


def test_fit_and_score_alone_make_a_head():
    class NearestMean(heads.Head):
        def fit(self, support, labels, ways, seed=0):
            return {"means": oracles.class_means(support[0], labels), "seed": torch.tensor(seed)}

        def score(self, fitted, queries):
            return fitted["seed"] - torch.cdist(queries[0], fitted["means"]).square()

    bank, episodes = make_bank(NearestMean()), make_episodes()
    expected = episodes.seeds[:, None, None] + ops.prototype_logits(bank[0], episodes)
    assert_close(NearestMean().over_views([bank], episodes), expected.log_softmax(-1))
    assert_close(NearestMean()(bank, episodes), expected)


def test_fit_and_score_alone_serve_eval_views_fit_and_export(small_run, stripes, tmp_path):
    class NearestMean(heads.Head):
        def fit(self, support, labels, ways, seed=0):
            return {"means": oracles.class_means(support[0], labels)}

        def score(self, fitted, queries):
            return -(queries[0][:, None] - fitted["means"]).square().sum(-1)

    with mock.patch.dict(heads.HEADS, own=NearestMean):
        for views in "none", "S,SH":
            sizes = {"way": 3, "shot": 2, "query": 3, "episodes": 4, "views": views, "device": "cpu"}
            own, built_in = fsl_fast.evaluate(small_run, stripes / "test", head=["own", "prototype"], **sizes)
            assert own["per_episode"] == built_in["per_episode"]
        file, graph = tmp_path / "own.safetensors", tmp_path / "own.onnx"
        fsl_fast.fit(stripes / "test", file, model=small_run, head="own", device="cpu")
        fsl_fast.export(file, graph)
        exported, fitted = (fsl_fast.predict(source, stripes / "val") for source in (graph, file))
    assert_close(exported.probabilities, fitted.probabilities)


@pytest.mark.parametrize(
    ("name", "options", "digest"),
    [
        ("mix-ridge", {}, "200ed136a315dbb7"),
        ("tpn", {}, "c3795f288ab19571"),
        ("ldp", {}, "0d0727894f4b02fe"),
        ("ldp", {"rounds": 7}, "9512734ffeb60ec5"),
        ("ldp", {"rounds": 7, "one_shot": "rows"}, "853e534f2dacea4e"),
    ],
)
def test_a_head_keeps_the_digest_that_stored_results_know_it_by(name, options, digest):
    """`tpn` and `ldp` leave newer options out of `describe`, from which `Part.digest` must therefore be made."""
    assert heads.create(name, **options).digest().startswith(digest)
