"""Jobs in processes of their own, which are killed, interrupted, or denied their disk."""

import ctypes
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time
from functools import partial

import pytest

import fsl_fast
from fsl_fast.features.bank import Bank
from fsl_fast.store.checkpoints import LAST
from fsl_fast.store.models import load_model
from fsl_fast.store.results import Journal, read_rows
from fsl_fast.training import trainer, training
from fsl_fast.training.trainer import Trainer
from python_tests import processes
from python_tests.data.samples import tree
from python_tests.processes import (
    Process,
    assert_same_run,
    before_call,
    command,
    fill_disk,
    handle_ctrl_c,
    predictions,
    run,
    send,
)

TUNED = "--adapter finetune:epochs=2 --head tuned --head prototype"


def step_of(folder):
    return load_model(folder / LAST).training["progress"]["step"]


def figures(folder):
    return predictions(folder), [(row["key"], row["per_episode"]) for row in read_rows(folder)]


def timed(words, report, moment):
    """Moments are in processor time, so that a busy machine does not bring them all forward to the start."""

    def kill():
        while time.process_time() < began + moment:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGKILL)

    began, trainer.SECONDS_BETWEEN_CHECKPOINTS = time.process_time(), 0  # so that resumes start within epochs
    threading.Thread(target=kill, daemon=True).start()
    try:
        command(words)
    finally:
        report.write_text(str(time.process_time() - began))


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.full)])
@pytest.mark.parametrize("verb", ["train", "eval", "study"])
def test_killed_at_random_moments_and_resumed(verb, kills, stripes, small_run, tmp_path):
    def job(name, moment):
        out = tmp_path / name
        words = {
            "train": lambda: processes.training(stripes, out, "--resume"),
            "eval": lambda: processes.evaluation(small_run, stripes / "test", out, TUNED),
            "study": lambda: processes.study(stripes, out),
        }[verb]()
        return Process(timed, words, tmp_path / "seconds", moment, FSL_FAST_CACHE=f"{out}-cache")

    job("whole", 1e9).ends_with(0)
    seconds, chance = float((tmp_path / "seconds").read_text()), random.Random(0)
    for kill in range(kills):
        moment = seconds * (kill + chance.random()) / kills
        while job(str(kill), moment).ends_with(0, -signal.SIGKILL) == 0:  # this time it was quicker
            shutil.rmtree(tmp_path / str(kill))
            moment *= 0.9
        job(str(kill), 1e9).ends_with(0)
        found, wanted = tmp_path / str(kill), tmp_path / "whole"
        for last in wanted.glob(f"**/{LAST}"):
            assert_same_run(found / last.parent.relative_to(wanted), last.parent)
        if verb != "train":
            assert figures(found) == figures(wanted)


@pytest.mark.parametrize(
    ("function", "call", "signals", "status", "saved"),
    [
        ("load", 6, [signal.SIGTERM, signal.SIGTERM], 143, 6),
        ("load", 6, [signal.SIGINT], 130, 6),
        ("load", 6, [signal.SIGINT, signal.SIGINT], 130, 4),
        ("validate", 3, [signal.SIGTERM], 143, 12),
        ("save", 4, [signal.SIGKILL], -9, 4),  # between the first validation's best checkpoint and its last
    ],
)
def test_a_signal_stops_training_with_its_step_saved(
    function, call, signals, status, saved, stripes, unbroken, tmp_path
):
    interruption = partial(before_call, Trainer, function, call, partial(send, *signals))
    output = run(processes.training(stripes, tmp_path), handle_ctrl_c, interruption, status=status)
    assert "Traceback" not in output
    assert step_of(tmp_path) == saved
    run(["train", "--data", stripes, "--out", tmp_path, "--resume", "--device", "cpu"])
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_stops_an_evaluation_with_its_episodes_saved(number, status, small_run, stripes, tmp_path):
    words = processes.evaluation(small_run, stripes / "test", tmp_path, "--adapter finetune:epochs=1")
    output = run(words, handle_ctrl_c, partial(before_call, Journal, "extend", 4, partial(send, number)), status=status)
    assert "Traceback" not in output
    assert [text.count("\n") for text in predictions(tmp_path).values()] == [3]


def test_a_study_stopped_in_a_runs_last_validation_goes_back_to_it(stripes, tmp_path):
    run(processes.study(stripes, tmp_path / "whole"))
    words = processes.study(stripes, tmp_path / "broken")
    run(words, partial(before_call, Trainer, "validate", 2, partial(send, signal.SIGTERM)), status=143)
    run(words)
    for folder in (tmp_path / "whole" / "runs").iterdir():
        assert_same_run(tmp_path / "broken" / "runs" / folder.name, folder)


def obey_permissions():
    """Root may write anywhere, until it gives up its capabilities."""
    if os.geteuid() == 0 and sys.platform == "linux":
        version_3, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(version_3, none) == 0


