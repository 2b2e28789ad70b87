"""Several processes on one job, over gloo on the loopback interface."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import fields
from functools import partial
from unittest import mock

import pytest
import torch

import fsl_fast
from fsl_fast import distributed
from fsl_fast.evaluation import scoring
from fsl_fast.features import embedding
from fsl_fast.methods import METHODS
from fsl_fast.store.checkpoints import LAST, read_checkpoint
from fsl_fast.store.models import load_model
from fsl_fast.store.results import read_rows
from fsl_fast.studies import study
from fsl_fast.training.trainer import Trainer
from python_tests import processes
from python_tests.processes import assert_same_run, before_call, command, joined, predictions, run, team, together

VARIANTS = {name: {"method": name} for name in METHODS} | {
    "perturbed": {"method": "protonet", "ata": True, "fwt": True}
}


def one_step_of_each_method(data, folder):
    """Plain SGD at a rate of 1, so that a step is minus the gradient. Each process keeps what it alone computed."""

    def watched(parameters, loss):
        names = {id(tensor): name for name, tensor in trainers[-1].method.named_parameters()}
        own = {names[id(one)]: (one.detach().clone(), one.grad.clone()) for one in parameters if one.grad is not None}
        torch.save((own, loaded[-1]), folder / f"{name}-{distributed.rank()}.pt")
        return average(parameters, loss)

    def load(self, indices):
        trainers.append(self), loaded.append(indices)
        return plain_load(self, indices)

    average, plain_load, trainers, loaded = distributed.average_gradients, Trainer.load, [], []
    distributed.average_gradients, Trainer.load = watched, load
    for name, variant in VARIANTS.items():
        options = {"backbone": "conv64f", "image_size": 32, "way": 3, "shot": 2, "query": 2, "projector": "full"}
        options |= {"optimizer": "sgd", "lr": 1.0, "momentum": 0, "weight_decay": 0, "clip": 0, "pretrain": False}
        by_batch = "batch" in {field.name for field in fields(METHODS[variant["method"]].recipe_type)}
        options |= {"batch": 12} if by_batch else {"episodes_per_step": 2}
        fsl_fast.train(data / "train", folder / name, steps=1, device="cpu", **options, **variant)


def test_a_step_is_the_mean_of_the_processes_own_gradients(stripes, tmp_path):
    together(joined, one_step_of_each_method, stripes, tmp_path)
    for name in VARIANTS:
        (first, rows), (second, other_rows) = (torch.load(tmp_path / f"{name}-{rank}.pt") for rank in range(2))
        assert not torch.equal(rows, other_rows)
        model, after = read_checkpoint(tmp_path / name)
        for key, (start, gradient) in first.items():
            torch.testing.assert_close(after[key], start - (gradient + second[key][1]) / 2, msg=f"{name}: {key}")
        assert not all(torch.allclose(first[key][1], second[key][1]) for key in first)
        assert (model.training["processes"], model.training["batch_statistics"]) == ([2], "per process")


def keep_rows(data, folder, method):
    rows, load = [], Trainer.load
    with mock.patch.object(Trainer, "load", lambda self, indices: rows.append(indices) or load(self, indices)):
        options = {"backbone": "conv64f", "image_size": 16, "way": 3, "shot": 1, "query": 1, "steps": 3}
        options |= {"batch": 12} if method == "rfs" else {}
        fsl_fast.train(data / "train", folder / f"run{distributed.size()}", method=method, device="cpu", **options)
    torch.save(torch.stack(rows), folder / f"{distributed.rank()}-of-{distributed.size()}.pt")


@pytest.mark.parametrize("method", ["rfs", "protonet"])
def test_processes_split_the_batches_that_one_would_take(method, stripes, tmp_path):
    keep_rows(stripes, tmp_path, method)
    together(joined, keep_rows, stripes, tmp_path, method)
    shares = [torch.load(tmp_path / f"{rank}-of-2.pt") for rank in range(2)]
    assert torch.equal(torch.cat(shares, 1), torch.load(tmp_path / "0-of-1.pt"))


def test_a_step_that_cannot_be_shared_grows_unless_the_user_set_it(stripes, tmp_path):
    small = "--method mct --backbone conv64f --image-size 16 --way 3 --shot 1 --set query=1 --steps 1 --device cpu"
    words = ["train", "--data", stripes / "train", "--out", tmp_path, *small.split()]
    for output in together(command, [*words, "--set", "episodes_per_step=3"], status=2):
        assert "2 processes cannot share episodes_per_step = 3" in output
    assert "episodes_per_step is 2, not the recipe's 1" in together(command, words)[0]
    run([*words, "--resume", "--steps", "2"])
    training = load_model(tmp_path).training
    assert (training["settings"]["episodes_per_step"], training["processes"]) == (2, [2, 1])


def count_work(folder):
    def counting(module, name, amount):
        def counted(*arguments):
            with (folder / f"{name}-{os.environ.get('RANK')}").open("a") as file:
                file.write("." * amount(*arguments))
            return plain(*arguments)

        plain = getattr(module, name)
        setattr(module, name, counted)

    embedding.batch_size = lambda size, device: 4
    counting(embedding, "read_pixels", lambda images, some, preprocessing: len(some))
    counting(scoring, "make_views", lambda *_: 1)


@pytest.mark.parametrize(("size", "own_caches"), [(2, False), (3, True)])
def test_eval_gives_the_same_episodes_as_one_process(size, own_caches, small_run, stripes, tmp_path, private_cache):
    def words(out):
        more = "--adapter none --adapter finetune:epochs=1 --head prototype --head mct --head linear:epochs=2"
        return processes.evaluation(small_run, stripes / "test", tmp_path / out, more)

    counting = partial(count_work, tmp_path)
    run(words("alone"), counting, FSL_FAST_CACHE=str(tmp_path / "cache"))
    caches = (lambda rank: {"FSL_FAST_CACHE": tmp_path / f"cache{rank}"}) if own_caches else (lambda rank: {})
    first, *others = together(command, words("shared"), counting, size=size, each=caches)
    assert predictions(tmp_path / "shared") == predictions(tmp_path / "alone")
    assert read_rows(tmp_path / "shared") == read_rows(tmp_path / "alone")
    assert "±" in first and not any("±" in output for output in others)
    for work in "read_pixels", "make_views":
        shares = [(tmp_path / f"{work}-{rank}").stat().st_size for rank in range(size)]
        assert min(shares) > 0 and sum(shares) == (tmp_path / f"{work}-None").stat().st_size
    if not own_caches:  # no record is stored twice
        sizes = [
            sorted(path.stat().st_size for path in cache.glob("banks/*"))
            for cache in (private_cache, tmp_path / "cache")
        ]
        assert sizes[0] == sizes[1]


def test_eval_continues_on_another_number_of_processes(small_run, stripes, tmp_path):
    def words(out, more):
        return processes.evaluation(small_run, stripes / "test", tmp_path / out, f"--views none --views S,H {more}")

    run(words("mixed", "--episodes 3"))
    together(command, words("mixed", "--head prototype --head ridge"))
    run(words("alone", "--head prototype --head ridge"))
    assert predictions(tmp_path / "mixed") == predictions(tmp_path / "alone")


def meet_with_a_cell_each(barrier):
    before_call(study, "evaluate", 1, barrier.wait)


def test_a_study_shares_out_its_cells_and_equals_one_processes(stripes, tmp_path):
    def words(out):
        line = processes.study(stripes, tmp_path / out)
        line[1].write_text(processes.STUDY + '[[run]]\nname = "diverging"\nbatch = 12\nlr = 1e30\nclip = 0\n')
        return line

    meeting = partial(meet_with_a_cell_each, multiprocessing.get_context("forkserver").Barrier(2))
    together(command, words("shared"), meeting, status=2)
    run(words("alone"), status=2)
    assert predictions(tmp_path / "shared") == predictions(tmp_path / "alone")
    for name in "report.md", "study.json":
        assert (tmp_path / "shared" / name).read_text() == (tmp_path / "alone" / name).read_text()
    assert "not finite" in (tmp_path / "shared" / "study.json").read_text()


def enter_own_folder(root):
    os.chdir(root / os.environ["RANK"])


def test_machines_with_different_images_are_refused(small_run, stripes, tmp_path):
    for rank in range(2):
        shutil.copytree(stripes / "test", tmp_path / str(rank) / "data")
    (tmp_path / "1" / "data" / "test0" / "0.png").unlink()
    for words in (
        processes.evaluation(small_run, "data", tmp_path / "out"),
        processes.training("data", tmp_path / "run"),
    ):
        for output in together(command, words, partial(enter_own_folder, tmp_path), status=2):
            assert "Process 1 has other images" in output


def test_other_verbs_are_refused():
    assert all("without torchrun" in output for output in together(command, ["doctor"], status=2))


@pytest.fixture(scope="module")
def unbroken(stripes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    together(command, processes.training(stripes, folder / "run"), each=lambda _: {"FSL_FAST_CACHE": folder / "cache"})
    return folder / "run"


def test_a_signal_to_one_process_stops_all_at_one_step(stripes, unbroken, tmp_path):
    words = processes.training(stripes, tmp_path, "--resume")
    stop = partial(before_call, Trainer, "load", 6, partial(signal.raise_signal, signal.SIGTERM), rank=1)
    together(command, words, stop, status=143)
    assert load_model(tmp_path / LAST).training["progress"]["step"] == 6
    together(command, words)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_process_ends_the_other_with_a_message(victim, stripes, unbroken, tmp_path):
    words = processes.training(stripes, tmp_path, "--resume")
    kill = partial(before_call, Trainer, "load", 6, partial(signal.raise_signal, signal.SIGKILL), rank=victim)
    with team(command, words, kill) as pair:
        pair[victim].ends_with(-9)
        pair[1 - victim].ends_with(2)
    assert "lost touch" in pair[1 - victim].output
    together(command, words)
    assert_same_run(tmp_path, unbroken)


DYING = """
import os, signal
from fsl_fast import cli
from fsl_fast.training.trainer import Trainer

