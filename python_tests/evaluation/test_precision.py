"""What `auto` is recorded as, and the precision at which stored work goes on."""

import json

import numpy as np
import pytest

import fsl_fast
from fsl_fast import ops
from fsl_fast.reports.tables import result_tables
from fsl_fast.store import results
from python_tests.runtime.test_classifier import checkpoint

pytestmark = pytest.mark.native


@pytest.fixture
def evaluate(stripes, tmp_path):
    model = checkpoint(tmp_path)

    def evaluate(*others, **options):
        small = {"way": 3, "shot": 2, "query": 3, "episodes": 4, "device": "cpu", "out": tmp_path / "out"}
        return fsl_fast.evaluate([model, *others], stripes / "test", **small | options)

    return evaluate


def as_released(folder):
    rows = results.read_rows(folder)
    results.write_rows(
        folder, [{key: row[key] for key in row.keys() - {"asked_precision", "arithmetic"}} for row in rows]
    )


def test_auto_is_recorded_as_what_ran_and_its_rows_share_a_table(evaluate, small_run):
    transformer, convolutional = rows = evaluate(small_run)
    assert (transformer["precision"], convolutional["precision"]) == ("int16", "float32")
    assert fsl_fast.evaluate(**transformer["rerun"], device="cpu")[0]["key"] == transformer["key"]
    assert evaluate(small_run, precision="float32")[1]["key"] == convolutional["key"]
    assert [table.title.partition(":")[0] for table in result_tables(rows)] == ["Accuracy", "Model against model"]


def test_a_precision_that_is_asked_for_gets_a_row_of_its_own(evaluate, tmp_path):
    rows = [*evaluate(precision="float32"), *evaluate(), *evaluate(precision="bfloat16")]
    assert [row["precision"] for row in rows] == ["float32", "int16", "bfloat16"]
    assert len({row["key"] for row in results.read_rows(tmp_path / "out")}) == 3
    names = [line[0] for line in result_tables(rows)[0].lines]
    assert [name.rpartition(" in ")[2] for name in names] == ["float32", "int16"]


def test_rows_from_before_auto_go_on_in_float32(evaluate, tmp_path):
    (old,) = evaluate(precision="float32")
    as_released(tmp_path / "out")
    longer, other_head = evaluate(episodes=6)[0], evaluate(head="ridge")[0]
    assert (longer["key"], longer["per_episode"][:4]) == (old["key"], old["per_episode"])
    assert other_head["precision"] == longer["precision"] == longer["rerun"]["precision"] == "float32"


def test_bfloat16_rows_from_before_the_engine_go_on_under_autocast(evaluate, tmp_path):
    with ops.backend("reference"):
        (whole,) = evaluate(precision="bfloat16", episodes=60, out=None)
        (old,) = evaluate(precision="bfloat16")
    as_released(tmp_path / "out")
    (longer,), (fresh,) = (evaluate(precision="bfloat16", episodes=60, out=out) for out in (tmp_path / "out", None))
    assert (longer["key"], longer["arithmetic"], longer["per_episode"]) == (
        old["key"],
        "bfloat16",
        whole["per_episode"],
    )
    assert fresh["key"] != old["key"] and fresh["arithmetic"] != "bfloat16"


def test_a_stopped_row_goes_on_in_its_own_precision(evaluate, tmp_path):
    (begun,) = evaluate(precision="float32")
    (tmp_path / "out" / results.RESULTS).write_text(json.dumps({"format": 1, "rows": []}))
    assert evaluate()[0]["key"] == begun["key"]


def test_where_the_engine_does_not_run_its_finished_rows_are_kept(evaluate):
    (row,) = evaluate()
    with ops.backend("reference"):
        assert evaluate()[0]["key"] == row["key"]
        assert evaluate(episodes=6)[0]["precision"] == "float32"


def test_the_cache_keeps_precisions_apart(stripes, tmp_path):
    def embed(precision):
        return fsl_fast.embed(model, stripes / "test" / "test0", precision=precision, device="cpu")["features"]

    model = checkpoint(tmp_path)
    quick, exact = embed("auto"), embed("float32")
    assert 1e-5 < np.linalg.norm(quick - exact) / np.linalg.norm(exact) < 4e-3
    np.testing.assert_array_equal(embed("auto"), quick)
