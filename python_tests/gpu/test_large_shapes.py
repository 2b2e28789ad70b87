"""Shapes past shared memory, past one tile or block, and past 32-bit offsets."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from fsl_fast import Episodes, ops
from python_tests.ops import plain
from python_tests.ops.calls import CALLS
from python_tests.ops.cases import assert_as_accurate, make_episodes, relative_error, with_gradients

full = partial(pytest.param, marks=pytest.mark.full)


def assert_used_workspace(gpu, request):
    if gpu == "emulated":
        assert any(launch["workspace"] for launch in request.getfixturevalue("emulated").launches)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("shots", "queries", "width"), [([1] * 100, 7, 12), ([50, 37], 170, 2052)])
def test_prototypes(gpu, metric, shots, queries, width):
    bank, episodes = torch.randn(200, width), make_episodes(shots, queries, 1, rows=200)
    upstream = torch.randn(1, queries, len(shots))
    found, rough, truth = (
        with_gradients(partial(op, episodes=episodes, metric=metric), [x], upstream)
        for op, x in [
            (ops.prototype_logits, bank),
            (plain.prototype_logits, bank),
            (plain.prototype_logits, bank.double()),
        ]
    )
    for results in zip(found, rough, truth, strict=True):
        assert_as_accurate(*results)


@pytest.mark.parametrize(
    ("shots", "queries", "branches"), [([2] * 40, 55, 2), full([50] * 5, 75, 40), full([1] * 100, 200, 2)]
)
def test_transduction(gpu, request, shots, queries, branches):
    episodes = make_episodes(shots, queries, 1, rows=300)
    banks, hidden = torch.randn(branches, 300, 24), torch.randn(branches, 300, 16)
    tensors = banks, hidden, 0.1 * torch.randn(16), torch.tensor(-0.5)
    assert_as_accurate(
        ops.transduce(list(banks), list(hidden), *tensors[2:], episodes, 3),
        plain.transduce(*tensors, episodes, 3),
        plain.transduce(*map(torch.Tensor.double, tensors), episodes, 3),
    )
    assert_used_workspace(gpu, request)


@pytest.mark.parametrize("name", ["logistic_logits", "sgd_logits", "sgd_logits-cosine"])
@pytest.mark.parametrize(
    ("shots", "width"), [([2, 1, 2], 2500), full([50] * 5, 300), full([50] * 5, 64), full([1] * 100, 128)]
)
def test_solvers(gpu, request, name, shots, width):
    bank, episodes = torch.randn(300, width) / width**0.5, make_episodes(shots, 5, rows=300)
    found = CALLS[name].run(bank, episodes)
    with ops.backend("reference"):
        assert relative_error(found, CALLS[name].run(bank.double(), episodes)) <= 1e-6
    assert_used_workspace(gpu, request)


@pytest.mark.parametrize(("shots", "positions", "k"), [([1, 2], 70, 3), full([1] * 100, 4, 3), full([2, 2], 40, 70)])
def test_dn4(gpu, shots, positions, k):
    bank, episodes = torch.randn(31, positions, 12), make_episodes(shots, 2, 1)
    truth = plain.dn4_logits(bank.double(), episodes, k)
    assert_as_accurate(ops.dn4_logits(bank, episodes, k), plain.dn4_logits(bank, episodes, k), truth)


@pytest.mark.full
@pytest.mark.parametrize("name", ["prototype_logits", "logistic_logits", "transduce", "dn4_logits"])
def test_rows_past_two_to_the_31_numbers(gpu, name):
    """Each stride fits in 32 bits, and the last row's offset does not."""
    call, rows = CALLS[name], torch.tensor([[2, 1]])
    small, episodes = call.bank(3).half(), Episodes(rows, rows - 1, rows, 2)
    bank = torch.empty(2**31 + 1024, dtype=torch.float16).as_strided(small.shape, [2**30, *small.stride()[1:]])
    assert_close(call.run(bank.copy_(small), episodes), call.run(small, episodes))
