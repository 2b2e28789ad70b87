"""Whole jobs on a GPU, against the same jobs on the CPU."""

import logging
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import fsl_fast
from fsl_fast import adapt, backbones, ops
from fsl_fast.adapt import arrangement, finetune
from fsl_fast.common.progress import logger
from fsl_fast.heads import HEADS
from fsl_fast.methods import METHODS
from fsl_fast.ops.gpu.replay import CudaGraphStep
from fsl_fast.store.checkpoints import LAST, read_checkpoint
from fsl_fast.store.curves import read_curves
from fsl_fast.training.trainer import Trainer
from python_tests.heads.cases import LEARNED
from python_tests.ops.cases import relative_error

pytestmark = pytest.mark.hardware

EPISODES = {"way": 3, "shot": 2, "query": 4}


@pytest.fixture(autouse=True)
def complaints(monkeypatch, tmp_path_factory):
    """The warnings that are logged, of which a test must leave none. All tests share their kernels' verdicts."""
    monkeypatch.setenv("FSL_FAST_CACHE", str(tmp_path_factory.getbasetemp().parent / "gpu-cache"))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    found, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: found.append(record.getMessage())
    monkeypatch.setattr(logger, "handlers", [handler])
    with ops.backend("auto"):
        yield found
    assert found == []


def agreement(found, wanted):
    """The share of episodes with the same accuracy."""
    return np.mean([np.equal(a["per_episode"], b["per_episode"]) for a, b in zip(found, wanted, strict=True)])


@pytest.mark.parametrize("name", METHODS)
def test_a_method_trains_without_waiting_and_tests_as_on_the_cpu(name, train_small, stripes, tmp_path):
    take_step = Trainer.take_step

    def watched(trainer, step):
        torch.cuda.set_sync_debug_mode("error" if step >= 2 else "default")
        try:
            return take_step(trainer, step)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with mock.patch.object(Trainer, "take_step", watched):
        run = train_small(tmp_path, name, steps=5, projector="full", pretrain=False, lr=1e-3, device="cuda")
    options = {"adapter": "finetune:epochs=2,lr=0.0001" if name == "tmhfs" else None, "episodes": 10, **EPISODES}
    found, wanted = (fsl_fast.evaluate(run, stripes / "test", device=device, **options) for device in ("cuda", "cpu"))
    assert agreement(found, wanted) >= 0.8


@pytest.mark.parametrize("name", ["baseline", "dn4"])
def test_a_run_that_changes_device_follows_the_cpus(name, train_small, tmp_path):
    """One method for each optimiser."""
    settings = {"precision": "float32", "schedule": "constant", "lr": 1e-3, "epochs": 1, "val_episodes": 0}
    for steps, device in (3, "cpu"), (8, "cuda"), (12, "cuda"), (14, "cpu"):
        train_small(tmp_path / "moved", name, steps=steps, device=device, resume=True, **settings)
        train_small(tmp_path / "stayed", name, steps=steps, resume=True, **settings)
    found, wanted = ([point["loss"] for point in read_curves(tmp_path / run)] for run in ("moved", "stayed"))
    assert_close(found, wanted, rtol=1e-2, atol=0)
    found, wanted = (read_checkpoint(tmp_path / run / LAST)[0].backbone.state_dict() for run in ("moved", "stayed"))
    assert max(relative_error(found[key], wanted[key]) for key in wanted if key.endswith("conv.weight")) < 0.02


def test_heads_score_as_on_the_cpu(small_run, stripes):
    names = [name for name in HEADS if name not in (*LEARNED, "tuned", "dn4")] + ["mct", "dn4:k=1"]
    options = {"head": names, "episodes": 20, **EPISODES}
    found, wanted = (
        fsl_fast.evaluate(small_run, stripes / "test", device=where, **options) for where in ("cuda", "cpu")
    )
    assert {
        a["head"]: agreement([a], [b]) for a, b in zip(found, wanted, strict=True) if agreement([a], [b]) < 0.9
    } == {}


@pytest.mark.parametrize("adapter", [None, "finetune:epochs=4"])
def test_a_classifier_of_the_gpu_predicts_alike_on_the_cpu_and_in_onnx(adapter, small_run, stripes, tmp_path):
    file, images = tmp_path / "classifier.safetensors", stripes / "val"
    fitted = fsl_fast.fit(stripes / "test", file, model=small_run, adapter=adapter, folds=2, device="cuda")
    fsl_fast.export(file, tmp_path / "classifier.onnx")
    for other in file, tmp_path / "classifier.onnx":
        found = fsl_fast.predict(other, images, device="cpu").probabilities
        assert_close(found, fitted.predict_proba(images), rtol=0, atol=1e-3)


@pytest.mark.parametrize(("lanes", "width"), [(2, 1), (1, 2), (2, 2)])
def test_captured_lanes_equal_each_episode_alone(lanes, width, monkeypatch):
    backbone = backbones.create("conv64f", dropout=0.2).to("cuda", torch.float64)
    labels = torch.tensor([0, 1, 2, 1, 0], device="cuda")
    images = torch.randn(7, 5, 3, 16, 16, dtype=torch.float64, device="cuda")
    support_sets = [adapt.SupportSet(support, labels, 3, seed) for seed, support in enumerate(images)]

    def tuned(*how):
        monkeypatch.setattr(finetune, "arrange", lambda *_: arrangement.Arrangement(*how))
        return [one.state_dict() for one in adapt.create("finetune", epochs=4, lr=0.001).each(backbone, support_sets)]

    assert_close(tuned(lanes, width, True), tuned(1, 1, False), rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("fault", ["waits", "freezes a number", "is refused by CUDA"])
def test_a_step_that_no_graph_can_stand_for_runs_eagerly(fault, complaints):
    total, calls = torch.zeros(3, device="cuda"), []

    def step(x):
        if fault == "waits":
            x.sum().item()
        if fault == "is refused by CUDA":
            torch.cuda.current_stream().query()
        total.add_(x * (len(calls) if fault == "freezes a number" else 1))
        return [torch.rand_like(x)]

    graphed = CudaGraphStep(total.device)
    for number in range(5):
        calls.append(number)
        graphed.take(step, lambda: [total], torch.full_like(total, number))
    assert total.tolist() == [40 if fault == "freezes a number" else 10] * 3
    assert "without a CUDA graph" in complaints.pop()
    torch.cuda.empty_cache()
