"""The files of format 1 here are from version 0.1.0. Later versions must open them, so they are never made again.

run-1 is a Baseline that was stopped after 3 of its 4 steps on `patterns`, and results-1 its evaluation on them.
classifier-1.onnx is the export of classifier-1.safetensors.
"""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fsl_fast
from fsl_fast import InputError, runtime
from fsl_fast.evaluation import scoring
from fsl_fast.store import results, tensor_file
from fsl_fast.store.checkpoints import KIND, LAST
from fsl_fast.store.curves import read_curves
from fsl_fast.store.models import load_model
from python_tests.store.test_classifiers import PROBABILITIES, grating

HERE = Path(__file__).parent
LAST_LOSS = 1.1432
NORM_OF_LAST_STEP = 0.0062931


def patterns(folder):
    """In whole numbers, so that every platform makes the same pixels."""
    y, x, colour = np.mgrid[:16, :16, :3]
    for label in range(3):
        (folder / f"class{label}").mkdir(parents=True)
        for number in range(6):
            pixels = (x * (5 + 3 * label + 2 * number) + y * y * (label + number % 3) + 40 * colour + 31 * number) % 256
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"class{label}" / f"{number}.png")


@pytest.fixture(autouse=True)
def copies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    patterns(Path("patterns"))
    for name in "run-1", "results-1":
        shutil.copytree(HERE / name, name)


def test_a_checkpoint_scores_as_it_did():
    (row,) = results.read_rows(Path("results-1"))
    assert fsl_fast.evaluate(**row["rerun"], device="cpu")[0]["per_episode"] == row["per_episode"]


def test_a_run_resumes_with_its_momentum():
    before = load_model("run-1").backbone.stages[0][0].conv.weight
    run = fsl_fast.train("patterns", "run-1", resume=True, device="cpu")
    step = load_model(run).backbone.stages[0][0].conv.weight - before
    assert read_curves(run)[-1]["loss"] == pytest.approx(LAST_LOSS, rel=1e-3)
    assert step.norm().item() == pytest.approx(NORM_OF_LAST_STEP, rel=1e-2)


def test_results_are_reused_and_continued(monkeypatch):
    (row,) = results.read_rows(Path("results-1"))
    scored, record = [], scoring.Trial.record
    monkeypatch.setattr(
        scoring.Trial, "record", lambda self, scores: scored.append(len(scores)) or record(self, scores)
    )
    assert fsl_fast.evaluate(**row["rerun"], out="results-1", device="cpu") == [row]
    fsl_fast.evaluate(**row["rerun"] | {"episodes": row["episodes"] + 2}, out="results-1", device="cpu")
    assert scored == [2]


def test_a_garbled_journal_is_made_again_from_that_line():
    (row,), (journal,) = results.read_rows(Path("results-1")), Path("results-1", results.EPISODES).iterdir()
    whole = journal.read_bytes()
    journal.write_bytes(whole[:30] + bytes(20) + whole[50:])
    Path("results-1", results.RESULTS).unlink()
    fsl_fast.evaluate(**row["rerun"], out="results-1", device="cpu")
    assert journal.read_bytes() == whole


def test_newer_results_are_refused():
    Path("results-1", results.RESULTS).write_text(json.dumps({"format": 2, "rows": []}))
    with pytest.raises(InputError, match=r"results\.json has format 2"):
        results.read_rows(Path("results-1"))


def test_a_checkpoint_that_lacks_a_part_is_refused_by_name():
    description, tensors = tensor_file.read(Path("run-1", LAST), KIND)
    del description["preprocessing"]
    tensor_file.write(Path("run-1", LAST), KIND, description, tensors)
    with pytest.raises(InputError, match=r"last\.safetensors is damaged"):
        load_model("run-1")


def test_an_export_predicts_as_it_did():
    between = [grating(angle, 3) for angle in (0.4, 1.15)]
    found = runtime.Classifier(HERE / "classifier-1.onnx").predict_proba(between)
    np.testing.assert_allclose(found, PROBABILITIES, atol=1e-3)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("dump", [torch.save, lambda content, path: path.write_bytes(pickle.dumps(content))])
def test_no_verb_runs_the_code_in_a_pickle(dump):
    file = Path("run-1", LAST)
    dump({"weight": MakesAFolder()}, file)
    for verb in (
        lambda: fsl_fast.evaluate(file, "patterns"),
        lambda: fsl_fast.train("patterns", "other", init=file),
        lambda: fsl_fast.train("patterns", "run-1", resume=True),
        lambda: fsl_fast.fit("patterns", "fitted.safetensors", model=file),
        lambda: fsl_fast.predict(file, "patterns"),
        lambda: fsl_fast.export(file, "exported.onnx"),
    ):
        with pytest.raises(InputError, match=LAST):
            verb()
    assert not Path("ran").exists()
