import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import fsl_fast
from fsl_fast import InputError
from fsl_fast.data import open_images, sample_episodes
from fsl_fast.evaluation import headings, scoring
from fsl_fast.features import embedding
from fsl_fast.reports.comparisons import episodes_of
from fsl_fast.reports.labels import protocol_label
from fsl_fast.store.models import load_model

SMALL = {"way": 3, "shot": 2, "query": 4, "episodes": 12, "device": "cpu"}
TUNED = {"adapter": "finetune:epochs=1", "views": "S,SRJH", "head": ["mct", "tuned"], "episodes": 4}


@pytest.fixture
def evaluate(small_run, stripes):
    return lambda models=small_run, data=stripes / "test", **changes: fsl_fast.evaluate(models, data, **SMALL | changes)


@pytest.fixture
def embedded(monkeypatch):
    """The index of every image that is loaded to be embedded."""
    indices, load = [], embedding.read_pixels

    def watched(images, some, preprocessing):
        indices.extend(some)
        return load(images, some, preprocessing)

    monkeypatch.setattr(embedding, "read_pixels", watched)
    return indices


def test_accuracy_equals_a_plain_loop(evaluate, small_run, stripes):
    (row,) = evaluate(seed=3)
    model, images = load_model(small_run), open_images(stripes / "test")
    pixels = np.stack([Image.open(path).resize((16, 16), Image.Resampling.BILINEAR) for path in images.paths])
    inputs = torch.tensor((pixels / 255 - model.preprocessing.mean) / model.preprocessing.std).permute(0, 3, 1, 2)
    z = model.backbone.double()(inputs)
    drawn, expected = sample_episodes(images, way=3, shot=2, query=4, count=12, seed=3).episodes, []
    for support, query in zip(drawn.support, drawn.query, strict=True):
        nearest = torch.cdist(z[query], z[support].view(3, 2, -1).mean(1)).argmin(1)
        expected.append(100 * np.mean(images.labels[support[2 * nearest]] == images.labels[query]))
    assert row["per_episode"] == pytest.approx(expected)
    assert (row["accuracy"], row["ci95"]) == pytest.approx((np.mean(expected), 1.96 * np.std(expected) / 12**0.5))


def test_each_draw_of_the_queries_has_its_own_row(evaluate, tmp_path):
    rows = [evaluate(query=2, imbalance=imbalance, out=tmp_path)[0] for imbalance in (None, 2, 0, 2.0)]
    assert [row["imbalance"] for row in rows] == [None, 2, 0, 2]
    assert len({row["key"] for row in rows}) == len({tuple(row["per_episode"]) for row in rows}) == 3
    assert fsl_fast.evaluate(**rows[2]["rerun"])[0]["per_episode"] == rows[2]["per_episode"]


def test_each_used_image_is_embedded_once_and_never_again(evaluate, embedded, stripes):
    options = {"head": ["prototype", "logistic", "dn4", "mct"], "shot": [1, 2], "episodes": 2}
    first = evaluate(**options)
    images, used = open_images(stripes / "test"), set()
    for shot in (1, 2):
        drawn = sample_episodes(images, way=3, shot=shot, query=4, count=2, seed=0).episodes
        used |= {*drawn.support.flatten().tolist(), *drawn.query.flatten().tolist()}
    assert sorted(embedded) == sorted(used)
    assert evaluate(**options) == first
    assert len(embedded) == len(used) < len(images)
    assert [row["transductive"] for row in first] == [False] * 6 + [True] * 2


def test_the_cache_serves_nothing_stale(evaluate, embedded, train_small, stripes, tmp_path):
    data = shutil.copytree(stripes / "test", tmp_path / "data")

    def newly_embedded(**changes):
        embedded.clear()
        evaluate(data=data, episodes=60, **changes)
        return len(embedded)

    assert newly_embedded() == 72
    Image.new("RGB", (24, 24), "red").save(data / "test0" / "0.png")
    assert newly_embedded() == 1
    assert newly_embedded(image_size=20) == 72
    other = train_small(tmp_path / "run", seed=1)
    assert newly_embedded(models=other) == 72


def test_results_are_kept_and_only_the_missing_is_done(evaluate, embedded, tmp_path, private_cache):
    first = evaluate(out=tmp_path, episodes=5)
    shutil.rmtree(private_cache)
    embedded.clear()
    assert evaluate(out=tmp_path, episodes=5) == first
    assert embedded == []
    more = evaluate(out=tmp_path, head=["prototype", "ridge"])
    assert more == evaluate(head=["prototype", "ridge"])
    assert more[0]["per_episode"][:5] == first[0]["per_episode"]
    assert json.loads((tmp_path / "results.json").read_text()) == {"format": 1, "rows": first + more}


def test_a_retrained_model_is_not_given_its_old_result(evaluate, train_small, tmp_path):
    rows = [evaluate(train_small(tmp_path / "run", seed=seed, overwrite=True), out=tmp_path)[0] for seed in (0, 1)]
    assert rows[0]["per_episode"] != rows[1]["per_episode"]


