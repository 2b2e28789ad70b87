"""From a folder of real images to a machine without torch, through an installed wheel."""

import csv
import json
import shutil
import sys
from importlib.metadata import distribution

import numpy as np
import pytest
from packaging.requirements import Requirement

from python_tests.classifier.classifier_cases import untrained
from python_tests.test_install import Environment, clone, run  # noqa: F401

SERVE = """
import json, sys
from fsl_fast.runtime import Classifier
print(json.dumps(Classifier(sys.argv[1]).predict(sys.argv[2]).tolist()))
"""


def lend(environment, *names):
    """Links just these packages, and what they require, in place of all that `environment` borrowed."""
    (packages,) = environment.folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").unlink(missing_ok=True)
    for name in names:
        package = distribution(name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(package.locate_file(top))
        required = [Requirement(line) for line in package.requires or []]
        lend(environment, *(one.name for one in required if not one.marker or one.marker.evaluate({"extra": ""})))


def table(path):
    rows = list(csv.DictReader(path.read_text().splitlines()))
    return [row["label"] for row in rows], np.array([float(row["probability"]) for row in rows])


@pytest.mark.parametrize("default_model", [False, pytest.param(True, marks=pytest.mark.full)])
def test_three_commands_and_then_no_torch(default_model, clone, real_data, tmp_path):  # noqa: F811
    """The default model needs the hub or its cache, and gets the kernels too."""
    native = {} if default_model else {"FSL_FAST_NO_NATIVE": "1"}
    run(sys.executable, "-m", "build", "--no-isolation", "--wheel", cwd=clone, **native)
    environment = Environment(tmp_path / "environment")
    environment.install(*clone.glob("dist/*.whl"))
    shutil.rmtree(clone)
    classes = ["Forest", "Industrial", "SeaLake"]
    for name in classes:
        for place, path in enumerate(sorted((real_data("eurosat") / name).iterdir())[:15]):
            (folder := tmp_path / ("my images" if place < 5 else "new") / name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder)

    def command(*words, **options):
        variables = {"FSL_FAST_CACHE": str(tmp_path / "cache"), **options}
        return run(environment.folder / "bin" / "fsl-fast", *words, cwd=tmp_path, **variables).stdout

    model = [] if default_model else ["--model", untrained(tmp_path / "model")]
    assert "95% interval" in command("fit", "my images", "--out", "x.safetensors", *model)
    shutil.rmtree(tmp_path / "my images")
    (tmp_path / "model").unlink(missing_ok=True)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    command("predict", "x.safetensors", "new", "--out", "torch.csv", **offline)
    labels, probabilities = table(tmp_path / "torch.csv")
    assert np.mean(labels == np.repeat(classes, 10)) >= (0.9 if default_model else 0.6)  # chance is 1/3
    assert "Checked in onnxruntime" in command("export", "x.safetensors", "--out", "x.onnx", **offline)

    lend(environment, "onnxruntime", "numpy", "pillow")
    assert "No module named 'torch'" in run(environment.python, "-c", "import torch", cwd=tmp_path, check=False).stdout
    served = run(environment.python, "-c", SERVE, "x.onnx", "new", cwd=tmp_path).stdout
    assert json.loads(served.splitlines()[-1]) == labels

    lend(environment, "typer", "rich")
    command("predict", "x.onnx", "new", "--out", "onnx.csv")
    assert table(tmp_path / "onnx.csv")[0] == labels
    np.testing.assert_allclose(table(tmp_path / "onnx.csv")[1], probabilities, atol=1e-2 if default_model else 1e-4)
    assert "Error: x.safetensors needs torch" in command("predict", "x.safetensors", "new", check=False)

    lend(environment, "safetensors")
    printed = command("predict", "x.safetensors", "new", check=False)
    assert ((tmp_path / "torch.csv").read_text() if default_model else "Error: x.safetensors needs torch") in printed
