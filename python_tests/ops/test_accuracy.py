"""Every op against float64, on every instruction set that can be run or emulated here."""

import platform

import pytest

from fsl_fast import ops
from fsl_fast.common.extension import usable
from fsl_fast.ops import native
from python_tests.ops import properties, targets
from python_tests.ops.properties import PROPERTIES, fuzz
from python_tests.ops.targets import AVX2, SANITIZERS

needs_avx2 = pytest.mark.skipif("avx2" not in usable, reason="this CPU lacks AVX2")


def amounts(quick, full):
    return pytest.mark.parametrize("examples", [quick, pytest.param(full, marks=pytest.mark.full)])


def fuzz_all(monkeypatch, call, examples):
    monkeypatch.setattr(native, "call", call)
    for check in PROPERTIES:
        fuzz(check, examples)


@pytest.mark.native
@amounts(20, 400)
@pytest.mark.parametrize("check", PROPERTIES)
@pytest.mark.parametrize("instruction_set", usable)
def test_kernel(monkeypatch, instruction_set, check, examples):
    monkeypatch.setattr(native, "instruction_set", instruction_set)
    fuzz(check, examples)


@pytest.mark.parametrize("instruction_set", usable)
def test_dn4_on_long_sums(monkeypatch, instruction_set):
    monkeypatch.setattr(native, "instruction_set", instruction_set)
    properties.dn4_logits_on_long_sums()


@amounts(15, 200)
@pytest.mark.parametrize("check", [properties.prototype_logits, properties.transduce, properties.dn4_logits])
def test_reference(check, examples):
    with ops.backend("reference"):
        fuzz(check, examples)


@needs_avx2
@pytest.mark.parametrize(
    ("vector_bytes", "flags", "examples"),
    [
        # No emulator has AVX-512. Its source, built for AVX2, tests all that depends on having 16 lanes.
        pytest.param(64, f"{SANITIZERS} {AVX2}", 10, id="16-lanes-sanitized-sample", marks=pytest.mark.full),
        pytest.param(64, f"{SANITIZERS} {AVX2}", 100, id="16-lanes-sanitized", marks=pytest.mark.full),
        pytest.param(64, f"-O3 {AVX2}", 100, id="16-lanes", marks=pytest.mark.full),
        pytest.param(32, f"{SANITIZERS} {AVX2}", 100, id="avx2-sanitized", marks=pytest.mark.full),
        pytest.param(16, SANITIZERS, 100, id="baseline-sanitized", marks=pytest.mark.full),
    ],
)
def test_other_build(monkeypatch, built, vector_bytes, flags, examples):
    with targets.replayed(built(vector_bytes, flags)) as call:
        fuzz_all(monkeypatch, call, examples)


@pytest.mark.full
@pytest.mark.native
def test_threads_do_not_race(monkeypatch, tmp_path):
    program = targets.build_replay(tmp_path, 16, "-O1 -g1 -fsanitize=thread")
    with targets.replayed("setarch", "-R", program) as call:  # ThreadSanitizer needs fixed addresses
        fuzz_all(monkeypatch, call, 30)


@amounts(6, 60)
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulated CPUs stand in for those that x86-64 is not")
@pytest.mark.native
class TestEmulated:
    def test_neon(self, monkeypatch, tmp_path, examples):
        targets.require("aarch64-linux-gnu-g++", "qemu-aarch64")
        optimisation = "-O3" if examples > 6 else "-O1"  # the sample's time goes to compiling
        program = targets.build_replay(tmp_path, 16, f"{optimisation} -static", "aarch64-linux-gnu-g++")
        with targets.replayed("qemu-aarch64", program) as call:
            fuzz_all(monkeypatch, call, examples)

    def test_installed_extension_on_a_cpu_without_avx(self, monkeypatch, examples):
        targets.require("qemu-x86_64")
        monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # it would hold NumPy to the host's instructions
        with targets.extension_under("qemu-x86_64", "-cpu", "Nehalem") as (call, usable):
            assert usable == ("baseline",)
            fuzz_all(monkeypatch, call, examples)
