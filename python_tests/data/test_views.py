import numpy as np
import pytest
import torch
from PIL import Image

from fsl_fast.common.errors import InputError
from fsl_fast.data import load_pixels, make_views, open_images, parse_views
from fsl_fast.images import Preprocessing

SMALL = Preprocessing(size=28, resize=32, mean=(0, 0, 0), std=(1, 1, 1))
EVERY = range(8)


def test_parsing():
    assert ",".join(parse_views("standard")) == "S,SRJH,SR,SJ,SH,SRJH,SR,SRJ,SJH,SH"
    assert ",".join(parse_views("ChestX")) == "S,SJH,C,CJ,CH,CJH,C,CJ,CJH,CH"
    assert parse_views("s, cJh") == ("S", "CJH")
    for text in "", "S,,C", "SX", "standrad":
        with pytest.raises(InputError, match=r"standard or chestx.*R \(rotate\)"):
            parse_views(text)


def test_s_is_the_preprocessing_and_h_its_mirror(photos):
    plain = load_pixels(photos, EVERY, SMALL)
    scaled, *mirrored = make_views(photos, EVERY, ["S", *["SH"] * 25], SMALL, 0)
    assert torch.equal(scaled, plain)
    kept, flipped = ((torch.stack(mirrored) == image).flatten(2).all(2) for image in (plain, plain.flip(-1)))
    assert (kept ^ flipped).all() and 70 < flipped.sum() < 130
    assert flipped.any(0).all() and kept.any(0).all()


def test_an_images_views_ignore_the_other_images(photos):
    views = (*parse_views("standard"), *parse_views("chestx"), "JRC", "H")
    whole = make_views(photos, EVERY, views, SMALL, 5)
    assert (whole.shape, whole.dtype) == ((22, 8, 3, 28, 28), torch.uint8)
    for rows in [6, 2, 6], [3]:
        assert torch.equal(make_views(photos, torch.tensor(rows), views, SMALL, 5), whole[:, rows])


@pytest.mark.parametrize("view", ["SR", "SJ", "C", "RS"])
def test_views_and_seeds_draw_afresh(photos, view):
    versions = torch.cat([make_views(photos, EVERY, [view, view], SMALL, seed) for seed in (0, 1)])
    assert len(versions.flatten(0, 1).unique(dim=0)) == 4 * 8


def test_a_view_without_a_size_begins_with_s(photos):
    assert torch.equal(*(make_views(photos, EVERY, [view], SMALL, 0) for view in ("RJ", "SRJ")))


def test_letters_apply_left_to_right_and_c_crops_the_original(tmp_path):
    (tmp_path / "a").mkdir()
    Image.new("L", (96, 96), 200).save(tmp_path / "a/flat.png")
    (tmp_path / "b").mkdir()
    Image.fromarray(np.tile(np.array([0, 0, 0, 255, 255, 255], np.uint8), (96, 16))).save(tmp_path / "b/stripes.png")
    views = make_views(open_images(tmp_path), [0, 1], ["SR", "RS", "C", "SC"] * 10, SMALL, 0).unflatten(0, (10, 4))
    # Turned last, the black corners keep a hard edge; turned first, resizing blends it.
    assert views[:, 0, 0].unique().tolist() == [0, 200] and len(views[:, 1, 0].unique()) > 20
    # Fine stripes fade on scaling down, so a crop of the original has more contrast than a crop of the scaled image.
    assert views[:, 2, 1].float().std() > 1.3 * views[:, 3, 1].float().std()


def test_views_are_finished_on_the_device(photos):
    """A meta tensor has no values, so a step that went back to the host would fail."""
    assert make_views(photos, EVERY, ["SRJH", "CJ"], SMALL, 0, "meta").is_meta
