import pytest

from fsl_fast.common.extension import usable
from fsl_fast.ops import native
from python_tests.ops import targets
from python_tests.ops.fuzzer import fuzz

pytestmark = pytest.mark.native


def assert_each_kernel_answered_and_refused(outcomes):
    module = getattr(native.extension, native.instruction_set)
    for name in {name for name in dir(module) if not name.startswith("_")} - {"multiply_adds"}:
        assert 0 < outcomes[name, "answered"] < outcomes[name, "made"], name


@pytest.mark.parametrize("calls", [2000, pytest.param(20_000, marks=pytest.mark.full)])
def test_installed_extension(calls):
    assert_each_kernel_answered_and_refused(fuzz(native.call, calls, seed=1))


@pytest.mark.skipif("avx2" not in usable, reason="this CPU lacks AVX2")
@pytest.mark.full
@pytest.mark.parametrize("calls", [pytest.param(2000, id="sample"), 100_000])
def test_under_the_sanitizers(built, calls):
    with targets.replayed(built(64, f"{targets.SANITIZERS} {targets.AVX2}")) as call:
        assert_each_kernel_answered_and_refused(fuzz(call, calls, seed=2))


def swallows_refusals(name, *arguments, call=native.call):
    try:
        call(name, *arguments)
    except ValueError:
        return


def is_slightly_wrong(name, *arguments, call=native.call):
    call(name, *arguments)
    if name == "conv3x3_weight_gradient":
        arguments[-1].mul_(1.01)


@pytest.mark.parametrize("faulty", [swallows_refusals, is_slightly_wrong])
def test_the_fuzzer_finds_a_planted_fault(faulty):
    with pytest.raises(AssertionError):
        fuzz(faulty, 2000, seed=1)
