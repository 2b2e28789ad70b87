"""The properties that the CPU kernels are held to, on the GPU kernels."""

import pytest
import torch
import torch.nn.functional as F

from fsl_fast import ops
from python_tests.ops import properties
from python_tests.ops.cases import relative_error, with_gradients
from python_tests.ops.properties import fuzz

IN_CUDA = [properties.prototype_logits, properties.transduce, properties.logistic_logits, properties.sgd_logits]
IN_TRITON = [properties.dn4_logits, properties.dn4_logits_gradient, properties.linear_bn_relu, properties.bn_pool_relu]


@pytest.mark.parametrize("examples", [4, pytest.param(40, marks=pytest.mark.full)])
@pytest.mark.parametrize("check", IN_CUDA + IN_TRITON)
def test_kernel(gpu, check, examples, monkeypatch):
    if examples < 10:  # Triton's interpreter takes a minute over an episode of 25 positions
        monkeypatch.setattr(properties, "DN4_SHAPES", [(1, 1100), (3, 130), (5, 64)])
    fuzz(check, examples)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 5e-3)])
@pytest.mark.parametrize(
    ("groups", "inputs", "outputs", "size", "shape"),
    [
        (2, 3, 20, 3, (3, 9, 5)),
        (3, 70, 66, 1, (1, 1, 4)),
        pytest.param(2, 16, 128, 3, (2, 7, 11), marks=pytest.mark.full),
        pytest.param(1, 5, 3, 5, (2, 3, 40), marks=pytest.mark.full),
    ],
)
def test_grouped_conv(gpu, groups, inputs, outputs, size, shape, dtype, tolerance):
    """TF32 drops the 11th bit of each factor, and bfloat16 rounds at the 8th."""
    leaves = [
        torch.randn(shape[0], groups * inputs, *shape[1:]).to(dtype),
        torch.randn(groups * outputs, inputs, size, size),
    ]
    upstream = torch.randn(shape[0], groups * outputs, *shape[1:]).to(dtype)
    found = with_gradients(lambda x, weight: ops.grouped_conv(x, weight, groups), leaves, upstream)
    exact = [leaf.double() for leaf in leaves]
    wanted = with_gradients(lambda x, weight: F.conv2d(x, weight, padding="same", groups=groups), exact, upstream)
    assert [one.dtype for one in found] == [dtype, dtype, torch.float32]
    assert max(map(relative_error, found, wanted)) < tolerance


@pytest.mark.full
def test_dn4_on_long_sums(gpu):
    properties.dn4_logits_on_long_sums()


@pytest.mark.full
@pytest.mark.parametrize("sanitizer", ["thread"])
@pytest.mark.parametrize("check", IN_CUDA)
def test_threads_do_not_race(emulated, check):
    fuzz(check, 12)
