"""Frames of a video, and their like, on real images."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageChops, ImageEnhance

from fsl_fast import FewShotClassifier
from fsl_fast.classifier.near_copies import group_near_copies, spectrum
from fsl_fast.classifier.summary import describe
from python_tests.classifier.classifier_cases import untrained

PRETRAINED = {"model": "timm/resnet18.a1_in1k", "image_size": 96}


def recompressed(image):
    file = io.BytesIO()
    ImageEnhance.Brightness(image).enhance(0.9).resize((90, 70)).save(file, "JPEG", quality=80)
    return Image.open(file)


def frames(image):
    return [image, ImageChops.offset(image, 2), image.transform(image.size, Image.AFFINE, (1, 0, 5, 0, 1, 0))]


def some(folder, classes, numbers):
    paths = [sorted(label.iterdir())[n] for label in sorted(folder.iterdir())[classes] for n in numbers]
    return [Image.open(path).convert("RGB") for path in paths], [path.parent.name for path in paths]


def groups_by_pixels(images, labels):
    pixels = torch.tensor(np.stack([image.resize((84, 84)) for image in images])).permute(0, 3, 1, 2) / 255
    return group_near_copies(torch.tensor(labels), [torch.eye(len(images))], spectrum(pixels)).tolist()


@pytest.mark.parametrize("name", ["eurosat", "chestx", "isic", "omniglot"])
def test_the_pixels_tell_copies_from_other_images(name, real_data):
    images, _ = some(real_data(name), slice(3), range(15))
    copies = [copy for image in images for copy in (*frames(image), recompressed(image))]
    groups = np.reshape(groups_by_pixels(copies, [row // 60 for row in range(180)]), (45, 4))
    assert len(set(groups[:, 0])) == 45
    found = groups[:, 1:] == groups[:, :1]
    assert found[:, :2].all()
    # JPEG replaces the faint grain of a forest or a bare field, which is all the detail that it has.
    assert found[:, 2].mean() >= (0.5 if name == "eurosat" else 0.95)


@pytest.mark.parametrize("name", ["resisc45", "isic"])
def test_mirrored_and_turned_copies_are_found(name, real_data):
    images, _ = some(real_data(name), slice(3), range(5))
    quarter_turns = Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_180
    copies = [[image, *map(image.transpose, quarter_turns), image.rotate(3), image.rotate(-5)] for image in images]
    groups = groups_by_pixels([copy for some in copies for copy in some], [row // 30 for row in range(90)])
    assert groups == [row // 6 for row in range(90)]


def test_parts_under_a_fixed_camera_are_not_copies(real_data):
    (scene,), _ = some(real_data("eurosat"), slice(4, 5), [0])
    chance = np.random.default_rng(0)
    photos = np.asarray(scene) + chance.normal(0, 2, (10, 64, 64, 3))
    for place, photo in enumerate(photos[5:]):
        photo[8 * place + 10 : 8 * place + 16, 20:26] = 0
    images = [Image.fromarray(photo.clip(0, 255).astype(np.uint8)) for photo in photos]
    assert groups_by_pixels(images, [0] * 5 + [1] * 5) == list(range(10))


def test_frames_of_a_video_change_neither_the_estimate_nor_the_flag(real_data):
    (images, labels), new = (some(real_data("isic"), slice(5), numbers) for numbers in (range(5), range(5, 25)))
    clean = FewShotClassifier(**PRETRAINED).fit(images, labels)
    copied = FewShotClassifier(**PRETRAINED).fit([x for image in images for x in frames(image)], np.repeat(labels, 3))
    assert copied.estimate_.low < copied.score(*new) < copied.estimate_.high < 0.9
    assert copied.estimate_.accuracy == pytest.approx(clean.estimate_.accuracy, abs=0.125)
    assert np.sum(copied.estimate_.confusion) == 25
    assert copied.assess(new[0]).unfamiliar.mean() <= 0.1
    confidence = [classifier.predict_proba(new[0]).max(1).mean() for classifier in (clean, copied)]
    assert confidence[1] == pytest.approx(confidence[0], abs=0.1)
    assert "image 0 and 2 more" in describe(copied.classifier_)


def test_copies_that_are_added_later_join_their_groups(real_data, tmp_path):
    images, labels = some(real_data("isic"), slice(3), range(3))
    model, later = untrained(tmp_path / "model", size=64), [frames(image)[2] for image in images]
    whole = FewShotClassifier(model).fit(images + later, labels * 2)
    FewShotClassifier(model).fit(images, labels).save(tmp_path / "part")
    grown = FewShotClassifier.load(tmp_path / "part").add(later, labels)
    assert np.sum(grown.estimate_.confusion) == 9
    np.testing.assert_allclose(grown.predict_proba(images), whole.predict_proba(images), atol=1e-4)


def test_a_fine_tuned_fit_holds_copies_out_together(real_data, tmp_path):
    images, labels = some(real_data("isic"), slice(2), range(2))
    tuned = FewShotClassifier(untrained(tmp_path / "model", size=48), adapter="finetune:epochs=1", folds=2)
    tuned.fit([x for image in images for x in frames(image)], np.repeat(labels, 3))
    assert np.sum(tuned.estimate_.confusion) == 4


def test_one_video_a_class_gives_no_estimate(real_data, tmp_path):
    images, labels = some(real_data("isic"), slice(3), [0])
    classifier = FewShotClassifier(untrained(tmp_path / "model", size=64))
    assert classifier.fit([x for image in images for x in frames(image)], np.repeat(labels, 3)).estimate_ is None
