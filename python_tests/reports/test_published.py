"""No run here can be at the papers' scale, so these rows are real ones with a full-scale run's record put in."""

import copy
import json
from dataclasses import asdict
from functools import cache
from statistics import fmean

import pytest

from fsl_fast.reports.published import figures, published
from fsl_fast.reports.tables import result_tables
from fsl_fast.studies.plan import make_plan
from fsl_fast.studies.recipe import read_recipe

OWN_HEADS = {
    **{"baseline": "linear", "baseline++": "cosine", "rfs": "logistic", "protonet": "prototype", "tmhfs": "mct"},
    **{"anil": "meta-linear", "mtl": "meta-linear"},
    **{"matchingnet": "matching", "relationnet": "relation", "ldp-net": "ldp"},
}
# The column of means as the papers print it, which published.toml does not hold.
MEANS = {
    "table-a1": [63.86, 66.67, 55.87, 66.32, 60.73, 67.90, 52.04, 55.09, 47.78, 49.27, 54.28, 54.37,
                 62.31, 66.27, 57.64, 65.13],
    "table-a3": [None, 47.50, 51.14, 53.95, 48.17, 51.89, 61.54, 59.82, 60.04, 53.51, 59.26],
    "table-a4": [60.73, 61.03, 67.66, 61.14, 67.14, 62.05, 67.61, 67.90],
    "table-b1": [67.25, 62.80, 70.84, 72.13],
}  # fmt: skip


def classes_of(wanted):
    share, rest = divmod(wanted["images"], wanted["classes"])
    return {wanted["includes"]: share + rest, **{f"class {n}": share for n in range(1, wanted["classes"])}}


@cache
def record_of(run):
    recipe = run.untrained(classes=64, images=38_400)[0].recipe
    start = {"init": record_of(run.parents["init"])} if run.parents else {}
    settings = {**run.settings, "init": "a path" if start else None, "teacher": None, **asdict(recipe)}
    data = {"classes": list(classes_of(figures()["source"])), "images": 38_400, "fingerprints": ["train", "val"]}
    return {"settings": settings, "data": data, "total_steps": 9, "progress": {"step": 9}, **start}


def rows_of(recipe, template, changes=None, former=False):
    plan = make_plan(read_recipe(recipe, changes, former), {})
    for job in (cell for whole in plan.jobs for cell in whole.cells()):
        method, targets = job.run.settings["method"], "subsets" if job.shared.classes else "whole"
        yield {
            **template,
            **{name: getattr(job.shared, name) for name in ("way", "query", "episodes", "seed", "imbalance")},
            "precision": job.shared.precision.replace("auto", "float32"),
            "model": job.name or job.run.label,
            "head": job.heads[0] or OWN_HEADS.get(method, method),
            "adapter": job.adapter or ("finetune" if method == "tmhfs" else "none"),
            "views": job.views,
            "views_of_line": plan.views_of_line(job),
            "data": job.data,
            "shot": job.shots[0],
            "classes": classes_of(figures()["targets"][targets][job.data]),
            "preprocessing": {"size": record_of(job.run)["settings"]["image_size"]},
            "training": record_of(job.run),
        }


@pytest.mark.parametrize("recipe", MEANS)
def test_a_shipped_recipe_shows_its_tables_figures(recipe, reported):
    means = {}
    tables = result_tables(list(rows_of(recipe, reported[0][0])))
    for line in (line for table in tables if table.title.startswith("Accuracy") for line in table.lines):
        means.setdefault(line[0], []).append(line[-1].partition("[")[2].rstrip("]"))
    shown = [fmean(map(float, shots)) if all(shots) else None for shots in means.values()]
    assert shown == pytest.approx(MEANS[recipe], abs=0.011)


@pytest.fixture(scope="module")
def published_row(reported):
    """RFS with the projector, on EuroSAT."""
    rows = rows_of("table-a1", reported[0][0], {"eval.data": "eurosat"})
    found = next(row for row in rows if row["model"] == "rfs projector=full")
    assert published(found).accuracy == 83.14
    return found


