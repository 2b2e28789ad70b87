"""What only a GPU can show. Tensors here are on it from the start."""

import pytest
import torch
from torch.testing import assert_close

import fsl_fast
from fsl_fast import ops
from fsl_fast.ops.gpu.launching import LAUNCHERS
from python_tests.ops.calls import layer, train_layer
from python_tests.ops.cases import ROWS, make_episodes, with_gradients

pytestmark = pytest.mark.hardware


def make_step(device):
    """A step through every kernel, and its inputs."""
    episodes, weight = make_episodes([3, 2, 3], 9).to(device), torch.linspace(-0.2, 0.2, 4, device=device)
    upstream = torch.randn(2, 9, 3, device=device)

    def scores(*parameters):
        bank = train_layer(*parameters) + parameters[0][:, :1]
        fixed = bank.detach()
        return (
            ops.prototype_logits(bank, episodes, "cosine")
            + ops.dn4_logits(bank.view(ROWS, 4, 8), episodes)
            + ops.transduce([fixed], [fixed[:, :4]], weight, weight[0], episodes)
            + ops.logistic_logits(bank, episodes)
            + ops.sgd_logits(bank, episodes, epochs=2)
        )

    return scores, [tensor.to(device) for tensor in layer(ROWS, 16, 32)], upstream


def assert_same(found, wanted):
    """Atomic sums come in any order."""
    assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def test_doctor_finds_every_kernel_sound():
    report = fsl_fast.doctor()
    assert report.ok
    checked = {check.op for check in report.checks if check.device == "cuda" and check.error is not None}
    assert checked == {name for name in LAUNCHERS if not name.endswith("_backward")}


def test_a_graph_captures_a_step_and_replays_it_on_new_inputs():
    """Capture fails if the host waits, and a kernel on another stream would be missing from the replay."""
    scores, inputs, upstream = make_step("cuda")
    with_gradients(scores, inputs, upstream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = with_gradients(scores, inputs, upstream)
    inputs[0].normal_()
    graph.replay()
    assert_same(captured, with_gradients(scores, inputs, upstream))


def test_a_step_compiles_whole():
    scores, inputs, upstream = make_step("cuda")
    compiled = torch.compile(scores, backend="aot_eager", fullgraph=True)
    assert_same(with_gradients(compiled, inputs, upstream), with_gradients(scores, inputs, upstream))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
def test_kernels_run_on_a_gpu_that_is_not_the_current_one():
    scores, inputs, upstream = make_step("cuda:1")
    found = with_gradients(scores, inputs, upstream)
    assert torch.cuda.current_device() == 0
    with ops.backend("reference"):
        assert_same(found, with_gradients(scores, inputs, upstream))
