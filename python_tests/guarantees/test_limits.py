"""Sizes over the limits are refused before any work, and those within them take only the memory that they need."""

import pytest
import torch

import fsl_fast
from fsl_fast import InputError
from fsl_fast.data import LazyTasks, open_images, sample_episodes, sampling
from fsl_fast.images import Preprocessing
from fsl_fast.images.preprocessing import MAX_SIDE
from fsl_fast.store.models import load_model
from fsl_fast.studies import cost
from fsl_fast.studies.plan import make_plan
from fsl_fast.studies.recipe import read_recipe

SMALL = {"way": 3, "shot": 2, "query": 3, "episodes": 30, "device": "cpu"}


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"episodes": 10**9}, "1,000,000"),
        ({"episodes": 10**6, "shot": 50}, "268,435,456"),
        ({"way": 10**12}, "1,000,000"),
        ({"shot": 10**12}, "1,000,000"),
        ({"query": 10**12}, "1,000,000"),
        ({"image_size": 20_000}, "4,096"),
    ],
)
def test_a_size_is_refused_before_models_or_images_are_looked_for(options, limit, tmp_path):
    changes = {name if name == "image_size" else f"eval.{name}": value for name, value in options.items()}
    for job in (
        lambda: fsl_fast.evaluate("no model", "no data", **options),
        lambda: fsl_fast.analyze("no model", "no source", "no data", tmp_path, **options),
        lambda: fsl_fast.study("table-b1", "no data", tmp_path, changes=changes),
        lambda: fsl_fast.study("table-b1", "no data", tmp_path, changes=changes, dry_run=True),
    ):
        with pytest.raises(InputError, match=f"limit of {limit}"):
            job()


def test_views_and_the_side_before_a_crop_have_limits():
    for views in ",".join("S" * 101), "R" * 21:
        with pytest.raises(InputError, match="limit of 100 views, of 20 letters"):
            fsl_fast.evaluate("no model", "no data", views=views)
    colours = {"mean": (0, 0, 0), "std": (1, 1, 1)}
    Preprocessing(size=MAX_SIDE, resize=MAX_SIDE, **colours)
    with pytest.raises(InputError, match="limit of 4,096"):
        Preprocessing(size=84, resize=MAX_SIDE + 1, **colours)


def test_a_seed_of_any_length_serves(small_run, stripes):
    long, short = (fsl_fast.evaluate(small_run, stripes / "test", seed=s, **SMALL)[0] for s in (10**22, 10**22 % 2**64))
    assert long["per_episode"] == short["per_episode"]


def test_lazy_episodes_are_the_same_episodes(stripes):
    images, shape = open_images(stripes / "test"), {"way": 3, "shot": 2, "query": 3, "seed": 1, "imbalance": 0.5}
    late, whole = LazyTasks(images, count=20, **shape)[15:99], sample_episodes(images, count=20, **shape)
    assert torch.equal(late.episodes.query, whole.episodes.query[15:]) and torch.equal(late.answers, whole.answers[15:])


def test_an_evaluation_holds_few_episodes_at_a_time(small_run, stripes, tmp_path, monkeypatch):
    (whole,), counts = fsl_fast.evaluate(small_run, stripes / "test", **SMALL), []

    def counted(images, count, **shape):
        counts.append(count)
        return sample_episodes(images, count=count, **shape)

    monkeypatch.setattr(sampling, "sample_episodes", counted)
    monkeypatch.setattr(sampling, "BLOCK_IMAGES", 4 * (6 + 3 * 9))
    for episodes in 10, 30:
        (row,) = fsl_fast.evaluate(small_run, stripes / "test", out=tmp_path, **SMALL | {"episodes": episodes})
    assert (row["per_episode"], max(counts)) == (whole["per_episode"], 4)


def test_a_dry_run_times_few_large_images_at_a_time(small_run):
    model, batches = load_model(small_run), []
    model.backbone.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    cost.Prices().per_image(model, 160)
    # The backward pass needs at least the first convolution's output: 64 channels of float32.
    assert max(batches) * 64 * 160**2 * 4 <= cost.CPU_BYTES_TO_TIME


@pytest.mark.parametrize(("backbone", "size"), [("timm/test_resnet.r160_in1k", 160), ("timm/test_vit:size=64", 64)])
def test_a_timm_model_is_priced_at_its_own_size(backbone, size, tmp_path):
    recipe = f'source = "s"\neval.data = "t"\nrun = [{{ name = "a", backbone = "{backbone}" }}, {{ init = "a" }}]'
    (tmp_path / "recipe.toml").write_text(recipe)
    for run in make_plan(read_recipe(tmp_path / "recipe.toml"), {}).runs:
        assert run.untrained(classes=5, images=100)[1].size == size
