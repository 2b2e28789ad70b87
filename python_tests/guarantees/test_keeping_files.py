"""A job deletes only what fsl_fast wrote, and only once its replacement is safe."""

import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import fsl_fast
from fsl_fast import InputError
from fsl_fast.common.files import trim
from fsl_fast.diagnostics import demo
from fsl_fast.store.checkpoints import BEST, LAST
from fsl_fast.store.curves import CURVES, read_curves
from fsl_fast.store.models import load_model
from fsl_fast.training.runs import REPLACEMENT
from fsl_fast.training.trainer import Trainer
from python_tests import processes
from python_tests.backbones.test_libfewshot import conv64f, saved, trained
from python_tests.classifier.classifier_cases import listed
from python_tests.processes import assert_same_run, before_call, command, fill_disk, run, send, together

KILL = partial(send, signal.SIGKILL)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.fixture
def old(small_run, tmp_path):
    return shutil.copytree(small_run, tmp_path / "run")


def test_training_keeps_the_users_files_in_its_folder(train_small, stripes, tmp_path):
    with SummaryWriter(tmp_path / "tensorboard") as board:
        board.add_scalar("loss", 0.5, 2)  # the run's own tag and step
    (tmp_path / "tensorboard" / "notes.txt").write_text("mine")
    (tmp_path / "tensorboard" / "settings.toml").write_text("lr = 0.02")
    (tmp_path / "classes.txt").write_text("train0\ntrain1\ntrain2\ntrain3\n")
    mine = contents(tmp_path)
    options = {"config": tmp_path / "tensorboard" / "settings.toml", "classes": tmp_path / "classes.txt"}
    for overwrite in False, True:
        train_small(tmp_path, overwrite=overwrite, **options)
        assert mine.items() <= contents(tmp_path).items()


@pytest.mark.parametrize("as_released", [False, True])
def test_overwrite_leaves_nothing_of_the_old_run(as_released, train_small, old):
    if as_released:  # by SummaryWriter, whose files have no suffix of ours
        shutil.rmtree(old / "tensorboard")
        with SummaryWriter(old / "tensorboard") as board:
            board.add_scalar("loss", read_curves(old)[0]["loss"], read_curves(old)[0]["step"])
    before = contents(old)
    train_small(old, overwrite=True, seed=1, steps=6, epochs=2, val_episodes=0)
    assert {str(path) for path in before.keys() & contents(old).keys()} == {LAST, CURVES}
    losses = {point["step"]: point["loss"] for point in read_curves(old)}
    board = EventAccumulator(str(old / "tensorboard")).Reload()
    assert list(losses) == [3, 6]
    assert {event.step: event.value for event in board.Scalars("loss")} == pytest.approx(losses)


def test_overwrite_takes_a_run_of_format_1_a_damaged_run_and_no_steps(train_small, old, tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "store" / "run-1", tmp_path / "stored")
    os.truncate(old / LAST, 100_000)
    for folder in stored, old:
        assert load_model(train_small(folder, overwrite=True, steps=0, seed=5)).training["settings"]["seed"] == 5


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (BEST, safetensors.torch.save({"weight": torch.ones(3)})),
        (LAST, b"mine"),
        (CURVES, b'{"step":1,"reward":2}\n'),
        (CURVES, b"mine"),
        ("tensorboard", b"mine"),
    ],
)
def test_a_users_file_with_the_name_of_a_runs_is_never_replaced(name, content, train_small, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} was not written by fsl_fast"):
        train_small(tmp_path, overwrite=True)
    assert contents(tmp_path) == {Path(name): content}


def test_pretraining_is_replaced_only_when_told_to(train_small, small_run, tmp_path):
    before = contents(shutil.copytree(small_run, tmp_path / "pretraining"))
    with pytest.raises(InputError, match="pretraining already holds a run"):
        train_small(tmp_path, "mtl")
    train_small(tmp_path, "mtl", init=tmp_path / "pretraining", overwrite=True)
    assert contents(tmp_path / "pretraining") == before
    train_small(tmp_path, "mtl", overwrite=True)
    assert load_model(tmp_path / "pretraining").training["settings"]["method"] == "baseline"


@pytest.mark.parametrize("role", ["init", "teacher"])
def test_a_run_does_not_replace_the_one_that_it_learns_from(role, train_small, old, tmp_path):
    before = contents(old)
    (tmp_path / "link").symlink_to(old)
    for source in old, old / LAST, tmp_path / "link":
        with pytest.raises(InputError, match="is an input of this job"):
            train_small(old, "rfs", overwrite=True, **{role: source})
    assert contents(old) == before