take_step = Trainer.take_step
dying = lambda self, step: signal.raise_signal(signal.SIGKILL) if step == 6 else take_step(self, step)
if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
    Trainer.take_step = dying
cli.main()
"""


def torchrun(*words):
    meeting = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    line = [sys.executable, "-m", "torch.distributed.run", *meeting.split(), *words]
    return subprocess.run(line, env=os.environ | processes.LOOPBACK | {"OMP_NUM_THREADS": "1"}).returncode


@pytest.mark.full
def test_under_torchrun_a_killed_rank_ends_the_job_which_then_resumes(stripes, unbroken, tmp_path):
    (tmp_path / "dying.py").write_text(DYING)
    words = processes.training(stripes, tmp_path / "run", "--resume")
    assert torchrun(tmp_path / "dying.py", *words) != 0
    assert load_model(tmp_path / "run" / LAST).training["progress"]["step"] == 4
    assert torchrun("-m", "fsl_fast", *words) == 0
    assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.full
def test_torchrun_restarts_a_job_by_itself(stripes, unbroken, tmp_path):
    (tmp_path / "dying.py").write_text(DYING)
    words = processes.training(stripes, tmp_path / "run", "--resume")
    assert torchrun("--max-restarts", "1", tmp_path / "dying.py", *words) == 0
    assert_same_run(tmp_path / "run", unbroken)
