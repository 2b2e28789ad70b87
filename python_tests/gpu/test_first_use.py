"""Under "auto", a GPU kernel is checked when it is first used, and gives way to its reference if it is wrong or slow.

Most tests here have the CPU's kernels checked as a GPU's are, since those are quick. The emulated ones have the GPU's.
"""

import time
from collections import Counter
from inspect import getmodule

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fsl_fast import ops
from fsl_fast.common.progress import logger
from fsl_fast.diagnostics import doctor as doctoring
from fsl_fast.ops import dispatch, native, trials
from fsl_fast.ops.gpu import first_use, verdicts
from fsl_fast.ops.gpu.launching import LAUNCHERS
from fsl_fast.ops.trials import Call, EpisodeSizes, Input
from python_tests.ops.calls import CALLS, layer, train_layer
from python_tests.ops.cases import ROWS, make_episodes, with_gradients

RACE = first_use._race
DOCTORS_CALLS = [name for name, call in doctoring._calls(torch.float32).items() if call.op in LAUNCHERS]


@pytest.fixture(autouse=True)
def said(seeded_and_native, monkeypatch):
    """The warnings, with "auto" as the back end."""
    messages = []
    monkeypatch.setattr(logger, "warning", messages.append)
    with ops.backend("auto"):
        yield messages


@pytest.fixture
def tried(monkeypatch):
    """The calls that were checked. The CPU counts as a GPU, on which no reference is faster."""
    calls, compare = [], trials.compare
    monkeypatch.setitem(dispatch._first_use_checks, "cpu", first_use.approves)
    monkeypatch.setattr(first_use, "_race", lambda call, device: first_use.KERNEL)
    monkeypatch.setattr(trials, "compare", lambda call, device: (calls.append(call), compare(call, device))[1])
    return calls


@pytest.fixture
def kernels(monkeypatch):
    """Counts the calls of the CPU's kernels. `kernels.planted[name]` is given that kernel's last tensor to spoil."""
    counts, call = Counter(), native.call
    counts.planted = {}

    def counted(name, *arguments):
        counts[name] += 1
        call(name, *arguments)
        counts.planted.get(name, id)(arguments[-1])

    monkeypatch.setattr(native, "call", counted)
    return counts


def start_a_new_process():
    for kept in verdicts._answers, first_use._choices, first_use._unsettled, first_use._reported:
        kept.clear()


def step(name="prototype_logits", rows=ROWS, count=2, backend="auto"):
    """Scores and their gradient, for the same numbers each time."""
    torch.manual_seed(1)
    bank, episodes = CALLS[name].bank(rows), make_episodes([2, 1], 3, count)
    with ops.backend(backend):
        return with_gradients(lambda x: CALLS[name].run(x, episodes), [bank], torch.randn(count, 3, 2))


def raising(error):
    def spoil(_):
        raise error

    return spoil


@pytest.mark.parametrize(
    ("name", "planted"),
    [
        ("prototype_logits", "prototype_logits"),
        ("prototype_logits", "prototype_logits_backward"),
        ("dn4_logits", "dn4_logits_backward"),
    ],
)
def test_a_planted_wrong_kernel_falls_back_and_is_reported_once(emulated, route, tried, said, name, planted):
    launches = []

    def plant(launcher):
        def wrong(*arguments):
            launches.append(launcher.__name__)
            result = launcher(*arguments)
            result.view(-1)[-2:] += 0.01 * result.abs().max()
            return result

        return wrong if launcher.__name__ == planted else launcher

    route(plant)
    wanted = step(name, backend="reference")
    for _ in range(2):
        assert_close(step(name), wanted, rtol=0, atol=0)
    assert len(said) == len(tried) == len(launches) == 1
    assert f"{planted.removesuffix('_backward')} disagrees with its reference" in said[0]

    start_a_new_process()
    assert_close(step(name), wanted, rtol=0, atol=0)
    assert (len(said), len(tried), len(launches)) == (2, 1, 1)


@pytest.mark.full
@pytest.mark.parametrize("dtype", dispatch.KERNEL_DTYPES)
@pytest.mark.parametrize("name", DOCTORS_CALLS)
def test_sound_kernels_pass_with_room_to_spare(emulated, name, dtype):
    error, tolerance, failure = trials.compare(doctoring._calls(dtype)[name], torch.device("cpu"))
    assert failure is None
    assert error < tolerance / 2


