import numpy as np
import pytest
import torch
from scipy.stats import beta, chisquare, kstest

from fsl_fast.common.errors import InputError
from fsl_fast.data import check_episodes, draws, open_images, sample_episodes
from python_tests.data.samples import tree

SHAPE = {"way": 3, "shot": 2, "query": 2}


@pytest.fixture
def images(tmp_path):
    return open_images(tree(tmp_path / "set", a=4, b=5, c=9, d=4, e=20))


def parts(tasks):
    episodes = tasks.episodes
    return [episodes.support, episodes.labels, episodes.query, episodes.seeds, tasks.answers, tasks.classes]


def is_uniform(values, count):
    return chisquare(np.bincount(np.ravel(values), minlength=count)).pvalue > 1e-4


def test_an_episode_has_distinct_images_of_distinct_classes(images):
    support, labels, query, seeds, answers, classes = parts(sample_episodes(images, **SHAPE, count=500, seed=0))
    truth = torch.tensor(images.labels)
    assert torch.equal(truth[support], classes.gather(1, labels))
    assert torch.equal(truth[query], classes.gather(1, answers))
    assert {len(set(rows)) for rows in torch.cat([support, query], 1).tolist()} == {12}
    assert {len(set(row)) for row in classes.tolist()} == {3}
    assert (labels == torch.tensor([0, 0, 1, 1, 2, 2])).all() and torch.equal(answers.sort().values, labels)
    assert len(seeds.unique()) == 500 and seeds.min() >= 0


def test_classes_images_and_query_order_are_uniform(images):
    support, _, query, _, answers, classes = parts(sample_episodes(images, **SHAPE, count=6000, seed=1))
    assert all(is_uniform(classes[:, label], 5) for label in range(3))
    assert all(is_uniform(answers[:, place], 3) for place in range(6))
    for rows in support[:, 0], query[:, -1]:
        assert is_uniform(rows[rows >= 22] - 22, 20)


def test_every_ordered_sample_is_as_likely():
    samples = draws.distinct(draws.branch(draws.root(0), np.arange(30_000)), 5, 3)
    kinds, which = np.unique(samples, axis=0, return_inverse=True)
    assert len(kinds) == 5 * 4 * 3 and is_uniform(which, 60)


def test_an_episode_depends_only_on_the_seed_and_its_number(images):
    whole = sample_episodes(images, **SHAPE, count=20, seed=7)
    torch.manual_seed(1)
    later = sample_episodes(images, **SHAPE, count=3, seed=7, start=11)
    assert (len(whole), len(whole[11:14])) == (20, 3)
    assert all(map(torch.equal, parts(whole[11:14]), parts(later)))
    for seed in 8, -7, 2**63 + 7:
        other = sample_episodes(images, **SHAPE, count=20, seed=seed)
        assert not set(other.episodes.seeds.tolist()) & set(whole.episodes.seeds.tolist())
        assert not torch.equal(other.episodes.query, whole.episodes.query)


@pytest.mark.parametrize("imbalance", [0, 1e-3, 2])
def test_unbalanced_queries_meet_the_balanced_support(tmp_path, imbalance):
    images = open_images(tree(tmp_path / "set", a=8, b=9, c=8, d=20))
    balanced = sample_episodes(images, **SHAPE, count=4000, seed=0)
    tasks = sample_episodes(images, **SHAPE, count=4000, seed=0, imbalance=imbalance)
    support, _, query, _, answers, classes = parts(tasks)
    assert torch.equal(support, balanced.episodes.support) and torch.equal(classes, balanced.classes)
    assert torch.equal(torch.tensor(images.labels)[query], classes.gather(1, answers))
    assert {len(set(rows)) for rows in torch.cat([support, query], 1).tolist()} == {12}
    assert is_uniform(answers[:, 0], 3) and is_uniform(query[:, 0][query[:, 0] >= 25] - 25, 20)
    assert (answers == answers[:, :1]).all() == (imbalance == 0)
    later = sample_episodes(images, **SHAPE, count=3, seed=0, start=11, imbalance=imbalance)
    assert all(map(torch.equal, parts(tasks[11:14]), parts(later)))


@pytest.mark.parametrize("alpha", [0.7, 2, 30])
def test_a_share_of_the_queries_is_beta_distributed(tmp_path, alpha):
    images = open_images(tree(tmp_path / "set", a=151, b=151, c=151))
    answers = sample_episodes(images, way=3, shot=1, query=50, count=500, seed=0, imbalance=alpha).answers
    rounding = np.random.default_rng(0).uniform(-0.5, 0.5, 500)
    for label in range(3):
        assert kstest(((answers == label).sum(1).numpy() + rounding) / 150, beta(alpha, 2 * alpha).cdf).pvalue > 1e-3


def test_impossible_imbalance_is_refused(images):
    with pytest.raises(InputError, match="3 x 2 queries, which may be of one class, need 8 images a class"):
        sample_episodes(images, **SHAPE, count=1, seed=0, imbalance=2)
    for imbalance in -1, float("nan"), "single":
        with pytest.raises(InputError, match="imbalance must be a number, 0 or more"):
            sample_episodes(images, **SHAPE, count=1, seed=0, imbalance=imbalance)


def test_draws_are_those_of_splitmix64():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert draws.branch(np.zeros(1, np.uint64), np.arange(3)).tolist() == published


def test_episodes_stay_as_they_are(images):
    """Stored results can be rerun only while a seed keeps its episodes."""
    episodes = sample_episodes(images, **SHAPE, count=1, seed=0).episodes
    assert (episodes.support.tolist(), episodes.query.tolist()) == ([[27, 37, 16, 12, 6, 5]], [[7, 17, 32, 10, 4, 31]])


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((6, 1, 1), "6-way episodes need 6 classes, but set has 5"),
        ((2, 3, 3), r"(?s)need 6 images a class, but 3 of the 5.*`classes`.*a: 4\s+b: 5\s+d: 4"),
        ((1, 1, 1), "at least 2 ways"),
        ((2, 0, 1), "1 shot"),
    ],
)
def test_impossible_episodes_are_refused_with_the_counts(images, shape, message):
    with pytest.raises(InputError, match=message):
        check_episodes(images, *shape)
    with pytest.raises(InputError, match=message):
        sample_episodes(images, **dict(zip(SHAPE, shape, strict=True)), count=1, seed=0)
