"""The kernels, compiled for GPUs that need not be here."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from fsl_fast.ops.gpu import library

ROOT = Path(__file__).parents[2]
KERNELS = ROOT / "fsl_fast" / "kernels"
# The least that any GPU which Triton serves gives a block: that of compute capabilities 8.6, 8.9 and 12.0.
SHARED_BYTES = 99 * 1024

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on the PATH")


@pytest.mark.parametrize(
    ("capability", "cases"),
    [
        ("80", "usual"),
        ("90", "usual"),
        *(
            pytest.param(number, "wide stacks inference half odd ones", marks=pytest.mark.full)
            for number in ("80", "90")
        ),
    ],
)
def test_triton_kernels_fit_in_shared_memory_and_registers(needs_triton, capability, cases):
    command = [sys.executable, "-m", "python_tests.gpu.compile_triton", capability, *cases.split()]
    kernels = list(map(json.loads, subprocess.check_output(command, cwd=ROOT, text=True).splitlines()))
    assert [kernel for kernel in kernels if kernel["spilled"] or kernel["shared"] > SHARED_BYTES] == []
    assert {kernel["kernel"] for kernel in kernels} >= launched_kernels() - (set() if "wide" in cases else {"_wide"})


def launched_kernels():
    """The names in calls of the form `_name[grid](...)`."""
    nodes = [node for path in KERNELS.glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    return {node.func.value.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript)}


@needs_nvcc
@pytest.mark.skipif(os.environ.get("FSL_FAST_NO_CUDA") == "1", reason="FSL_FAST_NO_CUDA is set")
class TestInstalledLibrary:
    def test_holds_code_for_each_architecture(self, needs_triton):
        import triton

        listed = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-lelf", library.find()], text=True)
        assert {"sm_75", "sm_80", "sm_90"} <= set(re.findall(r"sm_\d+", listed))

    def test_loads_and_refuses_bad_arguments_without_touching_a_gpu(self):
        rows, logits = torch.zeros(1, 2, dtype=torch.int64), torch.empty(1, 2, 1)
        words = library.encode([torch.ones(2, 3), rows, rows, rows, 1, -1.0, logits])
        with pytest.raises(ValueError, match="logistic_logits: c must be positive"):
            library.launch("logistic_logits", [0, 0, *words])

    def test_reports_the_errors_of_cuda(self):
        with pytest.raises(RuntimeError, match=r"probe: .*(driver|device)"):
            library.launch("probe", [1000, 0])


@needs_nvcc
@pytest.mark.full
def test_a_fault_in_a_cuda_kernel_fails_the_build_and_names_the_way_out(tmp_path):
    for name in "csrc", "fsl_fast":
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in "setup.py", "pyproject.toml", "CMakeLists.txt":
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "csrc" / "cuda" / "block.cuh").write_text("#error planted\n")

    def build(**variables):
        variables["FSL_FAST_NO_NATIVE"] = ""
        variables["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        command = [sys.executable, "setup.py", "build_ext", "--inplace"]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)

    failed = build(FSL_FAST_NO_CUDA="")
    assert failed.returncode and "planted" in failed.stdout and "set FSL_FAST_NO_CUDA=1" in failed.stderr
    assert build(FSL_FAST_NO_CUDA="1").returncode == 0
    assert [path.name.split(".")[0] for path in tmp_path.glob("*.so")] == ["_fsl_fast"]
