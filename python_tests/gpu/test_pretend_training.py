"""Every method on the pretend GPU: its step never waits, a graph can replay it, and `train` keeps the GPU fed."""

import copy
import dataclasses
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import fsl_fast
from fsl_fast.common.parts import seeded
from fsl_fast.common.progress import logger
from fsl_fast.methods import METHODS, EpisodicRecipe
from fsl_fast.store.checkpoints import LAST, read_checkpoint
from python_tests.gpu.pretend import graphs, waits
from python_tests.gpu.pretend.device import first_uses_checked
from python_tests.gpu.pretend.process import on_pretend_gpu
from python_tests.gpu.pretend.tensors import CPU, GPU
from python_tests.methods.cases import make_batch, make_method

PERTURBED = {"fwt": ("protonet", {"fwt": True}), "ata": ("tpn", {"ata": True, "ata_steps": 1, "ata_unfiltered": 0.0})}
CASES = {name: (name, {}) for name in METHODS} | PERTURBED
DRAW_ON_THE_GPU = {"ldp-net", "fwt", "ata"}
DRAW_ON_THE_HOST = {"ldp-net", "ata"}
# By then the trainer has tried and captured its step, for both of which it waits.
WARM_STEPS = 4


def quick(name):
    """One inner step makes the same calls as five."""
    return {"inner_steps": 1} if hasattr(METHODS[name].recipe_type, "inner_steps") else {}


def on_gpu(batch):
    moved = {name: getattr(batch, name).to(GPU) for name in ("images", "classes", "episodes", "answers")}
    return dataclasses.replace(batch, **moved)


def tensors_of(batch):
    episodes = batch.episodes
    return batch.images, batch.classes, batch.answers, episodes.support, episodes.labels, episodes.query


def another_batch():
    """With every one of its tensors unlike `make_batch`'s."""
    batch = make_batch(count=1)
    episodes = fsl_fast.Episodes(6 - batch.episodes.support, 1 - batch.episodes.labels, 6 - batch.episodes.query, 2)
    return dataclasses.replace(batch, classes=batch.classes + 1, episodes=episodes, answers=1 - batch.answers)


def descend(method, batch):
    method.zero_grad()
    loss = method.objective(batch)
    loss.backward()
    return loss


def outcome(method, loss):
    gradients = {name: parameter.grad for name, parameter in method.named_parameters() if parameter.grad is not None}
    return {name: x.detach().cpu() for name, x in {"loss": loss, **gradients, **dict(method.named_buffers())}.items()}


@pytest.mark.parametrize("case", CASES)
@on_pretend_gpu
def test_a_pretend_step_never_waits_and_replays_as_it_runs(case):
    name, settings = CASES[case]
    on_cpu = make_method(name, projector="full", **settings, **quick(name))
    eager, captured = (copy.deepcopy(on_cpu).to(GPU) for _ in range(2))
    batch = another_batch()
    sent = on_gpu(batch)
    with seeded(1, GPU), waits.recorded() as found:
        loss = descend(eager, sent)
        eager.after_step()
    assert found == []
    if case not in DRAW_ON_THE_GPU:
        with seeded(1, CPU):
            assert_close(loss.cpu(), on_cpu.objective(batch), rtol=1e-3, atol=1e-4)

    assert captured.capturable == (case not in DRAW_ON_THE_HOST)
    if captured.capturable:
        static = on_gpu(make_batch(count=1))
        hosts_draws = torch.get_rng_state()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed_loss = descend(captured, static)
        assert torch.equal(torch.get_rng_state(), hosts_draws)
        for target, source in zip(tensors_of(static), tensors_of(sent), strict=True):
            target.copy_(source)
        with seeded(1, GPU):
            graph.replay()
        assert_close(outcome(captured, replayed_loss), outcome(eager, loss), rtol=0, atol=0)


def train(data, out, name, steps, device="cuda", **settings):
    """The waits of each step, up to its `after_step`. The first step's include those of starting."""
    kind, counts = METHODS[name], []
    sizes = {"episodes_per_step": 1} if issubclass(kind.recipe_type, EpisodicRecipe) else {"batch": 6}
    sizes |= {"backbone": "conv64f", "image_size": 16, "way": 2, "shot": 1, "query": 2, "val_episodes": 2}
    after_step = kind.after_step

    def counted(method):
        after_step(method)
        counts.append(len(found))

    with (
        waits.recorded() as found,
        mock.patch.object(kind, "after_step", counted),
        mock.patch.object(logger, "warning") as warning,
    ):
        settings = {**sizes, **quick(name), "pretrain": False, "projector": "full", **settings}
        fsl_fast.train(data, out, method=name, steps=steps, epochs=1, device=device, **settings)
    warning.assert_not_called()  # as it would be if a graph or a kernel were given up
    assert len(counts) == steps
    return [found[start:end] for start, end in zip([0, *counts], counts, strict=False)]


@pytest.mark.parametrize("case", CASES)
@on_pretend_gpu
def test_pretend_training_never_waits_once_it_is_warm(case, stripes, tmp_path):
    name, settings = CASES[case]
    replays = graphs.CUDAGraph.replays
    by_step = train(stripes, tmp_path, name, WARM_STEPS + 2, **settings)
    assert by_step[WARM_STEPS:] == [[], []]
    assert (graphs.CUDAGraph.replays > replays) == (case not in DRAW_ON_THE_HOST)
    assert all(tensor.isfinite().all() for tensor in read_checkpoint(tmp_path / LAST)[1].values())


@on_pretend_gpu
def test_pretend_training_waits_only_for_its_log_lines(stripes, tmp_path):
    with first_uses_checked():
        by_step = train(stripes, tmp_path, "rfs", 43)
    counts = {step: len(found) for step, found in enumerate(by_step) if found and step >= WARM_STEPS}
    assert counts.keys() <= {20, 40} and all(count == 1 for count in counts.values())


@pytest.mark.parametrize("name", ["baseline", "dn4"])
@on_pretend_gpu
def test_pretend_training_ends_where_the_cpus_does(name, stripes, tmp_path):
    """One method for each optimiser. Adam magnifies the rounding of a gradient near zero, so its rate is low."""
    settings = {"precision": "float32", "lr": 1e-3 if name == "baseline" else 1e-5, "projector": "none"}
    for device in "cpu", "cuda":
        train(stripes, tmp_path / device, name, WARM_STEPS + 2, device, **settings)
    found, wanted = (read_checkpoint(tmp_path / device / LAST)[0].backbone.state_dict() for device in ("cuda", "cpu"))
    assert_close(found, wanted, rtol=1e-3, atol=1e-4)
