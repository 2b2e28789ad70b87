"""What the ops promise on every device, by the very tests that hold the CPU to it."""

from functools import partial
from inspect import getmodule

import pytest
import torch
from torch.testing import assert_close

from fsl_fast import ops
from python_tests.ops import test_contract as contract
from python_tests.ops import test_linear_bn_relu as linear_bn_relu
from python_tests.ops.calls import CALLS, layer, train_layer
from python_tests.ops.cases import ROWS, make_episodes, relative_error, with_gradients
from python_tests.ops.test_torch_integration import test_opcheck as opcheck

pytestmark = pytest.mark.usefixtures("gpu")
# Ridge regression has no GPU kernel.
each_call = pytest.mark.parametrize(
    "call", [pytest.param(CALLS[name], id=name) for name in CALLS if name != "ridge_logits"]
)
halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
narrow_and_wide = pytest.mark.parametrize("width", [9, 70], ids=["narrow", "wide"])


@pytest.fixture
def episodes():
    return make_episodes([2, 1], 3)


@each_call
def test_episodes_do_not_affect_each_other(call, episodes, monkeypatch):
    bank = call.bank()
    together = call.run(bank, episodes)
    assert_close(call.run(bank, episodes[1:]), together[1:])
    for module in ops.gpu.dn4_logits, ops.gpu.transduce:
        monkeypatch.setattr(module, "SCRATCH_BYTES", 1)
    assert_close(call.run(bank, episodes), together)


@each_call
@pytest.mark.parametrize(
    ("row", "poison"),
    [
        (0, torch.nan),
        *(pytest.param(row, torch.nan, marks=pytest.mark.full) for row in (1, 4)),
        *(pytest.param(row, torch.inf, marks=pytest.mark.full) for row in (0, 1, 4)),
    ],
)
def test_nan_in_gives_nan_out_in_that_episode_alone(call, row, poison):
    contract.test_nan_in_gives_nan_out_in_that_episode_alone(call, row, poison)


@each_call
@halves
def test_half_precision_is_scored_in_float32(call, episodes, dtype):
    contract.test_half_precision_is_scored_in_float32(call, episodes, dtype)


@halves
@pytest.mark.parametrize("name", ["prototype_logits", "prototype_logits-cosine", "dn4_logits"])
def test_half_precision_has_gradients(name, episodes, dtype):
    """Rows of 40, unlike the others here, are loaded as vectors."""

    def run(bank):
        return CALLS[name].run(bank, episodes)

    bank, upstream = torch.randn(ROWS, *CALLS[name].row_shape[:-1], 40).to(dtype), torch.randn(2, 3, 2)
    scores, gradient = with_gradients(run, [bank], upstream)
    with ops.backend("reference"):
        wanted = with_gradients(run, [bank.double()], upstream)
    assert_close(scores, wanted[0].float())
    assert_close(gradient, wanted[1].to(dtype))


@each_call
def test_one_row_repeated_by_a_zero_stride(call, episodes):
    contract.test_one_row_repeated_by_a_zero_stride(call, episodes)


@each_call
@pytest.mark.parametrize(("count", "queries"), [(0, 3), (2, 0)])
def test_nothing_to_score(call, count, queries):
    contract.test_nothing_to_score(call, count, queries)


@each_call
@pytest.mark.parametrize("value", [-5, 10**12])
def test_indices_overwritten_after_validation_stay_in_bounds(call, episodes, value):
    """No host can see them without waiting. They spoil their own episode, and a sanitizer would stop anything worse."""
    bank = call.bank()
    clean = call.run(bank, episodes)
    episodes.support[0, 0] = episodes.labels[0, 1] = episodes.query[0, 2] = value
    assert_close(call.run(bank, episodes)[1], clean[1])


def test_sgd_follows_a_given_start_and_order(episodes):
    bank, start, order = torch.randn(ROWS, 9), torch.randn(2, 2, 10), torch.rand(2, 4, 3).argsort()
    run = partial(ops.sgd_logits, bank, episodes, epochs=4, batch=2, start=start, order=order)
    with ops.backend("reference"):
        wanted = run()
    assert_close(run(), wanted)


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        "prototype_logits-cosine",
        "transduce",
        "dn4_logits",
        "linear_bn_relu-training",
        "linear_bn_relu-evaluating",
        "logistic_logits",
        "sgd_logits",
    ],
)
def test_opcheck(name):
    opcheck(name)


@narrow_and_wide
@pytest.mark.parametrize("bias", [False, pytest.param(True, marks=pytest.mark.full)])
def test_the_layer_trains_like_the_modules(width, bias):
    linear_bn_relu.test_trains_like_the_modules(width, bias)


@narrow_and_wide
@pytest.mark.parametrize("place", range(2))
def test_the_layer_gives_one_gradient_alone_and_passes_nan_on(width, place):
    linear_bn_relu.test_one_gradient_alone(width, place)
    linear_bn_relu.test_nan_in_gives_nan_out(width, place)


@narrow_and_wide
def test_the_layer_loses_nothing_to_an_offset(width):
    linear_bn_relu.test_the_kernel_loses_nothing_to_an_offset(width)


def test_the_smallest_layers():
    linear_bn_relu.test_two_rows_and_one_column()
    linear_bn_relu.test_no_rows_leave_the_statistics_alone()


@narrow_and_wide
@halves
def test_a_half_precision_layer_is_as_accurate_as_the_modules(width, dtype):
    x, weight, *vectors = layer(70, width, width)
    leaves, upstream = [x.to(dtype), weight.to(dtype), *vectors], torch.randn(70, width).to(dtype)
    found = with_gradients(train_layer, leaves, upstream)
    with ops.backend("reference"):
        rough, truth = (
            with_gradients(train_layer, given, upstream) for given in (leaves, [t.double() for t in leaves])
        )
    for i in 0, 1, 2, 4, 5:  # not the bias, whose gradient is zero
        assert found[i].dtype == rough[i].dtype
        assert relative_error(found[i], truth[i]) <= max(2 * relative_error(rough[i], truth[i]), 1e-6)


def test_a_logistic_solve_that_does_not_converge_raises_as_on_the_cpu(episodes, monkeypatch):
    def giving_up(*arguments, solve=torch.ops.fsl_fast.logistic_logits):
        """As the kernel does, after its last Newton step."""
        return solve(*arguments).index_fill_(0, torch.tensor(1), torch.nan)

    monkeypatch.setattr(getmodule(ops.logistic_logits), "_on_gpu", lambda features: True)
    bank = torch.randn(ROWS, 9)
    assert ops.logistic_logits(bank, episodes).isfinite().all()
    for row in 0, 4:  # a NaN that came in is no failure to converge
        contract.test_nan_in_gives_nan_out_in_that_episode_alone(CALLS["logistic_logits"], row, torch.nan)

    monkeypatch.setattr(getmodule(ops.logistic_logits), "operator", giving_up)
    with pytest.raises(RuntimeError, match=r"did not converge\. Normalise the features, or lower c"):
        ops.logistic_logits(bank, episodes)
    assert ops.logistic_logits(bank.requires_grad_(), episodes)[1].isnan().all()  # a training step does not wait