@pytest.mark.native
class TestOnQuickKernels:
    @pytest.mark.parametrize("name", CALLS)
    def test_a_sound_kernel_is_checked_once_and_then_used(self, name, tried, kernels, said):
        call, episodes = CALLS[name], make_episodes([2, 1], 3, count=5)
        call.run(call.bank(), episodes)
        kernels.clear()
        call.run(call.bank(50), episodes[:3])
        start_a_new_process()
        call.run(call.bank(), episodes)
        assert (len(tried), kernels.total(), said) == (1, 2, [])

    def test_another_dtype_width_option_or_gradient_is_checked_too(self, tried):
        bank, episodes = torch.randn(ROWS, 8), make_episodes([2, 1], 3)
        for other in bank, bank.half(), bank[:, :7], bank.clone().requires_grad_():
            ops.prototype_logits(other, episodes)
        ops.prototype_logits(bank, episodes, "cosine")
        assert len(set(tried)) == 5

    def test_a_kernel_that_raises_falls_back(self, tried, kernels, said):
        kernels.planted["prototype_logits_backward"] = raising(RuntimeError("ptxas failed\n  at line 3"))
        assert_close(step(), step(backend="reference"), rtol=0, atol=0)
        assert len(said) == 1
        assert "failed (RuntimeError: ptxas failed at line 3)" in said[0]

    def test_native_is_unchecked(self, tried, kernels):
        kernels.planted["prototype_logits_backward"] = torch.Tensor.zero_
        assert not step(backend="native")[1].any()
        assert tried == []

    @pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("Triton Error [CUDA]: out of memory")])
    def test_running_out_of_memory_is_no_verdict(self, error, tried, kernels, said, private_cache):
        kernels.planted["prototype_logits"] = raising(error)
        assert_close(step(), step(backend="reference"), rtol=0, atol=0)
        assert list(private_cache.iterdir()) == []
        kernels.planted.clear()
        assert_close(step(), step(backend="native"), rtol=0, atol=0)
        assert (len(tried), said) == (2, [])

    def test_a_full_disk_holds_only_for_the_process(self, tried, kernels, said, private_cache):
        kernels.planted["prototype_logits"] = raising(OSError("No space left on device"))
        step(), step(rows=40)
        assert (len(tried), len(said), list(private_cache.iterdir())) == (1, 1, [])

    def test_the_callers_numbers_are_never_blamed(self, tried, kernels, said):
        assert ops.logistic_logits(torch.full((ROWS, 5), torch.nan), make_episodes([2, 1], 3), c=1e12).isnan().all()
        assert (kernels["logistic_logits"], said) == (2, [])

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    @pytest.mark.parametrize("term", ["mean", "slope"])
    def test_a_term_missing_from_a_gradient_shows(self, term, dtype, monkeypatch):
        def wrong(grad, z, gamma, *rest, backward=torch.ops.fsl_fast.bn_pool_relu_backward):
            dz, dgamma, dbeta, dskip = backward(grad, z, gamma, *rest)
            mean, inverse = rest[-2][:, None, None], rest[-1].rsqrt()[:, None, None]
            lost = dbeta[:, None, None] if term == "mean" else dgamma[:, None, None] * (z - mean) * inverse
            return (dz + lost * gamma[:, None, None] * inverse / z[:, 0].numel()).to(dtype), dgamma, dbeta, dskip

        monkeypatch.setattr(getmodule(ops.bn_pool_relu), "backward_operator", wrong)
        error, tolerance, _ = trials.compare(doctoring._calls(dtype)["bn_pool_relu"], torch.device("cpu"))
        assert error > 3 * tolerance

    def test_a_trial_leaves_no_trace_on_its_caller(self, tried, monkeypatch):
        def run():
            torch.manual_seed(0)
            running, parameters = (torch.zeros(5), torch.ones(5)), layer()

            def forward(*leaves):
                with torch.autocast("cpu", torch.bfloat16):
                    y = ops.linear_bn_relu(*leaves, *running, True)
                    assert torch.is_autocast_enabled("cpu")
                return y

            found = with_gradients(
                lambda *p: checkpoint(forward, *p, use_reentrant=False), parameters, torch.ones(12, 5)
            )
            with torch.inference_mode():
                scores = ops.linear_bn_relu(*parameters, *running, False)
                assert torch.is_inference_mode_enabled() and not torch.is_grad_enabled()
            return *found, scores, *running, torch.rand(3)

        checked = run()
        with ops.backend("native"):
            assert_close(checked, run(), rtol=0, atol=0)
        assert len(tried) == 2

    def test_no_trial_runs_in_a_capture(self, tried, kernels, monkeypatch):
        with monkeypatch.context() as capture:
            capture.setattr(first_use, "_recording", lambda device: True)
            step()
        assert (tried, kernels.total()) == ([], 0)
        step()
        start_a_new_process()
        kernels.clear()
        monkeypatch.setattr(first_use, "_recording", lambda device: True)
        step()
        assert kernels["prototype_logits"]

    @pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.full)])
    def test_compiled_code_follows_a_verdict_and_makes_none(self, dynamic, tried, kernels):
        def scores(*parameters):
            maps = train_layer(*parameters).view(ROWS, 2, 2, 2)
            bank = ops.bn_pool_relu(maps, parameters[3][:2], parameters[4][:2], slope=0.2).flatten(1)
            return ops.prototype_logits(bank, episodes) + ops.sgd_logits(bank, episodes, epochs=0)

        def compiled():
            torch.compiler.reset()
            kernels.clear()
            return torch.compile(scores, backend="eager", fullgraph=True, dynamic=dynamic)(*parameters)

        episodes, parameters = make_episodes([2, 1], 3), layer(ROWS, 7, 8)
        before = compiled()
        assert (tried, kernels.total()) == ([], 0)
        assert_close(scores(*parameters), before, rtol=1e-4, atol=1e-4)
        compiled()
        assert len(tried) == len(kernels) == 4

    def test_a_clearly_faster_reference_is_used_silently(self, tried, kernels, said, monkeypatch):
        monkeypatch.setattr(first_use, "_race", RACE)
        kernels.planted["prototype_logits"] = lambda _: time.sleep(0.03)
        step()
        start_a_new_process()
        kernels.clear()
        step()
        assert (kernels.total(), said) == (0, [])
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        step()
        assert kernels.total()

    @pytest.mark.parametrize("reference", [0.9, torch.OutOfMemoryError()], ids=["near", "out of memory"])
    def test_otherwise_the_kernel_stays(self, reference, tried, kernels, monkeypatch):
        times = [1.0, reference]
        monkeypatch.setattr(first_use, "_race", RACE)
        monkeypatch.setattr(
            first_use, "_seconds", lambda *_: raising(t)(0) if isinstance(t := times.pop(0), Exception) else t
        )
        step()
        kernels.clear()
        step()
        assert kernels.total() and times == []


