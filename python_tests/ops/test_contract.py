"""What every op that scores episodes promises, on its kernel and on its reference."""

from inspect import getmodule

import pytest
import torch
from torch.testing import assert_close

from fsl_fast import Episodes, ops
from fsl_fast.ops import episodes as chunking
from python_tests.ops.calls import over_calls
from python_tests.ops.cases import ROWS, make_episodes, with_gradients

pytestmark = pytest.mark.usefixtures("each_backend")


@pytest.fixture
def episodes():
    return make_episodes([3, 1, 2], 40, count=5)


def changed(episodes, **parts):
    names = "support", "labels", "query", "ways", "seeds"
    return Episodes(**{**{name: getattr(episodes, name) for name in names}, **parts})


@over_calls()
def test_episodes_do_not_affect_each_other(call, episodes, monkeypatch):
    bank = call.bank()
    together = call.run(bank, episodes)
    assert_close(torch.cat([call.run(bank, episodes[e : e + 1]) for e in range(len(episodes))]), together)
    monkeypatch.setattr(chunking, "CHUNK_NUMBERS", 1)
    monkeypatch.setattr(getmodule(ops.dn4_logits), "CHUNK_NUMBERS", 1)
    assert_close(call.run(bank, episodes), together)


@over_calls()
def test_scores_permute_with_queries_and_classes(call, episodes):
    bank, order, renaming = call.bank(), torch.randperm(40), torch.tensor([2, 0, 1])
    permuted = changed(episodes, query=episodes.query[:, order], labels=renaming[episodes.labels])
    assert_close(call.run(bank, permuted)[..., renaming], call.run(bank, episodes)[:, order])


@over_calls(lambda call: call.inductive)
def test_a_query_scores_the_same_alone(call, episodes):
    bank = call.bank()
    assert_close(call.run(bank, changed(episodes, query=episodes.query[:, 7:8])), call.run(bank, episodes)[:, 7:8])


@over_calls()
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("row", [0, 1, 4], ids=["first support", "other support", "query"])
def test_nan_in_gives_nan_out_in_that_episode_alone(call, row, poison):
    rows = torch.arange(12).view(2, 6)
    episodes, bank = Episodes(rows[:, :4], rows[:, :4] % 2, rows[:, 4:], 2), call.bank()
    clean = call.run(bank, episodes)
    bank[row].view(-1)[-1] = poison
    scores = call.run(bank, episodes)
    spoilt = scores[0, 0] if row == 4 else scores[0, :, row]
    assert (spoilt.isnan() if poison is torch.nan else ~spoilt.isfinite()).all()
    assert_close(scores[1], clean[1])


@over_calls()
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_scored_in_float32(call, episodes, dtype):
    bank = call.bank().to(dtype)
    with ops.backend("reference"):
        wanted = call.run(bank, episodes)
    found = call.run(bank, episodes)
    assert found.dtype == torch.float32
    assert_close(found, wanted)


@over_calls()
def test_one_row_repeated_by_a_zero_stride(call, episodes):
    bank = call.bank(1).expand(ROWS, *call.row_shape)
    assert_close(call.run(bank, episodes), call.run(bank.contiguous(), episodes))


@over_calls()
@pytest.mark.parametrize(("count", "queries"), [(0, 3), (2, 0)])
def test_nothing_to_score(call, count, queries):
    assert call.run(call.bank(), make_episodes([2, 1], queries)[:count]).shape == (count, queries, 2)


@pytest.mark.parametrize("name", ["prototype_logits", "logistic_logits", "ridge_logits"])
def test_one_feature(name):
    bank, rows = torch.tensor([[-2.0], [3.0], [-1.0], [2.0]]), torch.tensor([[0, 1]])
    assert getattr(ops, name)(bank, Episodes(rows, rows, rows + 2, 2)).argmax(-1).tolist() == [[0, 1]]


@over_calls(lambda call: call.differentiable)
def test_scores_may_be_changed_in_place(call, episodes):
    bank, upstream = call.bank(), torch.randn(5, 40, 3)
    in_place = with_gradients(lambda x: call.run(x, episodes).mul_(2), [bank], upstream)
    assert_close(in_place, with_gradients(lambda x: call.run(x, episodes) * 2, [bank], upstream))
