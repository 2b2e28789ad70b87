"""The ops on maps, at the backbones' own sizes and at their edges."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fsl_fast import InputError, ops
from python_tests.ops.cases import relative_error, with_gradients

pytestmark = pytest.mark.native


@pytest.mark.parametrize(
    ("inputs", "outputs", "side"), [(3, 64, 84), (64, 160, 42), (320, 320, 21), (640, 640, 10), (256, 512, 11)]
)
def test_the_published_layers_stay_within_the_limit(inputs, outputs, side):
    leaves = [torch.randn(2, inputs, side, side).relu() + 0.5, torch.randn(outputs, inputs, 3, 3)]
    upstream = torch.randn(2, outputs, side, side)
    truth = with_gradients(lambda x, w: F.conv2d(x, w, padding=1), [leaf.double() for leaf in leaves], upstream)
    for found, exact in zip(with_gradients(ops.conv3x3, leaves, upstream), truth, strict=True):
        assert relative_error(found, exact) < 1e-4


def test_an_image_is_convolved_alike_in_any_batch():
    x, weight = torch.randn(9, 20, 23, 23), torch.randn(70, 20, 3, 3)
    assert torch.equal(ops.conv3x3(x, weight)[4:5], ops.conv3x3(x[4:5], weight))


@pytest.mark.parametrize("threads", [2, 3, 7])
@pytest.mark.parametrize("shape", [(1, 5, 9, 9), (40, 20, 14, 14)])
def test_threads_change_only_rounding(set_threads, threads, shape):
    leaves = [torch.randn(shape), torch.randn(270, shape[1], 3, 3), torch.randn(270), torch.randn(270)]
    upstream, results = torch.randn(shape[0], 270, *shape[2:]), []

    def layer(x, weight, gamma, beta):
        return ops.bn_pool_relu(ops.conv3x3(x, weight), gamma, beta)

    for count in 1, threads:
        set_threads(count)
        results.append(with_gradients(layer, leaves, upstream))
    assert all(relative_error(many, one) < 1e-4 for one, many in zip(*results, strict=True))


@pytest.mark.parametrize("pool", ["none", "floor", "ceil"])
@pytest.mark.parametrize("place", [(0, 0), (5, 6), (11, 11)])
def test_nan_reaches_every_output_that_it_should_and_no_other_image(pool, place):
    x, weight = torch.randn(2, 4, 12, 12), torch.randn(5, 4, 3, 3)
    x[0, 1, *place] = torch.nan
    found = ops.conv3x3(x, weight, slope=0.0, pool=pool).isnan()
    with ops.backend("reference"):
        assert found[ops.conv3x3(x, weight, slope=0.0, pool=pool).isnan()].all()
    assert found[0].any() and not found[1].any()
    normalised = ops.bn_pool_relu(x, torch.ones(4), torch.zeros(4), pool=pool).isnan()
    assert normalised[:, 1].all() and not normalised[:, 0].any()


def test_tied_pixels_give_the_gradient_to_the_first_as_torch_does():
    leaves, upstream = [torch.randn(3, 20, 7, 9).round(), torch.randn(20), torch.randn(20)], torch.randn(3, 20, 4, 5)
    found = with_gradients(lambda *tensors: ops.bn_pool_relu(*tensors, pool="ceil"), leaves, upstream)
    with ops.backend("reference"):
        wanted = with_gradients(lambda *tensors: ops.bn_pool_relu(*tensors, pool="ceil"), leaves, upstream)
    assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(0, 3, 5, 5), (2, 3, 1, 1), (1, 3, 1, 30)])
def test_the_smallest_maps(shape):
    leaves, upstream = [torch.randn(shape), torch.randn(9, 3, 3, 3)], torch.randn(shape[0], 9, *shape[2:])
    wanted = with_gradients(lambda x, w: F.conv2d(x, w, padding=1), leaves, upstream)
    assert_close(with_gradients(ops.conv3x3, leaves, upstream), wanted, atol=1e-4, rtol=1e-4)


X, WEIGHT, VECTOR = torch.zeros(2, 3, 4, 4), torch.zeros(5, 3, 3, 3), torch.zeros(3)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ops.conv3x3(X, WEIGHT[:, :2]), r"weight \[K,C,3,3\]"),
        (lambda: ops.conv3x3(X[0], WEIGHT), r"x must be \[B,C,H,W\]"),
        (lambda: ops.conv3x3(X.long(), WEIGHT), "floating-point"),
        (lambda: ops.conv3x3(X, WEIGHT, VECTOR), r"bias must be \[5\]"),
        (lambda: ops.conv3x3(X, WEIGHT, skip=X), "skip must be"),
        (lambda: ops.conv3x3(X, WEIGHT, slope=-1.0), "slope"),
        (lambda: ops.conv3x3(X, WEIGHT, pool="flor"), "floor"),
        (lambda: ops.conv3x3(X[:, :, :1], WEIGHT, pool="floor"), "no output"),
        (lambda: ops.bn_pool_relu(X, VECTOR, VECTOR[:2]), r"vectors \[C\]"),
        (lambda: ops.bn_pool_relu(X, VECTOR, VECTOR, VECTOR), "or neither"),
        (lambda: ops.bn_pool_relu(X[:1, :, :1, :1], VECTOR, VECTOR), "more than 1 value"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
