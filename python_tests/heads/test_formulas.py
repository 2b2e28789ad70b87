import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression, Ridge
from torch.testing import assert_close

from fsl_fast import InputError, heads
from python_tests import oracles
from python_tests.heads.cases import WAYS, WIDTH, make_bank, make_episodes, make_head
from python_tests.ops import cases


def one_episode(head, **sizes):
    """Scores, and the episode's own features in float64."""
    bank, episode = make_bank(head, **sizes), make_episodes(1)
    scores = head(bank, episode)[0].double()
    head.double()
    support, queries = ([x[rows[0]].double() for x in bank] for rows in (episode.support, episode.query))
    return scores, support, episode.labels[0], queries


def test_logistic_is_scikit_learns_on_unit_features():
    scores, (support,), labels, (queries,) = one_episode(make_head("logistic", c=3))
    fitted = LogisticRegression(C=3, tol=1e-10, max_iter=1000).fit(F.normalize(support).numpy(), labels.numpy())
    assert_close(scores.softmax(1).numpy(), fitted.predict_proba(F.normalize(queries).numpy()), rtol=0, atol=1e-5)


def test_ridge_is_scikit_learns_on_unit_features():
    scores, (support,), labels, (queries,) = one_episode(make_head("ridge", penalty=0.3))
    fitted = Ridge(0.3).fit(F.normalize(support).numpy(), F.one_hot(labels).numpy())
    assert_close(scores.numpy(), fitted.predict(F.normalize(queries).numpy()), rtol=0, atol=1e-5)


def test_mct_is_eleven_passes_over_the_maps():
    head = make_head("mct")
    head.scale.out.bias.fill_(-1.5)  # short lengths, so that the passes move the belief
    scores, support, labels, queries = one_episode(head, side=6)
    assert_close(scores.exp(), oracles.mct_belief(head.scale, support, labels, queries, 11), rtol=0, atol=1e-5)
    assert (scores.exp() - oracles.mct_belief(head.scale, support, labels, queries, 1)).abs().max() > 0.01


def test_mcts_length_scale_has_the_published_size():
    assert sum(parameter.numel() for parameter in heads.create("mct", channels=512).parameters()) == 4628


def test_mct_without_a_learned_scale_uses_the_given_length():
    scores, support, labels, queries = one_episode(make_head("mct", channels=None, scale=0.5, passes=1))
    pairs = zip(support, queries, strict=True)
    votes = [(-oracles.mct_distances(q, oracles.class_means(s, labels), 0.5, 0.5)).softmax(1) for s, q in pairs]
    assert_close(scores.exp(), torch.stack(votes).mean(0), rtol=0, atol=1e-5)


@pytest.mark.parametrize("confidence", ["shared", "per-view"])
def test_mct_over_views(confidence):
    head, episode = make_head("mct", confidence=confidence), make_episodes(1)
    head.scale.out.bias.fill_(-1.5)
    views = [make_bank(head, side=6), make_bank(head, side=6)]
    beliefs = [
        oracles.mct_belief(
            head.scale,
            [x[episode.support[0]] for x in bank],
            episode.labels[0],
            [x[episode.query[0]] for x in bank],
            11,
        )
        for bank in ([views[0] + views[1]] if confidence == "shared" else views)
    ]
    assert_close(head.over_views(views, episode)[0].exp(), torch.stack(beliefs).mean(0), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["mct", "dn4"])
@pytest.mark.parametrize("side", [1, 2, 9])
def test_maps_of_any_side(name, side):
    head = make_head(name)
    scores = head(make_bank(head, side), make_episodes())
    assert scores.shape == (3, 7, WAYS)
    assert scores.isfinite().all()


def test_can_without_its_matrix_of_cosines():
    head = make_head("can")
    scores, (support,), labels, (queries,) = one_episode(head)
    prototypes = oracles.class_means(support, labels).flatten(1, 2)
    p, f = oracles.can_attended(head.kernel, prototypes[None], queries.flatten(1, 2)[None])
    assert_close(scores, 7 * F.cosine_similarity(p.mean(3), f.mean(3), dim=-1)[0], rtol=0, atol=1e-4)


def test_meta_linear_is_plain_gradient_descent():
    head = make_head("meta-linear", ways=WAYS)
    scores, (support,), labels, (queries,) = one_episode(head)
    seen = list(dict.fromkeys(labels.tolist()))
    in_order = torch.tensor([seen.index(label) for label in labels])
    layer = head.start.requires_grad_()
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5)
    for _ in range(10):
        optimizer.zero_grad()
        F.cross_entropy(layer(support), in_order).backward()
        optimizer.step()
    assert_close(scores[:, seen], layer(queries), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "shape", "ways", "message"),
    [
        ("can", (5, 5, 6), 5, "'can' was learned on 3x3 maps"),
        ("meta-linear", (64,), 5, "learned on 19 features"),
        ("meta-linear", (WIDTH,), 6, "learned for 5 classes"),
    ],
)
def test_learned_parts_refuse_other_sizes(name, shape, ways, message):
    with pytest.raises(InputError, match=message):
        make_head(name).check([shape], ways)


@pytest.mark.native
@pytest.mark.parametrize("name", ["tim", "alpha-tim", "simpleshot", "bd-cspn", "laplacianshot", "frn"])
@torch.no_grad()
def test_kernels_give_what_plain_pytorch_does_in_float64(name):
    torch.manual_seed(0)
    head, episodes = heads.create(name), cases.make_episodes([4] * 7, 37, count=3, rows=300)
    bank = torch.randn(300, *([2, 3] if name == "frn" else []), 83).relu()
    torch.testing.assert_close(head([bank], episodes).double(), head([bank.double()], episodes), atol=2e-4, rtol=0)
