"""Bad input raises, both from the ops and from the operators beneath them, which trust nothing."""

import pytest
import torch

from fsl_fast import InputError, ops
from fsl_fast.ops import native
from python_tests.ops.calls import layer, over_calls
from python_tests.ops.cases import ROWS, make_episodes

BANK, HIDDEN, ZERO = torch.ones(ROWS, 6), torch.ones(ROWS, 2), torch.zeros(())


@pytest.fixture
def episodes():
    return make_episodes([2, 1], 3)


@over_calls()
def test_bank_must_suit_the_episodes(call, episodes, each_backend):
    with pytest.raises(InputError, match=f"use row {episodes.largest_row}"):
        call.run(call.bank(episodes.largest_row), episodes)
    with pytest.raises(InputError, match="must be floating point"):
        call.run(call.bank().unsqueeze(-1), episodes)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda e: ops.prototype_logits(BANK.long(), e), "floating point"),
        (lambda e: ops.prototype_logits(BANK[:, :0], e), r"\[31, 0\]"),
        (lambda e: ops.prototype_logits(BANK, e, "cosin"), "Did you mean 'cosine'"),
        (lambda e: ops.dn4_logits(BANK.view(ROWS, 2, 3), e, k=3), r"k must lie in 1\.\.2, not 3"),
        (lambda e: ops.dn4_logits(BANK.view(ROWS, 2, 3), e, k=0), "not 0"),
        (lambda e: ops.transduce([], [], HIDDEN[0], ZERO, e), "for each branch"),
        (lambda e: ops.transduce([BANK], [HIDDEN] * 2, HIDDEN[0], ZERO, e), "not 2 for 1"),
        (lambda e: ops.transduce([BANK], [HIDDEN[:1]], HIDDEN[0], ZERO, e), r"hidden\[0\] has 1 rows"),
        (lambda e: ops.transduce([BANK], [HIDDEN], BANK[0], ZERO, e), r"weight must be \[2\]"),
        (lambda e: ops.transduce([BANK], [HIDDEN], HIDDEN[0], HIDDEN[0], e), "one number"),
        (lambda e: ops.transduce([BANK], [HIDDEN], HIDDEN[0], ZERO, e, passes=0), "at least 1"),
        (lambda e: ops.logistic_logits(BANK, e, c=0), "c must be positive"),
        (lambda e: ops.ridge_logits(BANK, e, penalty=float("nan")), "penalty must be positive"),
        (lambda e: ops.sgd_logits(BANK, e, batch=0), "batch at least 1"),
        (lambda e: ops.sgd_logits(BANK, e, start=torch.ones(2, 2, 6)), r"start must be \[2, 2, 7\]"),
        (lambda e: ops.sgd_logits(BANK, e, order=e.labels), r"order must be int64, \[2, 100, 3\]"),
    ],
)
def test_wrong_argument(run, message, episodes, each_backend):
    with pytest.raises(InputError, match=message):
        run(episodes)


@pytest.mark.parametrize(
    ("place", "wrong", "message"),
    [
        (0, torch.ones(1, 7), "more than 1 value per channel"),
        (0, torch.ones(2, 12, 7), "x must be"),
        (0, torch.ones(12, 7).half(), "share a floating-point dtype"),
        (1, torch.ones(5, 8), r"\[12, 7\] and \[5, 8\]"),
        (3, torch.ones(4), r"must be \[5\], not \[4\]"),
        (5, torch.ones(5), "both needed"),
        (7, False, "both needed"),
    ],
)
def test_wrong_layer(place, wrong, message, each_backend):
    arguments = [*layer(), None, None, True]
    arguments[place] = wrong
    with pytest.raises(InputError, match=message):
        ops.linear_bn_relu(*arguments)


@over_calls()
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("support", ROWS, "support rows must lie in"),
        ("query", -1, "query rows must lie in"),
        ("labels", 2, "labels must lie in"),
        ("labels", 0, "every class needs"),
    ],
)
@pytest.mark.native
def test_kernels_check_indices_changed_after_validation(call, episodes, name, value, message):
    getattr(episodes, name)[-1] = value
    with pytest.raises(ValueError, match=message):
        call.run(call.bank(), episodes)


@pytest.mark.native
def test_kernels_check_what_only_they_read(episodes):
    with pytest.raises(ValueError, match="order must lie in"):
        ops.sgd_logits(BANK, episodes, epochs=1, order=torch.full((2, 1, 3), 3))
    neighbours = torch.full((2, 3, 2, 2, 1), 6, dtype=torch.int32)
    with pytest.raises(ValueError, match="outside the support"):
        torch.ops.fsl_fast.dn4_logits_backward(
            torch.ones(2, 3, 2), BANK.view(ROWS, 2, 3), episodes.support, episodes.query, neighbours
        )


@pytest.mark.parametrize(
    ("features", "logits", "message"),
    [
        (BANK.double(), torch.empty(2, 3, 2), "wrong dtype"),
        (BANK[0], torch.empty(2, 3, 2), "number of axes"),
        (BANK[:, ::2], torch.empty(2, 3, 2), "last stride"),
        (BANK, torch.empty(2, 2, 2), r"logits must be \[2, 3, 2\], not \[2, 2, 2\]"),
    ],
)
@pytest.mark.native
def test_extension_checks_each_view(features, logits, message, episodes):
    with pytest.raises(ValueError, match=message):
        native.call("ridge_logits", features, (episodes.support, episodes.labels, episodes.query, 2), 1.0, logits)