def test_a_full_disk_is_one_message_and_spares_the_last_checkpoint(stripes, unbroken, tmp_path):
    words = processes.training(stripes, tmp_path, "--resume")
    output = run(words, partial(before_call, Trainer, "take_step", 6, partial(fill_disk, 100_000)), status=2)
    assert f"Error: Cannot write {tmp_path / LAST}: File too large" in output
    assert "Traceback" not in output
    assert step_of(tmp_path) == 4
    assert not list(tmp_path.glob(".*.partial"))
    run(words)
    assert_same_run(tmp_path, unbroken)


def test_a_folder_that_is_or_becomes_read_only(stripes, unbroken, tmp_path):
    out = tmp_path / "run"
    words = processes.training(stripes, out, "--resume")
    tmp_path.chmod(0o500)
    assert f"Error: Cannot write to {out}: Permission denied" in run(words, obey_permissions, status=2)
    tmp_path.chmod(0o700)
    closing = partial(before_call, Trainer, "take_step", 6, partial(out.chmod, 0o500))
    assert f"Error: Cannot write {out / LAST}: Permission denied" in run(words, obey_permissions, closing, status=2)
    assert step_of(out) == 4
    out.chmod(0o700)
    run(words)
    assert_same_run(out, unbroken)


def die_before_a_file_is_whole():
    before_call(os, "fsync", 1, partial(send, signal.SIGKILL))


def test_a_killed_writers_partial_file_is_swept_up(stripes, tmp_path):
    words = processes.training(stripes, tmp_path, "--resume --steps 1")
    run(words, die_before_a_file_is_whole, status=-9)
    assert list(tmp_path.glob(".*.partial"))
    run(words)
    assert not list(tmp_path.glob(".*.partial"))


def test_a_cache_that_is_full_or_read_only_stops_nothing(small_run, stripes, tmp_path, private_cache):
    def evaluate(out, more, *preparations):
        return run(processes.evaluation(small_run, stripes / "test", tmp_path / out, more), *preparations)

    evaluate("other", "--seed 1 --episodes 1")  # so that the job below finds some of its features in the cache
    (bank,) = (private_cache / "banks").iterdir()
    with bank.open("ab") as file:
        file.write(bytes(bank.stat().st_size * 100))
    assert "will not be cached" in evaluate("full", "", partial(fill_disk, bank.stat().st_size + 1000))
    for path in private_cache, *private_cache.rglob("*"):
        path.chmod(0o500)
    assert "will not be cached" in evaluate("closed", "", obey_permissions)
    run(processes.evaluation(small_run, stripes / "test", tmp_path / "whole"), FSL_FAST_CACHE=str(tmp_path / "cache"))
    assert figures(tmp_path / "full") == figures(tmp_path / "closed") == figures(tmp_path / "whole")


def test_two_processes_fill_one_cache_at_once(small_run, stripes, tmp_path):
    def words(seed, name):
        return processes.evaluation(small_run, stripes / "test", tmp_path / f"{name}{seed}", f"--seed {seed}")

    both_embedded = multiprocessing.get_context("forkserver").Barrier(2)
    meet = partial(before_call, Bank, "add", 1, both_embedded.wait)
    for process in [Process(command, words(seed, "shared"), meet) for seed in (0, 1)]:
        process.ends_with(0)
    for seed in 0, 1:
        run(words(seed, "alone"), FSL_FAST_CACHE=str(tmp_path / f"cache{seed}"))
        assert figures(tmp_path / f"shared{seed}") == figures(tmp_path / f"alone{seed}")


def hold(barrier):
    barrier.wait()
    barrier.wait()


def hold_before_claiming(barrier):
    before_call(training, "claim", 1, partial(hold, barrier))


def test_a_second_process_on_one_run_is_refused(stripes, unbroken, tmp_path):
    early, late = (multiprocessing.get_context("forkserver").Barrier(2) for _ in range(2))
    slow = Process(command, processes.training(stripes, tmp_path, "--seed 1"), partial(hold_before_claiming, early))
    early.wait()  # it has seen the folder empty
    pause = partial(before_call, Trainer, "take_step", 6, partial(hold, late))
    first = Process(command, processes.training(stripes, tmp_path), pause)
    late.wait()
    assert "Another process is writing" in run(processes.training(stripes, tmp_path, "--resume"), status=2)
    late.wait()
    first.ends_with(0)
    early.wait()
    slow.ends_with(2)
    assert "already holds a run" in slow.output
    assert_same_run(tmp_path, unbroken)


def peak_of(model, data, episodes, report):
    fsl_fast.evaluate(model, data, way=94, shot=10, query=5, episodes=episodes, device="cpu")
    report.write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))


@pytest.mark.skipif(sys.platform != "linux", reason="takes the peak to be in kB")
def test_two_thousand_94_way_episodes_fit_in_little_memory(small_run, tmp_path):
    data, megabytes = tree(tmp_path / "data", **{f"class{label}-": 15 for label in range(94)}), []
    for episodes in 100, 2000:
        Process(peak_of, small_run, data, episodes, tmp_path / "peak").ends_with(0)
        megabytes.append(int((tmp_path / "peak").read_text()) / 1024)
    # Only the indices grow, which take 23 MB a copy. The scores would take 350 MB, and the episodes' features 720 MB.
    assert megabytes[1] - megabytes[0] < 200
