"""The engine's layers against float64, in every build that can be run or emulated here."""

import multiprocessing
import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fsl_fast import InputError
from fsl_fast.common.extension import choose_instruction_set, engine_builds, usable
from fsl_fast.runtime import engine
from fsl_fast.runtime.engine import Engine, choose_engine, own_threads
from python_tests.ops import targets
from python_tests.ops.targets import AVX2, SANITIZERS
from python_tests.runtime import engine_cases as cases

pytestmark = pytest.mark.native

AMX = f"{AVX2} -DFSL_EMULATED_AMX=\\<emulated_amx.h\\>"
KERNELS = {
    "packed_shape",
    "pack",
    "embed_patches",
    "linear",
    "mlp",
    "attention",
    "layer_norm",
    "pack_points",
    "network",
}


def long(*values, **options):
    return pytest.param(*values, marks=pytest.mark.full, **options)


@pytest.mark.parametrize("rounds", [10, long(300)])
@pytest.mark.parametrize("build", engine_builds())
def test_build(build, rounds):
    assert cases.fuzz(build, rounds).keys() == KERNELS


@pytest.mark.skipif("avx2" not in usable, reason="this CPU lacks AVX2")
@pytest.mark.parametrize(
    ("build", "vector_bytes", "flags", "rounds"),
    [
        long("amx", 64, f"{AMX} -DFSL_BYTES", 3, id="amx-sample"),
        long("amx", 64, f"{AMX} -DFSL_BYTES", 60, id="amx"),
        long("amx_bfloat16", 64, f"{AMX} -DFSL_BFLOAT16", 60, id="amx_bfloat16"),
        long("zen", 64, f"{AVX2} -DFSL_WINOGRAD=3", 60, id="zen"),
        long("vnni", 64, AVX2, 60, id="vnni"),
        long("avx2", 32, f"{AVX2} -DFSL_WINOGRAD=2", 60, id="avx2"),
        long("baseline", 16, "", 60, id="baseline"),
    ],
)
def test_under_the_sanitizers(build, vector_bytes, flags, rounds, tmp_path):
    """AVX-512's 16 lanes are compiled for AVX2, and AMX's instructions are loops."""
    with targets.replayed(targets.build_replay(tmp_path, vector_bytes, f"{SANITIZERS} {flags}", engine=True)) as call:
        cases.fuzz(build, rounds, cases.through(call))


@pytest.mark.full
def test_threads_do_not_race(tmp_path):
    program = targets.build_replay(tmp_path, 16, "-O1 -g1 -fsanitize=thread", engine=True)
    with targets.replayed("setarch", "-R", program) as call:
        cases.fuzz("baseline", 15, cases.through(call))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="there it runs on the hardware")
@pytest.mark.parametrize(("optimisation", "rounds"), [("-O1", 2), long("-O3", 30)])
def test_neon(optimisation, rounds, tmp_path):
    targets.require("aarch64-linux-gnu-g++", "qemu-aarch64")
    flags = f"{optimisation} -static -march=armv8.2-a+dotprod -DFSL_BYTES"
    program = targets.build_replay(tmp_path, 16, flags, "aarch64-linux-gnu-g++", engine=True)
    with targets.replayed("qemu-aarch64", program) as call:
        cases.fuzz("neon", rounds, cases.through(call))


@pytest.mark.parametrize("name", cases.ACTIVATIONS)
def test_activations_are_more_exact_than_the_products(name):
    """Each z is a bias, and a layer of one input and one output rounds nothing."""
    layers, z = choose_engine("auto"), np.concatenate([np.linspace(-12, 12, 97), [-1e6, -300, 300, 1e6]], dtype="f")
    one, found = np.ones((1, 1), np.float32), np.zeros((len(z), 1, 1), np.float32)
    for x, bias in zip(found, z[:, None], strict=True):
        layers.add_mlp(x, layers.layer(0 * one, bias), None, name, layers.layer(one, 0 * bias))
    np.testing.assert_allclose(found.ravel(), cases.ACTIVATIONS[name](z.astype(float)), atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("build", engine_builds())
def test_a_deep_product_is_the_same_to_the_bit_in_a_tile_of_any_height(build):
    draw = cases.Draw(0, Engine(build))
    x, layer = draw.normal(17, 1000), draw.layer(1000, 70)[0]
    for rows in range(1, 17):
        np.testing.assert_array_equal(draw.engine.linear(x[:rows], layer), draw.engine.linear(x, layer)[:rows])


def product(threads):
    draw = cases.Draw(0, Engine(choose_engine("auto").build, own_threads(threads)))
    return draw.engine.linear(draw.normal(300, 500), draw.layer(500, 70)[0])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_its_threads_change_no_bit_and_serve_several_callers_and_a_forked_process():
    alone = product(1)
    with ThreadPoolExecutor(3) as callers:
        found = [product(3), *callers.map(product, [2, 5, 3, 2, 64])]
    with multiprocessing.get_context("fork").Pool(1) as child:
        found.append(child.apply_async(product, [3]).get(60))
    for one in found:
        np.testing.assert_array_equal(one, alone)


@pytest.mark.skipif(len(engine_builds()) < 2, reason="there is no other build")
def test_a_build_that_is_wrong_at_its_first_use_gives_way_to_the_next(monkeypatch, request):
    best, call, warnings = choose_engine("auto").build, engine.call, []

    def faulty(build, kernel, threads, *arguments):
        call(build, kernel, threads, *arguments)
        if build == best and kernel == "linear":
            arguments[-1][:, 32:] *= 1.02

    engine._passes_first_use.cache_clear()
    request.addfinalizer(engine._passes_first_use.cache_clear)
    monkeypatch.setattr(engine, "call", faulty)
    monkeypatch.setattr(engine.logger, "warning", warnings.append)
    assert choose_engine("auto").build == engine_builds()[engine_builds().index(best) + 1]
    assert len(warnings) == 1 and best in warnings[0]


@pytest.mark.parametrize("build", engine_builds())
def test_a_build_can_be_pinned(build, monkeypatch):
    monkeypatch.setenv("FSL_FAST_ISA", build)
    assert choose_engine("bfloat16").build.startswith(build) and choose_instruction_set() in usable
    assert choose_engine("float32") is None
    monkeypatch.setenv("FSL_FAST_ISA", "avx3")
    with pytest.raises(InputError, match="FSL_FAST_ISA"):
        choose_engine("auto")
