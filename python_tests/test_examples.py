"""The examples, as a user runs them: copied out of the checkout, and named by `--plugin`."""

import json
import shlex
import shutil
from functools import partial
from os import chdir
from pathlib import Path

import pytest

from fsl_fast.store.checkpoints import LAST
from fsl_fast.store.results import read_rows
from python_tests import processes
from python_tests.processes import command, together

EXAMPLES = sorted(Path(__file__).parents[1].glob("examples/*.py"))
ALL = " ".join(f"--plugin {path.name}" for path in EXAMPLES)
EPISODES = "--way 3 --shot 2 --query 3 --episodes 5 --device cpu"
TRAINING = "--image-size 16 --steps 2 --way 3 --shot 2 --set batch=16 --set query=3 --set val_episodes=2 --device cpu"


@pytest.fixture
def run(tmp_path, stripes, small_run):
    """A command in a process of its own, so that no plug-in is loaded unless it says so."""
    for example in EXAMPLES:
        shutil.copy(example, tmp_path)
    (tmp_path / "miniimagenet").symlink_to(stripes)
    (tmp_path / "eurosat").symlink_to(stripes / "test")
    shutil.copytree(small_run, tmp_path / "runs" / "rfs")
    return lambda line, **options: processes.run(shlex.split(line), partial(chdir, tmp_path), **options)


def change(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_short_and_its_command_runs(example, run, tmp_path):
    lines = example.read_text().splitlines()
    (line,) = (line.removeprefix("fsl-fast ") for line in lines if line.startswith("fsl-fast "))
    assert len(lines) < 40
    if line.startswith("eval"):
        assert "median" in run(f"{line} {EPISODES}")
    else:
        run(f"{line} {TRAINING}" + (" --backbone conv64f" if "--method" in line else ""))
        assert (tmp_path / line.split()[-1] / LAST).exists()


def test_own_parts_go_through_every_verb_and_a_file_names_the_plug_in_that_it_needs(run, tmp_path):
    training = f"train --method centre-loss --backbone separable:width=8 --data miniimagenet --out run {TRAINING}"
    assert "Unknown method 'centre-loss'" in run(training, status=2)
    run(f"{training} {ALL}")
    run(f"fit eurosat --model run --head median --out fitted.safetensors {ALL}")
    assert "probability" in run(f"predict fitted.safetensors eurosat/test0 {ALL}")

    # The files are at hand, and still are not imported.
    said = run(f"eval run --data eurosat --out results {EPISODES}", status=2)
    assert "needs the backbone 'separable', which the plug-in separable_backbone registers" in said
    assert "--plugin" in said
    assert "median_head" in run("predict fitted.safetensors eurosat --plugin separable_backbone.py", status=2)
    resuming = "train --data miniimagenet --out run --resume --steps 3 --plugin separable_backbone.py"
    assert "centre_loss" in run(resuming, status=2)
    run(f"eval run --data eurosat --out results {EPISODES} --plugin separable_backbone.py")  # its method is not needed

    change(tmp_path / "centre_loss.py", ".square()", ".abs()")
    assert "centre_loss has changed" in run(f"{resuming} --plugin centre_loss.py")
    change(tmp_path / "median_head.py", ".sum(-1)", ".amax(-1)")
    assert "has changed" in run(f"predict fitted.safetensors eurosat/test0 {ALL}")


def test_an_edited_part_is_not_served_what_its_old_code_made(run, tmp_path):
    run(f"train --backbone separable:width=8 --data miniimagenet --out run {TRAINING} {ALL}")
    evaluation = f"eval run --data eurosat --head median --head prototype --out results {EPISODES} {ALL}"

    def new_rows():
        before = len(read_rows(tmp_path / "results"))
        embedded = "embedding" in run(evaluation)
        return [row["head"] for row in read_rows(tmp_path / "results")[before:]], embedded

    assert new_rows() == (["median", "prototype"], True)
    assert new_rows() == ([], False)
    change(tmp_path / "median_head.py", "return -(", "return (")
    assert new_rows() == (["median"], False)
    change(tmp_path / "separable_backbone.py", "nn.ReLU()", "nn.Tanh()")
    assert new_rows() == (["median", "prototype"], True)


def test_a_study_trains_again_only_the_runs_whose_code_has_changed(run, tmp_path):
    recipe = (
        processes.STUDY.partition("[[run]]")[0].replace('"."', '"miniimagenet"').replace('"test", "val"', '"eurosat"')
    )
    (tmp_path / "study.toml").write_text(
        f'{recipe}head = "median"\n[[run]]\nmethod = ["baseline", "centre-loss"]\nbatch = 12'
    )

    def folders():
        run(f"study study.toml --data-root . --out study --device cpu {ALL}")
        return json.loads((tmp_path / "study" / "study.json").read_text())["runs"]

    first = folders()
    change(tmp_path / "centre_loss.py", ".square()", ".abs()")
    second = folders()
    assert [first[name] == second[name] for name in ("baseline", "centre-loss")] == [True, False]


def test_plug_ins_under_torchrun(run, tmp_path):
    training = f"train --method centre-loss --backbone separable:width=8 --data miniimagenet --out run {TRAINING}"
    for line in training, f"eval run --data eurosat --head median --out results {EPISODES}":
        together(command, shlex.split(f"{line} {ALL}"), partial(chdir, tmp_path))
    run(f"eval run --data eurosat --head median --out alone {EPISODES} {ALL}")
    assert processes.predictions(tmp_path / "results") == processes.predictions(tmp_path / "alone")


def find_packages_in(folder):
    import sys

    sys.path.append(str(folder))


def test_an_installed_package_needs_no_option_and_a_broken_one_stops_nothing(run, tmp_path):
    record = tmp_path / "heads-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: heads\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[fsl_fast.plugins]\nbroken = not_there\nheads = median_head\n")
    words = shlex.split(f"eval runs/rfs --data eurosat --head median --out results {EPISODES}")
    said = processes.run(words, partial(chdir, tmp_path), partial(find_packages_in, tmp_path))
    assert "The installed plug-in not_there failed" in said
    assert read_rows(tmp_path / "results")[0]["head"] == "median"


@pytest.mark.parametrize(
    ("plugin", "cause"),
    [
        ("gone.py", "not a Python file"),
        ("gone", "no module 'gone'"),
        ("json.py", "rename the file"),
        ("a/b", "neither"),
    ],
)
def test_a_wrong_plug_in_is_named(plugin, cause, run, tmp_path):
    (tmp_path / "json.py").touch()
    assert cause in run(f"eval runs/rfs --data eurosat --out results --plugin {plugin}", status=2)
