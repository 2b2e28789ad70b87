"""`make gpu-check` gets a GPU seldom and briefly, so its own faults must be found without one."""

import json
import sys

import pytest

from benchmarks import gpu_check
from fsl_fast import ops


def test_each_op_does_the_work_of_its_rivals():
    rows = list(gpu_check.time_ops("cpu", 0, gpu_check.CASES | gpu_check.LARGE_CASES))
    assert [row["case"] for row in rows] == [*gpu_check.CASES, *gpu_check.LARGE_CASES]
    assert max(row["difference"] for row in rows) < 1e-4


@pytest.mark.parametrize(
    "stage",
    [pytest.param(name, marks=pytest.mark.full) for name in ("training", "fine-tuning", "embedding", "compiled")],
)
def test_other_timings(stage):
    with ops.backend("auto"):
        assert json.dumps([gpu_check.rounded(row) for row in gpu_check.TIMINGS[stage]("cpu", 0)]).count("ours") >= 1


@pytest.mark.parametrize(
    ("wrong", "ending", "status"),
    [("false", "", "ok"), ("true", "", "failed"), ("false", "exit 3", "failed"), ("false", "sleep 60", "out of time")],
)
def test_a_stage_keeps_its_rows_however_it_ends(wrong, ending, status, tmp_path):
    command = ["sh", "-c", f"""echo '{{"case": "a", "wrong": {wrong}}}'; echo note; {ending}"""]
    stage = gpu_check.run_stage(command, 2, str(tmp_path))
    assert (stage["status"], stage["log"]) == (status, ["note"])
    assert stage["rows"] == [{"case": "a", "wrong": wrong == "true"}]


def test_nothing_runs_on_a_failed_build(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_check, "stages", lambda _: [("build", ["false"], 9), ("tests", ["true"], 9)])
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--rehearse", "--out", str(tmp_path / "result.json")])
    assert gpu_check.main() == 1
    stages = json.loads((tmp_path / "result.json").read_text())["stages"]
    assert [stage["status"] for stage in stages.values()] == ["failed", "not run"]
