"""The tests here hold CPU tensors and CPU oracles. `gpu` sends each of our operators to its GPU launch code instead."""

import importlib.util
import os
import platform
import warnings

import pytest
import torch
from torch.utils._pytree import tree_map_only

from fsl_fast import ops
from fsl_fast.ops import dispatch
from fsl_fast.ops.gpu.launching import LAUNCHERS
from python_tests.gpu import cuda_emulator

STREAM = 0x5EED


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("hardware") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="there is no GPU"))


@pytest.fixture(autouse=True)
def seeded_and_native():
    torch.manual_seed(0)
    with ops.backend("native"):
        yield


@pytest.fixture(scope="session")
def emulators(tmp_path_factory):
    """emulators("thread") is the emulator under that sanitizer."""
    base, started = tmp_path_factory.getbasetemp(), {}
    folder = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def emulator(sanitizer):
        if platform.system() != "Linux":
            pytest.skip("the emulator needs Linux and GCC")
        if sanitizer not in started:
            started[sanitizer] = cuda_emulator.Emulator(cuda_emulator.build(folder, sanitizer))
        return started[sanitizer]

    yield emulator
    assert [report for one in started.values() if (report := one.close())] == []


@pytest.fixture
def needs_triton():
    if importlib.util.find_spec("triton") is None:
        expected = os.environ.get("CI") and (platform.system(), platform.machine()) == ("Linux", "x86_64")
        (pytest.fail if expected else pytest.skip)("Triton is not installed")


@pytest.fixture
def route(monkeypatch):
    """route(wrap) makes wrap(launcher) each operator's CPU kernel, until the test ends."""
    with torch.library._scoped_library("fsl_fast", "IMPL") as overrides:

        def to(wrap):
            monkeypatch.setattr(dispatch, "_kernels", dispatch._kernels | {(name, "cpu") for name in LAUNCHERS})
            with warnings.catch_warnings(action="ignore"):  # torch notes each override
                for name, launcher in LAUNCHERS.items():
                    overrides.impl(name, wrap(launcher), "CPU", allow_override=True)

        yield to


@pytest.fixture
def sanitizer():
    return "address"


@pytest.fixture
def emulated(needs_triton, emulators, sanitizer, route, monkeypatch):
    from python_tests.gpu import triton_interpreter

    emulator = emulators(sanitizer)
    emulator.install(monkeypatch)
    triton_interpreter.install(monkeypatch)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: STREAM, raising=False)
    monkeypatch.setattr(torch.Tensor, "new_empty", _poisoned)
    route(lambda launcher: launcher)
    return emulator


def _poisoned(tensor, *shape, new_empty=torch.Tensor.new_empty, **options):
    """So that reading what no kernel wrote shows."""
    made = new_empty(tensor, *shape, **options)
    return made.fill_(torch.nan if made.is_floating_point() else 2**30)


def _to_gpu(tensor):
    """With its strides and offset, which `cuda` would tidy."""
    whole = tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
    return whole.cuda().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _on_hardware(launcher):
    def run(*arguments):
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, launcher(*tree_map_only(torch.Tensor, _to_gpu, arguments)))

    return run


@pytest.fixture(params=["emulated", pytest.param("hardware", marks=pytest.mark.hardware)])
def gpu(request, route):
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    else:
        route(_on_hardware)
    return request.param