@pytest.mark.parametrize(
    ("more", "fault", "status"),
    [
        ("", partial(fill_disk, 100_000), 2),
        ("", partial(before_call, Trainer, "take_step", 3, partial(fill_disk, 100_000)), 2),
        ("--set lr=1e30 --set clip=0", tuple, 2),
        ("", partial(before_call, Trainer, "take_step", 3, partial(divmod, 1, 0)), 1),
        ("", partial(before_call, Trainer, "take_step", 3, KILL), -9),
    ],
    ids=["full at once", "full later", "diverging", "crash", "kill"],
)
def test_the_old_run_outlives_a_replacement_that_saved_nothing(more, fault, status, stripes, old):
    before = contents(old)
    output = run(processes.training(stripes, old, f"--overwrite {more}"), fault, status=status)
    if status == -9:
        run(processes.training(stripes, old), status=2)  # it clears away what the killed job left
    else:
        assert "still holds the old one" in output
    assert contents(old) == before


@pytest.mark.parametrize(
    ("owner", "function", "call", "action", "status"),
    [
        (Trainer, "take_step", 2, partial(send, signal.SIGTERM), 143),
        ("fsl_fast.training.trainer", "finish_replacement", 1, KILL, -9),
        ("shutil", "move", 1, KILL, -9),  # with the curves in place, and the checkpoint not yet
    ],
)
def test_a_replacement_that_was_stopped_is_resumed(owner, function, call, action, status, stripes, old, unbroken):
    run(
        processes.training(stripes, old, "--overwrite"),
        partial(before_call, owner, function, call, action),
        status=status,
    )
    run(processes.training(stripes, old, "--resume"))
    assert_same_run(old, unbroken)
    assert not (old / REPLACEMENT).exists()


def test_several_processes_replace_a_run(stripes, old, tmp_path):
    together(command, processes.training(stripes, old, "--overwrite"))
    together(command, processes.training(stripes, tmp_path / "fresh"))
    assert_same_run(old, tmp_path / "fresh")


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_an_out_that_is_an_input_is_refused_under_any_name(link, stripes, old, tmp_path):
    images = shutil.copytree(stripes / "test", tmp_path / "images")
    paths, labels = listed(images, range(2))
    table = tmp_path / "table.csv"
    table.write_text("path,label\n" + "".join(f"{path},{label}\n" for path, label in zip(paths, labels, strict=True)))
    weights, fitted = saved(tmp_path, trained(conv64f)[0]), tmp_path / "fitted"
    fitted.write_text("it is refused before it is read")
    jobs = [
        (weights, partial(fsl_fast.import_weights, weights)),
        (table, partial(fsl_fast.fit, table, model=old)),
        (old / BEST, partial(fsl_fast.fit, images, model=old)),
        (paths[3], partial(fsl_fast.predict, fitted, images)),
        (fitted, partial(fsl_fast.predict, fitted, images)),
        (old / LAST, partial(fsl_fast.export, old)),
    ]
    for number, (source, job) in enumerate(jobs):
        before, out = source.read_bytes(), tmp_path / f"link{number}" if link else source
        if link:
            link(source, out)
        with pytest.raises(InputError, match="is an input of this job"):
            job(out, overwrite=True)
        assert source.read_bytes() == out.read_bytes() == before


def test_reports_spare_files_that_only_quote_one(small_run, stripes, tmp_path):
    evaluate = partial(fsl_fast.evaluate, small_run, stripes / "test", query=2, out=tmp_path)
    evaluate(episodes=2)
    for name in "report.md", "report.tex", "accuracy.csv":
        (tmp_path / name).write_bytes(b"My notes\n" + (tmp_path / name).read_bytes())
    before = contents(tmp_path)
    evaluate(episodes=3)
    changed = {str(name) for name, content in before.items() if content != (tmp_path / name).read_bytes()}
    assert "report.html" in changed
    assert not changed & {"report.md", "report.tex", "accuracy.csv"}


def test_the_demo_adds_nothing_to_a_users_images(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "DRAWINGS", 1)
    (tmp_path / "digits" / "7").mkdir(parents=True)
    Image.new("L", (8, 8)).save(tmp_path / "digits" / "7" / "scan.png")
    with pytest.raises(InputError, match=r"scan\.png is not the demo's"):
        fsl_fast.demo(tmp_path)
    assert len(contents(tmp_path)) == 1


def test_a_full_cache_loses_only_its_own_files(small_run, stripes, private_cache):
    folders = [private_cache / name for name in ("banks", "scans", "strips")]
    for folder in folders:
        folder.mkdir()
        (folder / "holiday.jpg").write_text("mine")
    fsl_fast.evaluate(small_run, stripes / "test", query=2, episodes=2, out=private_cache / "results")
    for folder in folders:
        assert len(contents(folder)) > 1
        trim(folder, 0)
        assert contents(folder) == {Path("holiday.jpg"): b"mine"}
