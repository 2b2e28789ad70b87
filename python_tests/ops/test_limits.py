"""Sizes past the limits are refused before the work starts: here, within a cap on memory and on processor time."""

import re
import resource
import sys
from pathlib import Path

import pytest
import torch

from fsl_fast import Episodes, InputError, ops
from fsl_fast.ops import limits, native
from python_tests.processes import Process


def vast(*shape, dtype=torch.float32):
    return torch.zeros((), dtype=dtype).expand(shape)


def episodes(count=1, items=2, queries=1, ways=2):
    labels = (torch.arange(items) % ways).expand(count, items)
    return Episodes(vast(count, items, dtype=torch.int64), labels, vast(count, queries, dtype=torch.int64), ways)


def transduce(some, passes=1):
    return ops.transduce([vast(1, 4)], [vast(1, 2)], vast(2), vast(), some, passes)


def kernel(name, features, count, *options, ways=2):
    """Straight to the extension, which the ops' checks do not guard."""
    rows = torch.arange(2).expand(count, 2)
    return native.call(name, features, (rows, rows, rows, ways), *options)


ONES = torch.ones(2, 4)
TOO_LARGE = [
    (lambda: episodes(count=2**27), "indices"),
    (lambda: episodes(ways=2**40), "ways need a support item"),
    (lambda: ops.prototype_logits(vast(1, 4), episodes(1, 2**15, 2**17, 2**15)), "scores"),
    (lambda: ops.prototype_logits(vast(1, limits.ROW + 1), episodes()), "numbers in a row"),
    (lambda: ops.dn4_logits(vast(1, 2**13, 2**12), episodes()), "numbers in a row"),
    (lambda: ops.dn4_logits(vast(1, 2**20, 1), episodes(items=2**9)), "descriptors"),
    (lambda: ops.dn4_logits(vast(1, 2**20, 1).requires_grad_(), episodes(queries=2**10)), "neighbours"),
    (lambda: ops.ridge_logits(vast(1, 2**20), episodes(items=2**9)), "numbers in a support"),
    (lambda: ops.logistic_logits(vast(1, 2**20), episodes(items=2**9)), "numbers in a support"),
    (lambda: ops.sgd_logits(vast(1, 2**20), episodes(items=2**9)), "numbers in a support"),
    (lambda: ops.sgd_logits(ONES, episodes(), epochs=2**40), "epochs"),
    (lambda: transduce(episodes(), passes=2**40), "passes"),
    (lambda: transduce(episodes(queries=limits.TRANSDUCED)), "classes and queries"),
    (lambda: ops.linear_bn_relu(vast(2**31, 4), vast(4, 4), *vast(3, 4), None, None, True), "numbers in a batch"),
    (lambda: ops.linear_bn_relu(vast(2, 2**17), vast(2**17, 2**17), *vast(3, 2**17), None, None, True), "weights"),
    (lambda: ops.conv3x3(vast(1, 1, 2**15, 2**15), vast(64, 1, 3, 3)), "numbers in a batch"),
    (lambda: ops.conv3x3(vast(1, 2**20, 1, 1), vast(1, 2**20, 3, 3)), "channels"),
    (lambda: ops.bn_pool_relu(vast(2**20, 4, 84, 84), *vast(2, 4)), "numbers in a batch"),
]
TOO_LARGE_FOR_A_KERNEL = [
    (lambda: kernel("ridge_logits", ONES, 2**30, 1.0, torch.empty(1, 2, 2)), "2\\^28 indices"),
    (lambda: kernel("ridge_logits", ONES, 2**31, 1.0, torch.empty(1, 2, 2)), "along an axis"),
    (lambda: kernel("ridge_logits", ONES, 2**20, 1.0, torch.empty(2, 2).expand(2**20, 2, 2)), "overlaps itself"),
    (lambda: kernel("ridge_logits", ONES, 1, 1.0, torch.empty(1, 2, 2), ways=2**40), "every class"),
]


def refuse_all():
    in_use = int(re.search(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**28,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (round(resource.getrusage(resource.RUSAGE_SELF).ru_utime) + 5,) * 2)
    with pytest.raises(RuntimeError, match="allocate"):  # the cap holds
        torch.empty(2**27)
    for backend in "native", "reference":
        for call, message in TOO_LARGE:
            with ops.backend(backend), pytest.raises(InputError, match=message):
                call()
    for call, message in TOO_LARGE_FOR_A_KERNEL:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory in use from /proc")
@pytest.mark.native
def test_sizes_past_the_limits_are_refused_at_once():
    Process(refuse_all).ends_with(0)


def test_a_size_at_its_limit_is_taken():
    assert ops.prototype_logits(vast(1, limits.ROW), episodes()).eq(0).all()
