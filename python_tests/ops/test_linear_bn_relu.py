import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fsl_fast import ops
from python_tests.ops import plain
from python_tests.ops.calls import layer, train_layer
from python_tests.ops.cases import make_values, relative_error, with_gradients

pytestmark = pytest.mark.usefixtures("each_backend")
narrow_and_wide = pytest.mark.parametrize("width", [9, 140], ids=["narrow", "wide"])


@narrow_and_wide
@pytest.mark.parametrize("bias", [True, False])
def test_trains_like_the_modules(width, bias):
    modules, fused = (
        nn.Sequential(nn.Linear(width, width + 1, bias), nn.BatchNorm1d(width + 1), nn.ReLU()) for _ in "ab"
    )
    fused.load_state_dict(modules.state_dict())

    def run_fused(x):
        linear, bn, _ = fused
        return ops.linear_bn_relu(
            x, linear.weight, linear.bias, bn.weight, bn.bias, bn.running_mean, bn.running_var, fused.training
        )

    batches = torch.randn(3, 20, width)
    for net, run in (modules, modules), (fused, run_fused):
        optimiser = torch.optim.SGD(net.parameters(), 0.1)
        for x in batches:
            optimiser.zero_grad()
            (run(x).square().mean() + run(x[:5]).mean()).backward()  # the second call updates what the first one read
            optimiser.step()
        net.eval()
    assert_close(run_fused(batches[0, :1]), modules(batches[0, :1]))
    assert_close(fused[1].running_var, modules[1].running_var)


@narrow_and_wide
@pytest.mark.parametrize("place", range(5))
def test_one_gradient_alone(width, place):
    parameters, upstream = layer(20, width, width), torch.randn(20, width)
    alone = with_gradients(
        lambda p: train_layer(*parameters[:place], p, *parameters[place + 1 :]), [parameters[place]], upstream
    )
    assert_close(alone[1], with_gradients(train_layer, parameters, upstream)[1 + place])


@narrow_and_wide
@pytest.mark.parametrize("place", range(5))
def test_nan_in_gives_nan_out(width, place):
    parameters = layer(20, width, width)
    parameters[place].view(-1)[0] = torch.nan
    assert train_layer(*parameters)[:, 0].isnan().all()


@narrow_and_wide
def test_the_kernel_loses_nothing_to_an_offset(width):
    """Plain float32 is out by 1e-5 or more here, in the output and the gradients."""
    _, *parameters = layer(70, width, width)
    leaves, upstream = [make_values("offset", 70, width), *parameters], torch.randn(70, width)

    def run(op, dtype):
        running = torch.zeros(width, dtype=dtype), torch.ones(width, dtype=dtype)
        y, dx, _, _, dgamma, _ = with_gradients(
            lambda *given: op(*given, *running, True), [leaf.to(dtype) for leaf in leaves], upstream
        )
        return y, dx, dgamma, *running

    truth = run(lambda *given: plain.linear_bn(*given).relu(), torch.float64)
    with ops.backend("native"):
        assert max(map(relative_error, run(ops.linear_bn_relu, torch.float32), truth)) < 1e-6


def test_two_rows_and_one_column():
    x, one = torch.tensor([[1.0], [3.0]]), torch.ones(1)
    mean, var = torch.zeros(1), torch.zeros(1)
    y = ops.linear_bn_relu(x, one[None], one, 2 * one, one, mean, var, True, momentum=1.0)
    assert_close((y, mean, var), (torch.tensor([[0.0], [3.0]]), 3 * one, 2 * one), atol=1e-4, rtol=0)


def test_no_rows_leave_the_statistics_alone():
    mean, var = torch.ones(5), torch.ones(5)
    assert ops.linear_bn_relu(*layer(rows=0), mean, var, True).shape == (0, 5)
    assert mean.tolist() == var.tolist() == [1.0] * 5
