"""On the pretend GPU: graphs that cannot stand for their step, too little memory, and a run that diverges."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import fsl_fast
from fsl_fast.backbones import Backbone
from fsl_fast.common.progress import logger
from fsl_fast.heads import HEADS
from fsl_fast.ops.gpu.replay import CudaGraphStep
from fsl_fast.store.checkpoints import LAST, read_checkpoint
from python_tests.gpu.pretend.device import PROPERTIES
from python_tests.gpu.pretend.process import on_pretend_gpu
from python_tests.gpu.pretend.tensors import GPU
from python_tests.gpu.test_pretend_inference import evaluate
from python_tests.gpu.test_pretend_training import WARM_STEPS, train


@pytest.mark.parametrize("fault", [None, "waits", "freezes a number"])
@on_pretend_gpu
def test_a_pretend_graph_is_used_only_if_it_equals_its_step(fault):
    total, calls = torch.zeros(3, device=GPU), []

    def step(x):
        if fault == "waits":
            x.sum().item()
        total.add_(x * (len(calls) if fault == "freezes a number" else 1))
        return [2 * x]

    graphed = CudaGraphStep(step, lambda: [total], GPU)
    with mock.patch.object(logger, "warning") as warning:
        for number in range(5):
            calls.append(number)
            assert graphed(torch.full_like(total, number))[0].tolist() == [2 * number] * 3
    assert total.tolist() == [40 if fault == "freezes a number" else 10] * 3
    assert (warning.call_count, len(graphed.graphs)) == ((1, 0) if fault else (0, 1))


def with_room_for(most, owner, method):
    """The method runs out of memory when its first argument, or its second, counts more than `most`."""
    plain = getattr(owner, method)

    def limited(self, first, second):
        if len(first if torch.is_tensor(first) else second) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return plain(self, first, second)

    return mock.patch.object(owner, method, limited)


@on_pretend_gpu
def test_pretend_eval_halves_its_batches_until_they_fit(small_run, stripes):
    wanted = evaluate(small_run, stripes, "cpu", episodes=9)[0]
    with with_room_for(5, Backbone, "extract"), with_room_for(3, HEADS["prototype"], "forward"):
        assert_close(evaluate(small_run, stripes, "cuda", episodes=9)[0], wanted, rtol=1e-3, atol=1e-3)
    with with_room_for(0, HEADS["prototype"], "forward"), pytest.raises(torch.OutOfMemoryError):
        evaluate(small_run, stripes, "cuda")


@on_pretend_gpu
def test_what_does_not_fit_on_the_pretend_gpu_is_sent_in_parts_without_waiting(small_run, stripes, tmp_path):
    wanted = evaluate(small_run, stripes, "cuda")[0]
    train(stripes, tmp_path / "resident", "rfs", WARM_STEPS + 2)
    with mock.patch.object(torch.cuda, "mem_get_info", lambda device: (100, PROPERTIES.total_memory)):
        assert_close(evaluate(small_run, stripes, "cuda")[0], wanted)
        assert train(stripes, tmp_path / "sent", "rfs", WARM_STEPS + 2)[WARM_STEPS:] == [[], []]
    assert_close(*(read_checkpoint(tmp_path / run / LAST)[1] for run in ("sent", "resident")), rtol=0, atol=0)


@on_pretend_gpu
def test_a_pretend_run_that_diverges_names_the_cpus_step_and_saves_nothing_of_it(stripes, tmp_path):
    messages = []
    for device in "cpu", "cuda":
        with pytest.raises(fsl_fast.InputError, match="not finite at step") as raised:
            train(stripes, tmp_path / device, "baseline", 8, device, lr=1e30, clip=0, precision="float32")
        messages.append(str(raised.value))
        assert all(tensor.isfinite().all() for tensor in read_checkpoint(tmp_path / device / LAST)[1].values())
    assert messages[0] == messages[1]
