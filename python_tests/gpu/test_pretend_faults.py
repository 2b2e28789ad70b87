"""On the pretend GPU: graphs that cannot stand for their step, too little memory, and a run that diverges."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import fsl_fast
from fsl_fast import adapt, backbones
from fsl_fast.adapt import arrangement, lane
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


@pytest.mark.parametrize("fault", [None, "waits", "freezes a number", "draws on the CPU"])
@on_pretend_gpu
def test_a_pretend_graph_is_used_only_if_it_equals_its_step(fault):
    total, calls = torch.zeros(3, device=GPU), []

    def step(x):
        if fault == "waits":
            x.sum().item()
        if fault == "draws on the CPU":
            torch.rand(())
        total.add_(x * (len(calls) if fault == "freezes a number" else 1))
        return [2 * x]

    graphed = CudaGraphStep(GPU)
    with mock.patch.object(logger, "warning") as warning:
        for number in range(5):
            calls.append(number)
            assert graphed.take(step, lambda: [total], torch.full_like(total, number))[0].tolist() == [2 * number] * 3
    assert total.tolist() == [40 if fault == "freezes a number" else 10] * 3
    assert (warning.call_count, len(graphed.graphs)) == ((1, 0) if fault else (0, 1))


def arranged(backbone, episodes=16):
    """With a clock by which the wide stack wins."""

    def trial(*arguments, plain=arrangement._trial):
        return 1 / arguments[-1].width, plain(*arguments)[1]

    support = adapt.SupportSet(torch.randn(2, 3, 8, 8, device=GPU), torch.arange(2, device=GPU), 2, 0)
    start = adapt.create("finetune", epochs=1).draw(support, 4)
    with mock.patch.multiple(arrangement, _trial=trial, TIMED_STEPS=1, MOST_LANES=2):
        return arrangement.arrange(backbone.to(GPU), start, lane.Descent(2, 0.01, 0.01, "float32"), episodes)


class Small(Backbone):
    name, options = "small", {}

    def __init__(self, change=lambda maps: maps):
        super().__init__()
        self.conv, self.change = torch.nn.Conv2d(3, 4, 3), change

    def run(self, images, depth):
        return self.change(self.conv(images)).mean((2, 3)), []


@on_pretend_gpu
def test_pretend_episodes_are_stacked_only_while_that_changes_nothing():
    assert arranged(Small()) == (2, 8, True)
    assert arranged(Small(lambda maps: maps.softmax(1))) == (2, 1, True)  # under the name that has a verdict
    assert arranged(Small(lambda maps: maps * float(torch.rand(()) < 0.99))) == (1, 1, False)

    def wrong_gradient_when_stacked(maps):
        return maps if maps.shape[1] == 4 else 2 * maps.detach() - maps

    with mock.patch.object(logger, "warning") as warning:
        assert arranged(Small(wrong_gradient_when_stacked), episodes=8) == (2, 1, True)
    assert "none will be stacked" in warning.call_args.args[0]


@on_pretend_gpu
def test_pretend_lanes_are_freed_without_a_collection():
    adapter, backbone = adapt.create("finetune", epochs=1), backbones.create("conv64f").to(GPU)
    support = adapt.SupportSet(torch.randn(2, 3, 16, 16, device=GPU), torch.arange(2, device=GPU), 2, 0)
    gc.disable()
    try:
        lanes = list(map(weakref.ref, adapter.lanes_for(backbone, adapter.draw(support, 64), 2)))
        assert [one() for one in lanes] == [None, None]
    finally:
        gc.enable()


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
