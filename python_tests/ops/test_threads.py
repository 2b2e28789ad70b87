"""Results do not depend on the thread count. The sizes are large enough that each kernel splits one episode."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from fsl_fast import ops
from python_tests.ops.calls import CALLS, layer, over_calls, train_layer
from python_tests.ops.cases import make_episodes, relative_error, with_gradients

pytestmark = pytest.mark.native


def assert_same_at_any_count(set_threads, run, tolerance):
    set_threads(1)
    alone = run()
    for threads in 2, 5:
        set_threads(threads)
        for found, wanted in zip(run(), alone, strict=True):
            assert relative_error(found, wanted.double()) <= tolerance


@over_calls()
@pytest.mark.parametrize("count", [1, 7])
def test_episodes(call, count, set_threads):
    bank = dataclasses.replace(call, row_shape=(7000,) if len(call.row_shape) == 1 else (30, 20)).bank()
    episodes = make_episodes([3, 1, 2], 50, count)
    assert_same_at_any_count(set_threads, lambda: [call.run(bank, episodes)], 1e-7)


@over_calls(lambda call: call.differentiable and call.inductive)
def test_gradients(call, set_threads):
    bank = dataclasses.replace(call, row_shape=(300,) if len(call.row_shape) == 1 else (30, 20)).bank()
    episodes, upstream = make_episodes([3, 1, 2], 50), torch.randn(2, 50, 3)
    assert_same_at_any_count(
        set_threads, lambda: with_gradients(lambda x: call.run(x, episodes), [bank], upstream), 1e-6
    )


@pytest.mark.parametrize("width", [40, 150], ids=["narrow", "wide"])
def test_linear_bn_relu(width, set_threads):
    parameters, upstream = layer(3000, width, width), torch.randn(3000, width)
    assert_same_at_any_count(set_threads, lambda: with_gradients(train_layer, parameters, upstream), 1e-6)


@over_calls()
def test_calls_from_several_python_threads(call):
    bank, episodes = call.bank(), make_episodes([3, 1, 2], 20, count=16)
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda e: call.run(bank, episodes[e : e + 2]), range(0, 16, 2))
        torch.testing.assert_close(torch.cat(list(parts)), call.run(bank, episodes))


def every_op(tensors):
    episodes, banks, parameters, (maps, weight, gamma) = tensors
    with ops.backend("native"):
        scores = [call.run(bank, episodes) for call, bank in zip(CALLS.values(), banks, strict=True)]
        return *scores, train_layer(*parameters), ops.bn_pool_relu(ops.conv3x3(maps, weight), gamma, gamma)


def inputs_of_every_op(channels):
    maps = torch.randn(3, channels, 12, 12), torch.randn(40, channels, 3, 3), torch.randn(40)
    return make_episodes([3, 1, 2], 20, count=4), [call.bank() for call in CALLS.values()], layer(), maps


def test_python_threads_share_no_scratch_memory():
    inputs = [inputs_of_every_op(channels) for channels in (3, 20, 70, 130)] * 4
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(every_op, inputs)), list(map(every_op, inputs)), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_calls_from_loader_workers(start, set_threads):
    set_threads(2)  # so that a forked worker inherits a pool whose threads it lacks
    inputs = [inputs_of_every_op(channels) for channels in (3, 20, 70)]
    wanted = list(map(every_op, inputs))
    loader = DataLoader(inputs, batch_size=None, collate_fn=every_op, num_workers=2, multiprocessing_context=start)
    torch.testing.assert_close(list(loader), wanted, atol=1e-4, rtol=1e-4)