def test_many_calls_make_few_classes_of_bounded_size():
    def scoring(items, queries, count):
        return Call("logistic_logits", (Input((count * 100, 640)),), EpisodeSizes(count, items, queries, 5))

    calls = [scoring(items, 100 - items, count) for items in range(25, 100) for count in (1, 600, 2000)]
    assert len({first_use.resized(call, timed=False) for call in calls}) <= 6
    for shape in (400, 64, 84, 84), (4, 16384, 11, 11):
        call = Call("bn_pool_relu", (Input(shape), Input(shape[1:2]), Input(shape[1:2]), None, None, None))
        for timed, most in (False, first_use.CHECKED_NUMBERS), (True, first_use.TIMED_NUMBERS):
            cut = torch.Size(first_use.resized(call, timed).first.shape)
            assert cut[1:] == shape[1:] and cut.numel() <= most


def maps_step(shape, dtype, skipped, pool):
    z = torch.randn(shape, device="cuda").to(dtype, memory_format=torch.channels_last).requires_grad_()
    vectors = [torch.ones(shape[1], device="cuda", requires_grad=i < 2) for i in range(4)]
    return ops.bn_pool_relu(z, *vectors, skip=z if skipped else None, slope=0.1 * skipped, pool=pool)


@pytest.mark.hardware
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_real_shapes_get_their_verdicts_and_then_never_wait(dtype, said, private_cache):
    """With `-s`, it prints the verdicts."""
    episodes = make_episodes([5] * 5, 75, count=4, rows=400).to("cuda")
    bank = torch.randn(400, 640, device="cuda", dtype=dtype, requires_grad=True)
    descriptors = torch.randn(400, 441, 64, device="cuda", dtype=dtype, requires_grad=True)
    weight = torch.linspace(-0.2, 0.2, 8, device="cuda")
    layers = [
        [t.to("cuda", dtype if t.ndim == 2 else None).requires_grad_() for t in layer(4000, n, n)] for n in (64, 640)
    ]

    def steps():
        ops.prototype_logits(bank, episodes), ops.dn4_logits(descriptors, episodes), ops.sgd_logits(bank, episodes)
        ops.transduce([bank], [bank[:, :8]], weight, weight[0], episodes)
        train_layer(*layers[0]), train_layer(*layers[1])
        maps_step((100, 64, 84, 84), dtype, False, "floor"), maps_step((4, 16384, 11, 11), dtype, True, "none")

    steps()
    ops.logistic_logits(bank / 25, episodes)
    answers = {key[2]: answer for key, answer in verdicts._answers.items() if key[0] == str(private_cache)}
    print(*(f"{answer:26}{question}" for question, answer in answers.items()), sep="\n")
    assert said == []
    assert [key for key in first_use._unsettled if key[0] == str(private_cache)] == []
    assert len(answers) >= 14
    torch.cuda.set_sync_debug_mode("error")
    try:
        steps()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.hardware
def test_a_capture_takes_the_reference_until_there_is_a_verdict(private_cache):
    bank, episodes = torch.randn(ROWS, 24, device="cuda"), make_episodes([2, 1], 3).to("cuda")
    with ops.backend("reference"):
        wanted = ops.prototype_logits(bank, episodes)
    for has_verdict in False, True:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = ops.prototype_logits(bank, episodes)
        graph.replay()
        assert_close(captured, wanted)
        assert (private_cache / "verdicts").exists() == has_verdict
        ops.prototype_logits(bank, episodes)