def test_a_row_names_its_classes_and_can_be_rerun(evaluate):
    (row,) = evaluate(classes=["test4", "test0", "test2"], head="prototype:metric=cosine", seed=5, image_size=20)
    assert row["classes"] == {"test0": 12, "test2": 12, "test4": 12}
    assert fsl_fast.evaluate(**row["rerun"], device="cpu") == [row]


def test_fine_tuning_continues_after_an_interruption(evaluate, tmp_path, monkeypatch):
    whole = evaluate(**TUNED)
    make_views, made = scoring.make_views, []

    def interrupted(*arguments):
        made.append(arguments)
        if len(made) == 3:
            raise KeyboardInterrupt
        return make_views(*arguments)

    monkeypatch.setattr(scoring, "make_views", interrupted)
    with pytest.raises(KeyboardInterrupt):
        evaluate(out=tmp_path, **TUNED)
    with next((tmp_path / "episodes").iterdir()).open("a") as journal:
        journal.write("[0,1,")
    assert evaluate(out=tmp_path, **TUNED) == whole
    assert len(made) == 5


def test_repeated_plain_views_equal_the_bank(evaluate):
    for head in ("logistic", "mct"):
        banked, viewed = evaluate(head=head, views=["none", "S,S"])
        assert banked["per_episode"] == viewed["per_episode"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"head": ["prototype", "logistics"]}, "Did you mean 'logistic'"),
        ({"head": "can"}, "method='can'"),
        ({"head": "tuned"}, "adapter='finetune'"),
        ({"adapter": "maml"}, "maml or boil model"),
        ({"views": "SX"}, "not a view"),
        ({"way": 7}, "need 7 classes, but .* has 6"),
        ({"shot": [1, 9]}, "need 13 images a class"),
        ({"models": "runs/missing"}, "does not exist"),
        ({"image_size": 4}, "cannot take 4 px"),
    ],
)
def test_mistakes_are_refused_before_any_work(changes, message, evaluate, embedded, tmp_path):
    with pytest.raises(InputError, match=message):
        evaluate(out=tmp_path / "out", **changes)
    assert embedded == []
    assert not (tmp_path / "out").exists()


def test_a_users_results_file_is_left_alone(evaluate, tmp_path):
    (tmp_path / "results.json").write_text("[1, 2]")
    with pytest.raises(InputError, match="does not hold fsl_fast's results"):
        evaluate(out=tmp_path)
    assert (tmp_path / "results.json").read_text() == "[1, 2]"


@pytest.mark.full  # heads/test_easyfsl.py holds the heads to it in every run
def test_a_pretrained_resnet_agrees_with_easyfsl_on_eurosat(real_data):
    with fsl_fast.ops.backend("native"):
        heads = ["prototype", "prototype:metric=euclidean"]
        rows = fsl_fast.evaluate("timm/resnet18.a1_in1k", real_data("eurosat"), head=heads, image_size=112)
    # easyfsl 1.5's PrototypicalNetworks on its own episodes, with and without feature_normalization=2.
    assert [row["accuracy"] for row in rows] == pytest.approx([80.7, 78.3], abs=2)


def test_fine_tuning_and_views_work_on_a_timm_model(real_data):
    options = {"image_size": 64, "episodes": 2, "query": 10, "adapter": "finetune:epochs=2", "views": "S,SH"}
    (row,) = fsl_fast.evaluate("timm/resnet18.a1_in1k", real_data("eurosat"), head="mct", **options)
    assert row["accuracy"] > 40  # twice chance


def test_an_option_that_the_key_does_not_know_changes_it_only_when_set(evaluate, monkeypatch):
    (before,) = evaluate()
    monkeypatch.setattr(headings, "RESOLVED_OPTIONS", headings.RESOLVED_OPTIONS - {"skip_unreadable"})
    (unset,), (changed,) = evaluate(), evaluate(skip_unreadable=True)
    assert unset["key"] == before["key"] != changed["key"]
    assert episodes_of(unset) == episodes_of(before) != episodes_of(changed)
    assert protocol_label(changed).endswith("skip_unreadable True")


def test_none_among_heads_is_the_models_own(evaluate):
    assert evaluate(head=[None, "ridge"])[0]["key"] == evaluate()[0]["key"]


def test_bfloat16_features_are_close_and_cached_apart(evaluate, embedded, small_run):
    (exact,), once = evaluate(), len(embedded)
    (rough,) = evaluate(precision="bfloat16")
    assert len(embedded) == 2 * once
    assert rough["key"] != exact["key"] and rough["rerun"]["precision"] == "bfloat16"
    model, needs = load_model(small_run), (fsl_fast.backbones.VECTOR,)
    pixels = torch.randint(256, (4, 3, 16, 16), dtype=torch.uint8)
    (full,), (half,) = (
        embedding.Extractor(replace(model, precision=p)).of_pixels(pixels, needs) for p in ("float32", "bfloat16")
    )
    assert 1e-4 < (full - half).norm() / full.norm() < 0.03
    with pytest.raises(InputError, match="precision"):
        evaluate(precision="int8")