@pytest.fixture
def row(published_row):
    return copy.deepcopy(published_row)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("way", 10),
        ("shot", 1),
        ("query", 5),
        ("episodes", 100),
        ("imbalance", 2.0),
        ("precision", "bfloat16"),
        ("head", "ridge"),
        ("head", "logistic:c=10"),
        ("adapter", "finetune"),
        ("views", "standard"),
        ("classes", {"SeaLake": 200, "a": 200, "b": 200, "c": 200, "d": 200}),
        ("classes", dict.fromkeys("abcde", 2600)),
        ("classes", classes_of({"classes": 10, "images": 27_000, "includes": "SeaLake"})),
        ("preprocessing.size", 224),
        ("training", None),
        ("training.data.images", 16_000),
        ("training.data.fingerprints", ["train"]),
        ("training.progress.step", 3),
        ("training.progress.best_step", 3),
        ("training.settings.test_resize", 96),
        ("training.settings.epochs", 10),
        ("training.settings.steps", 10),
        ("training.settings.lr", 0.05),
        ("training.settings.backbone", "resnet12:dropout=0"),
        ("training.settings.teacher", "a path"),
        ("training.settings.init", "a path"),
    ],
)
def test_any_other_protocol_has_no_figure(row, path, value):
    *parents, name = path.split(".")
    place = row
    for parent in parents:
        place = place[parent]
    place[name] = value
    assert published(row) is None


def test_the_best_checkpoint_of_a_finished_run_of_any_seed_has_its_figure(row, tmp_path):
    row["training"]["progress"]["step"], row["training"]["settings"]["seed"] = 3, 7
    row["rerun"]["models"] = str(tmp_path)
    (tmp_path / "curves.jsonl").write_text(json.dumps({"step": 9, "loss": 1}) + "\n")
    assert published(row).accuracy == 83.14


def test_a_rival_that_starts_from_a_lesser_run_has_no_figure(reported):
    row = next(row for row in rows_of("table-a3", reported[0][0]) if row["model"] == "matchingnet")
    assert published(row).accuracy == 22.40
    row["training"]["init"]["settings"]["epochs"] = 1
    assert published(row) is None


def test_a_mean_over_twelve_sets_is_not_set_beside_a_mean_over_two(reported):
    rows = rows_of("table-a4", reported[0][0], {"eval.data": ["dtd", "svhn"], "projector": "fc"})
    assert "[" not in "".join(result_tables(list(rows))[0].lines[0])


@pytest.mark.parametrize(
    ("model", "tested", "trained"),
    [
        ("relationnet", {"head": "relation"}, {}),
        ("relationnet ata", {"query": 15}, {}),
        ("tpn ata", {"head": "tpn"}, {}),
        ("tpn ata", {"adapter": "none"}, {}),
        ("tpn ata", {"query": 15}, {}),
        ("matchingnet", {}, {"test_resize": None}),
        ("ldp-net", {}, {"val_episodes": 100}),
        ("ldp-net", {"head": "ldp:rounds=7"}, {}),
    ],
)
def test_a_rival_has_its_figure_only_under_its_own_codes_protocol(model, tested, trained, reported):
    row = next(row for row in rows_of("table-a3", reported[0][0]) if row["model"] == model)
    assert published(row)
    row["training"]["settings"] |= trained
    assert published(row | tested) is None


@pytest.mark.parametrize(
    ("recipe", "withheld"),
    [
        ("table-a1", {"mtl"}),
        ("table-a3", {"matchingnet", "protonet", "relationnet", "tpn", "ldp-net"}),
        ("table-b1", {"mct", "tmhfs"}),
    ],
)
def test_a_study_of_format_1_loses_the_figures_of_what_departed_from_the_code(recipe, withheld, reported):
    for row in rows_of(recipe, reported[0][0], former=True):
        settings = row["training"]["settings"]
        for name in ("frozen_start", "scale_start", "mirrored_pass"):  # which its runs did not record
            settings.pop(name, None)
        assert (published(row) is None) == (settings["method"] in withheld or row["head"] == "rdc")


def test_a_known_difference_of_the_model_is_printed_with_its_figure(reported):
    rows = [row for row in rows_of("table-a3", reported[0][0]) if row["model"] == "tpn ata"]
    assert "unit vectors" in result_tables(rows)[0].notes[-1]
