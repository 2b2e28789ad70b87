"""The properties that the CPU kernels are held to, on the GPU kernels."""

import pytest

from python_tests.ops import properties
from python_tests.ops.properties import fuzz

IN_CUDA = [properties.prototype, properties.transduce, properties.logistic, properties.sgd]
IN_TRITON = [properties.dn4, properties.dn4_gradient, properties.linear_bn_relu, properties.bn_pool_relu]


@pytest.mark.parametrize("examples", [4, pytest.param(40, marks=pytest.mark.full)])
@pytest.mark.parametrize("check", IN_CUDA + IN_TRITON)
def test_kernel(gpu, check, examples, monkeypatch):
    if examples < 10:  # Triton's interpreter takes a minute over an episode of 25 positions
        monkeypatch.setattr(properties, "DN4_SHAPES", [(1, 1100), (3, 130), (5, 64)])
    fuzz(check, examples)


@pytest.mark.full
def test_dn4_on_long_sums(gpu):
    properties.dn4_on_long_sums()


@pytest.mark.full
@pytest.mark.parametrize("sanitizer", ["thread"])
@pytest.mark.parametrize("check", IN_CUDA)
def test_threads_do_not_race(emulated, check):
    fuzz(check, 12)
