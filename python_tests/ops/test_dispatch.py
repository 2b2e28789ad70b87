import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fsl_fast import InputError, ops
from fsl_fast.common.extension import usable
from fsl_fast.ops import dispatch, native
from python_tests.ops.calls import over_calls
from python_tests.ops.cases import make_episodes


@pytest.fixture
def kernel_calls(monkeypatch):
    names, call = [], native.call
    monkeypatch.setattr(native, "call", lambda name, *arguments: (names.append(name), call(name, *arguments)))
    return names


@over_calls()
@pytest.mark.parametrize(
    ("backend", "dtype", "kernels"),
    [
        ("auto", torch.float32, 1),
        ("native", torch.float32, 1),
        ("reference", torch.float32, 0),
        ("auto", torch.float64, 0),
    ],
)
@pytest.mark.native
def test_backend_chooses_the_path(call, backend, dtype, kernels, kernel_calls):
    with ops.backend(backend):
        assert call.run(call.bank().to(dtype), make_episodes([2, 1], 3)).dtype == dtype
    assert len(kernel_calls) == kernels


@over_calls()
@pytest.mark.native
def test_native_never_falls_back(call):
    with pytest.raises(RuntimeError, match=r"no kernel for torch\.float64 on cpu"):
        call.run(call.bank().double(), make_episodes([2, 1], 3))


@pytest.mark.native
def test_backend_is_restored_and_stays_on_its_thread():
    with pytest.raises(KeyError), ops.backend("reference"), ThreadPoolExecutor() as pool:
        assert pool.submit(dispatch.current_backend).result() == "auto"
        raise KeyError
    assert dispatch.current_backend() == "native"


def test_unknown_backend():
    with pytest.raises(InputError, match="Did you mean 'reference'"), ops.backend("referense"):
        pass


@pytest.mark.native
def test_environment_sets_backend_and_instruction_set():
    slowest = usable[-1]
    code = "from fsl_fast.ops import dispatch, native; print(dispatch.current_backend(), native.instruction_set)"
    environment = {**os.environ, "FSL_FAST_BACKEND": "reference", "FSL_FAST_ISA": slowest}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split() == [
        "reference",
        slowest,
    ]


def test_unusable_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("FSL_FAST_ISA", "altivec")
    with pytest.raises(InputError, match="Unknown FSL_FAST_ISA 'altivec'"):
        native.choose_instruction_set()


@pytest.mark.skipif(sys.platform != "linux", reason="only torch's Linux wheels are known to bring libgomp")
@pytest.mark.native
def test_kernels_find_the_threads_of_torch(set_threads):
    set_threads(3)
    assert native.threads() == 3
