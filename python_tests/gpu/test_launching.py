"""Devices, streams and waiting, as far as they show without a GPU; and what happens where a kernel cannot run."""

import contextlib
import importlib.util
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import fsl_fast
from fsl_fast import InputError, ops
from fsl_fast.diagnostics import doctor as doctoring
from fsl_fast.ops import dispatch, native
from fsl_fast.ops.gpu import library, obstacles
from fsl_fast.ops.gpu.launching import LAUNCHERS
from python_tests.gpu.conftest import STREAM
from python_tests.ops.calls import CALLS, layer, train_layer
from python_tests.ops.cases import ROWS, make_episodes


def test_a_kernel_goes_to_its_tensors_device_and_that_devices_current_stream(emulated, monkeypatch):
    current = []

    @contextlib.contextmanager
    def device(number):
        current.append(number)
        yield
        current.pop()

    monkeypatch.setattr(torch.Tensor, "get_device", lambda _: 3)
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda number: STREAM * (current == [number]))
    ops.prototype_logits(torch.randn(ROWS, 4), make_episodes([1, 1], 2))
    assert [(launch["device"], launch["stream"]) for launch in emulated.launches] == [(3, STREAM)]
    assert current == []


def test_tensors_on_two_devices_are_refused():
    x, weight, *vectors = layer()
    with pytest.raises(InputError, match="must be on one device, not on cpu and meta"):
        LAUNCHERS["linear_bn_relu"](x, weight.to("meta"), *vectors, None, None, 1e-5)


class NoWaiting(TorchDispatchMode):
    """Looks inside our operators, and refuses what makes a host wait for its GPU: a value, or a size from values."""

    def __init__(self):
        super().__init__()
        self.entered = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fsl_fast":
            self.entered.add(name := operator.name().removeprefix("fsl_fast::"))
            with self:
                return LAUNCHERS[name](*args)
        if operator is torch.ops.aten.index.Tensor:  # it is tagged for the sake of masks
            assert all(index is None or index.dtype == torch.int64 for index in args[1])
        else:
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags), operator
        return operator(*args, **(kwargs or {}))


def test_no_launch_code_reads_a_tensor(emulated):
    episodes = make_episodes([2, 1], 2, count=1)
    with NoWaiting() as mode:
        for name in "prototype_logits-cosine", "transduce-one-pass", "dn4_logits", "logistic_logits", "sgd_logits":
            scores = CALLS[name].run(CALLS[name].bank().requires_grad_(), episodes)
            if scores.requires_grad:
                scores.sum().backward()
        train_layer(*[tensor.requires_grad_() for tensor in layer()]).sum().backward()
        maps, vectors = torch.randn(2, 3, 4, 4, requires_grad=True), [torch.rand(3) for _ in range(4)]
        ops.bn_pool_relu(maps, *vectors, skip=maps, pool="floor").sum().backward()
        ops.grouped_conv(maps, torch.randn(6, 1, 3, 3, requires_grad=True), 3).sum().backward()
    assert mode.entered == set(LAUNCHERS)


def test_importing_starts_neither_cuda_nor_triton():
    code = "import sys, torch, fsl_fast.ops; sys.exit(torch.cuda.is_initialized() or 'triton' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_obstacle_sends_an_op_to_its_reference(monkeypatch):
    monkeypatch.setitem(dispatch._obstacles, ("prototype_logits", "cpu"), lambda device: "it is in the way")
    monkeypatch.setattr(native, "call", None)
    bank, episodes = torch.randn(ROWS, 4), make_episodes([1, 1], 2)
    with pytest.raises(RuntimeError, match="no kernel on cpu: it is in the way"):
        ops.prototype_logits(bank, episodes)
    with ops.backend("auto"):
        compiled = torch.compile(ops.prototype_logits, backend="eager", fullgraph=True)
        assert_close(compiled(bank, episodes), ops.prototype_logits(bank, episodes))
        assert "uses the PyTorch reference: it is in the way" in str(doctoring._check("prototype_logits", "cpu"))


@pytest.mark.parametrize("op", ["prototype_logits", "dn4_logits", "transduce"])
def test_atomic_sums_give_way_when_determinism_is_asked_for(op):
    torch.use_deterministic_algorithms(True)
    try:
        assert dispatch.obstacle_to(op, "cuda", 0) == obstacles.NOT_DETERMINISTIC
    finally:
        torch.use_deterministic_algorithms(False)
    assert obstacles.with_atomic_sums(lambda device: "")(0) == ""


@pytest.fixture
def fresh_obstacles(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    for name in "to_cuda", "to_triton":
        monkeypatch.setattr(obstacles, name, getattr(obstacles, name).__wrapped__)


def test_without_nvcc_or_triton_doctor_says_so(fresh_obstacles, monkeypatch):
    def find_spec(name, *arguments, find=importlib.util.find_spec):
        return None if name in ("triton", "_fsl_fast_cuda") else find(name, *arguments)

    monkeypatch.setattr(importlib.util, "find_spec", find_spec)
    assert (obstacles.to_cuda(0), obstacles.to_triton(0)) == (obstacles.NO_LIBRARY, obstacles.NO_TRITON)
    facts = fsl_fast.doctor().facts
    assert (facts["CUDA kernels"], facts["Triton kernels"]) == (obstacles.NO_LIBRARY, obstacles.NO_TRITON)


@pytest.mark.skipif(not library.find(), reason="the CUDA library is not built")
def test_a_library_that_cannot_run_is_an_obstacle(fresh_obstacles):
    assert "the CUDA library cannot run here (probe: " in obstacles.to_cuda(1000)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton starts where there is a GPU")
@pytest.mark.parametrize(("capability", "reason"), [((7, 5), "capability 8.0"), ((8, 0), "Triton cannot start")])
def test_an_old_gpu_or_a_broken_triton_is_an_obstacle(needs_triton, fresh_obstacles, capability, reason, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert reason in obstacles.to_triton(0)
