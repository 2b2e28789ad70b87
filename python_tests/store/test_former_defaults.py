"""Studies, runs and classifiers from before the methods followed their papers' code go on as they were made."""

import json

import pytest

import fsl_fast
from fsl_fast import FewShotClassifier, InputError
from fsl_fast.methods import settings_of_run
from fsl_fast.store import tensor_file
from fsl_fast.store.checkpoints import KIND, LAST
from fsl_fast.store.models import load_model
from fsl_fast.studies.folder import format_of
from fsl_fast.studies.plan import make_plan
from fsl_fast.studies.recipe import read_recipe

# The names that the release of format 1 gave table-a3's runs, for the fingerprints ["train", "val"].
TABLE_A3 = [
    "baseline-resnet10-none-32c5b2fd0b80",
    "matchingnet-resnet10-none-906f58276b2b",
    "protonet-resnet10-none-3d7bb862c185",
    "protonet-resnet10-none-ac054d120429",
    "relationnet-resnet10-none-567ab590ea63",
    "relationnet-resnet10-none-6318eae84dc5",
    "relationnet-resnet10-none-1c9d5b5bd29d",
    "tpn-resnet10-none-4f798a7946fb",
    "ldp-net-resnet10-none-0bee8acd1129",
    "baseline-resnet10-full-de8b8382fcb3",
    "rfs-resnet10-full-21dda4bb5435",
]
RECIPE = """
source = "source"
[train]
backbone = "conv64f"
image_size = 16
steps = 1
way = 2
shot = 1
query = 1
val_episodes = 0
[eval]
data = ["target"]
head = "ldp:rounds=2"
way = 3
shot = 1
query = 3
episodes = 2
[[run]]
method = ["mct", "mtl"]
pretrain = false
"""
NEWER_SETTINGS = ("scale_start", "mirrored_pass", "frozen_start")


def forget_newer_settings(checkpoint):
    description, tensors = tensor_file.read(checkpoint, KIND)
    for name in NEWER_SETTINGS:
        description["training"]["settings"].pop(name, None)
    tensor_file.write(checkpoint, KIND, description, tensors)


@pytest.fixture
def study(stripes, tmp_path):
    (tmp_path / "source").symlink_to(stripes)
    (tmp_path / "target").symlink_to(stripes / "test")
    (tmp_path / "recipe.toml").write_text(RECIPE)
    return lambda out, **options: fsl_fast.study(tmp_path / "recipe.toml", tmp_path, out, device="cpu", **options)


def begun(folder, version):
    folder.mkdir()
    (folder / "study.json").write_text(json.dumps({"format": version, "runs": {}, "failures": []}))
    return folder


def newer_settings(done):
    return [row["training"]["settings"].get(name) for row in done.rows for name in NEWER_SETTINGS]


def test_table_a3_finds_its_runs_and_cells_in_a_folder_of_format_1():
    plan = make_plan(read_recipe("table-a3", former=True), {})
    assert [run.folder_name(["train", "val"]) for run in plan.runs] == TABLE_A3
    assert {(*job.heads, job.adapter, job.shared.query) for job in plan.jobs} == {
        ("rdc", None, 15),
        (None, None, 15),
    }


def test_a_study_keeps_the_defaults_of_its_format(study, tmp_path):
    new = study(tmp_path / "new")
    assert newer_settings(new) == ["normal", "before", None, None, None, "uniform"]
    assert {row["head_options"]["one_shot"] for row in new.rows} == {"means"}

    folder = begun(tmp_path / "old", 1)
    old = study(folder)
    assert newer_settings(old) == ["uniform", "after", None, None, None, "backbone"]
    assert {row["head_options"]["one_shot"] for row in old.rows} == {"rows"}
    for checkpoint in folder.glob(f"runs/*/{LAST}"):
        forget_newer_settings(checkpoint)
    again = study(folder)
    assert (again.failures, [row["key"] for row in again.rows]) == ([], [row["key"] for row in old.rows])
    assert (format_of(folder), format_of(tmp_path / "new")) == (1, 2)

    (folder / "study.json").unlink()  # as several processes left it when they were killed
    assert format_of(folder) == 1


def test_a_study_of_a_later_format_is_refused(study, tmp_path):
    with pytest.raises(InputError, match="upgrade fsl_fast"):
        study(begun(tmp_path / "later", 3))


def test_a_run_is_resumed_with_the_order_of_passes_that_it_began_with(train_small, tmp_path):
    short = {"mirrored_pass": "after", "scale_start": "uniform", "val_episodes": 0, "schedule": "constant"}
    whole = train_small(tmp_path / "whole", "mct", steps=2, **short)
    run = train_small(tmp_path / "run", "mct", steps=1, **short)
    forget_newer_settings(run / LAST)
    resumed = load_model(train_small(run, "mct", steps=2, val_episodes=0, resume=True))
    assert settings_of_run(resumed.training)["mirrored_pass"] == "after"
    assert resumed.backbone.digest() == load_model(whole).backbone.digest()


@pytest.mark.parametrize(("spec", "formula"), [("ldp:rounds=7", "means"), ("ldp:rounds=7,one_shot=rows", "rows")])
def test_a_stored_classifier_keeps_its_formula(spec, formula, small_run, stripes, tmp_path):
    """The second is stored as format 1 always stored `ldp:rounds=7`, without a word of `one_shot`."""
    images = [stripes / "test" / f"test{label}" / "0.png" for label in range(3)]
    FewShotClassifier(model=small_run, head=spec).fit(images, ["a", "b", "c"]).save(tmp_path / "file.safetensors")
    stored = tensor_file.read(tmp_path / "file.safetensors", "classifier")[0]["head"]["options"]
    assert ("one_shot" in stored) == (formula == "means")
    assert FewShotClassifier.load(tmp_path / "file.safetensors").classifier_.model.head.one_shot == formula
