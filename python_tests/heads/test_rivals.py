"""The heads that easyfsl lacks, against their formulas, written the slow and literal way."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import NearestCentroid
from torch.testing import assert_close

from fsl_fast import Episodes, InputError, heads
from fsl_fast.heads import rdc
from python_tests import oracles
from python_tests.heads.cases import CHANNELS, WAYS, make_bank, make_episodes, make_head


def assert_each_episode(head, formula, bank=None, queries=28, atol=1e-6):
    head, episodes = head.double(), make_episodes(2, queries)
    x = (bank or make_bank(head))[0].double()
    for e, scores in enumerate(head([x], episodes)):
        expected = formula(x[episodes.support[e]], episodes.labels[e], x[episodes.query[e]])
        assert_close(scores, torch.as_tensor(expected), rtol=0, atol=atol)


@pytest.mark.parametrize("side", [1, 3])  # fewer descriptors than channels, and more
def test_frn_is_the_error_of_ridge_regression(side):
    def formula(support, labels, queries):
        wanted, errors = F.normalize(queries, dim=-1).flatten(0, 2), []
        for label in range(WAYS):
            pool = F.normalize(support[labels == label], dim=-1).flatten(0, 2)
            ridge = Ridge(alpha=0.4 * len(pool) / CHANNELS, fit_intercept=False).fit(pool.T, wanted.T)
            errors.append((torch.tensor(ridge.predict(pool.T)).T - wanted).square().sum(1).view(len(queries), -1))
        return -torch.stack(errors, 2).mean(1)

    head = make_head("frn", penalty=0.4)
    assert_each_episode(head, formula, make_bank(head, side))


def test_simpleshot_by_distance_is_the_nearest_centroid():
    head, episodes = make_head("simpleshot", metric="euclidean"), make_episodes(1, 28)
    (x,) = make_bank(head)
    points = F.normalize(x - x[episodes.support[0]].mean(0))
    oracle = NearestCentroid().fit(points[episodes.support[0]], episodes.labels[0])
    assert head([x], episodes)[0].argmax(1).tolist() == oracle.predict(points[episodes.query[0]]).tolist()


@pytest.mark.parametrize("alpha", [None, 1, 5])
def test_alpha_tim_descends_its_loss(alpha):
    order = alpha or 2 + 1.25 * (9 / WAYS - 1)

    def entropy(p):
        return -(p * p.log()).sum(-1) if order == 1 else (1 - (p**order).sum(-1)) / (order - 1)

    def formula(support, labels, queries):
        support, queries = F.normalize(support), F.normalize(queries)
        weights = oracles.class_means(support, labels).requires_grad_()
        optimizer = torch.optim.Adam([weights], 0.003)

        def logits(x):
            return -15 / 2 * ((x[:, None] - weights).square().sum(-1) - 1)

        for _ in range(30):
            p = logits(queries).softmax(1)
            optimizer.zero_grad()
            (F.cross_entropy(logits(support), labels) - entropy(p.mean(0)) + entropy(p).mean()).backward()
            optimizer.step()
        return logits(queries).detach()

    assert_each_episode(make_head("alpha-tim", alpha=alpha, steps=30, lr=0.003), formula)


@pytest.mark.parametrize("learned", [True, False])
def test_tpn_is_the_limit_of_propagation(learned):
    head = make_head("tpn", alpha=0.9) if learned else heads.create("tpn", alpha=0.9)

    def formula(support, labels, queries):
        maps = torch.cat([support, queries])
        e = F.normalize(maps.mean((1, 2))) / (0.25 * head.scale(maps.permute(0, 3, 1, 2)) if learned else 0.25)
        w = (-(e[:, None] - e).square().sum(2) / 2).exp()
        kept = w >= w.sort(descending=True).values[:, 19:20]
        w = w * (kept | kept.T)
        s = torch.diag(w.sum(1) ** -0.5) @ w @ torch.diag(w.sum(1) ** -0.5)
        f = y = torch.cat([F.one_hot(labels), torch.full((len(queries), WAYS), 1 / WAYS)]).double()
        for _ in range(300):
            f = 0.9 * s @ f + y
        return f[len(support) :]

    assert_each_episode(head, formula)


def test_tpn_with_the_episodes_statistics_is_the_network_in_training_mode():
    head, episodes = make_head("tpn", statistics="query"), make_episodes(2, 12)
    head.scale[-1].weight.mul_(30)  # so that the factor matters, as it does once trained
    running = make_head("tpn")
    running.load_state_dict(head.state_dict())
    bank, digest = make_bank(head), head.digest()
    expected = torch.cat([copy.deepcopy(running).train()(bank, episodes[e : e + 1]) for e in range(2)])
    assert_close(head(bank, episodes), expected)
    assert (running(bank, episodes) - expected).abs().max() > 0.01
    assert head.digest() == digest != running.digest()


def test_tpn_has_the_published_layers_on_a_resnet10():
    shapes = [tuple(layer.weight.shape) for layer in heads.create("tpn", channels=8, side=7).scale[-3::2]]
    assert shapes == [(18, 9), (1, 18)]


@pytest.mark.parametrize("rounds", [0, 3])
def test_ldp_is_scikit_learns_regression_refitted(rounds):
    def formula(support, labels, queries):
        support, queries, labels = support.sqrt().numpy(), queries.sqrt().numpy(), labels.numpy()
        model = LogisticRegression(tol=1e-12, max_iter=1000).fit(support, labels)
        for _ in range(rounds):
            p = model.predict_proba(queries)
            ranked = np.argsort(-p.max(1))
            chosen = np.concatenate([ranked[p[ranked].argmax(1) == label][:4] for label in range(WAYS)])
            model.fit(np.concatenate([support, queries[chosen]]), np.concatenate([labels, p[chosen].argmax(1)]))
        return model.decision_function(queries)

    head = make_head("ldp", rounds=rounds, keep=4)
    assert_each_episode(head, formula, [make_bank(head)[0].relu()], atol=1e-4)
    assert head.transductive == (rounds > 0)


@pytest.mark.parametrize("one_shot", ["means", "rows"])
def test_ldp_with_one_image_a_class_refits_on_class_means(one_shot):
    head = make_head("ldp", rounds=3, keep=4, **({} if one_shot == "means" else {"one_shot": one_shot}))
    features, classes = make_bank(head)[0].relu().double(), np.arange(WAYS)
    support, queries = np.split(features.sqrt().numpy(), [WAYS])
    model = LogisticRegression(tol=1e-12, max_iter=1000).fit(support, classes)
    for _ in range(3):
        p = model.predict_proba(queries)
        ranked = np.argsort(-p.max(1))
        members = [np.vstack([support[c], queries[ranked[p[ranked].argmax(1) == c][:4]]]) for c in classes]
        if one_shot == "means":
            model.fit([rows.mean(0) for rows in members], classes)
        else:
            model.fit(np.vstack(members), classes.repeat([len(rows) for rows in members]))
    known, unknown = torch.arange(len(features))[None].tensor_split([WAYS], 1)
    scores = head([features], Episodes(known, known, unknown, WAYS))[0]
    assert_close(scores, torch.tensor(model.decision_function(queries)), rtol=0, atol=1e-4)


def test_stored_results_are_found_by_the_formula_that_made_them_and_by_no_other():
    def released(**options):
        return {"name": "ldp", "options": {"c": 1.0, "rounds": 0, "keep": 10, **options}}

    assert heads.create("ldp").describe() == released()
    assert heads.create("ldp", rounds=7, one_shot="rows").describe() == released(rounds=7)
    assert heads.create("ldp", rounds=7).describe() != released(rounds=7)
    assert list(heads.create("tpn").describe()["options"]) == ["neighbours", "alpha", "channels", "side", "sigma"]


def reranked(x):
    n, d = len(x), np.linalg.norm(x[:, None] - x, axis=2)
    ranks = d.argsort(1)

    def reciprocal(i, k):
        return {j for j in ranks[i, : k + 1] if i in ranks[j, : k + 1]}

    v = np.zeros((n, n))
    for i in range(n):
        own = reciprocal(i, 10)
        others = [reciprocal(j, 5) for j in own]
        members = list(own.union(*(other for other in others if 3 * len(other & own) > 2 * len(other))))
        v[i, members] = np.exp(-d[i, members]) / np.exp(-d[i, members]).sum()
    v = v[ranks[:, :8]].mean(1)
    return (d + 1 - np.minimum(v[:, None], v).sum(2) / np.maximum(v[:, None], v).sum(2)) / 2


def test_rdc_reranks_in_both_spaces():
    def formula(support, labels, queries):
        x = F.normalize(torch.cat([support, queries])).numpy()
        y = x @ np.linalg.svd(np.tanh(x.T @ x))[0][:, :6]
        distances = (reranked(x) + reranked(y / np.linalg.norm(y, axis=1, keepdims=True))) / 2
        return -oracles.class_means(torch.tensor(distances[: len(support), len(support) :]), labels).T

    assert_each_episode(make_head("rdc", dimensions=6), formula)


@pytest.mark.parametrize(("name", "shape"), [("matching", (5,)), ("relation", (9, 9, 6)), ("tpn", (9, 9, 6))])
def test_a_learned_part_refuses_another_size(name, shape):
    with pytest.raises(InputError, match="use the `image_size` that the model was trained at"):
        make_head(name).check([shape], WAYS)


@pytest.mark.parametrize("signed", [False, True])
def test_rdcs_iteration_finds_the_subspace_of_the_whole_decomposition(signed):
    torch.manual_seed(0)
    points = torch.randn(60, 9) @ torch.randn(9, 200) + torch.randn(60, 200)
    points = torch.nn.functional.normalize(points if signed else points.relu())
    found, values = rdc._iterated(points, 24), torch.linalg.eigh((points.double().T @ points.double()).tanh())
    wanted = values.eigenvectors[:, -24:]
    torch.testing.assert_close((found @ found.T).double(), wanted @ wanted.T, atol=1e-4, rtol=0)
    assert rdc._iterated(points[:1].expand(60, -1), 24) is None
