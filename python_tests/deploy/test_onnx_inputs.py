from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from fsl_fast.common.errors import InputError
from fsl_fast.deploy import onnx_inputs
from fsl_fast.images import Preprocessing
from fsl_fast.images.preprocessing import resized
from fsl_fast.runtime.onnx_model import open_session

PLAIN = Preprocessing(size=32, resize=32, mean=(0, 0, 0), std=(1, 1, 1))
CHANCE = np.random.default_rng(0)
SHAPES = [(1, 1), (32, 32), (2, 900), (900, 2), (57, 31), (700, 1100), *CHANCE.integers(2, 200, (40, 2)).tolist()]


@pytest.mark.parametrize(("size", "resize"), [(32, 32), (32, 37), (84, 92)])
def test_the_graph_comes_to_pillows_very_pixels(size, resize):
    preprocessing = replace(PLAIN, size=size, resize=resize)
    session = open_session(onnx_inputs.front(onnx_inputs.IMAGES, preprocessing).SerializeToString(), threads=1)
    for shape in SHAPES:
        images = CHANCE.integers(0, 256, (2, *shape, 3), np.uint8)
        expected = [preprocessing.pixels(Image.fromarray(image)).transpose(2, 0, 1) for image in images]
        np.testing.assert_array_equal(session.run(None, {"images": images})[0], expected, str(shape))


def test_the_order_of_the_passes_changes_only_rounding():
    for shape in SHAPES:
        image = Image.fromarray(CHANCE.integers(0, 256, (*shape, 3), np.uint8))
        whole = np.asarray(image.resize((40, 30), Image.Resampling.BILINEAR), int)
        assert np.abs(np.asarray(resized(image, 40, 30)) - whole).max() <= 1


@pytest.mark.parametrize("change", [{"interpolation": "bicubic"}, {"keep_aspect": True}])
def test_other_geometry_is_refused(change):
    with pytest.raises(InputError, match="bilinearly to a square"):
        onnx_inputs.front(onnx_inputs.IMAGES, replace(PLAIN, **change))


def test_a_fixed_size_graph_only_crops():
    preprocessing = replace(PLAIN, resize=37)
    session = open_session(onnx_inputs.front(onnx_inputs.IMAGES, preprocessing, fixed_size=True).SerializeToString())
    image = CHANCE.integers(0, 256, (37, 37, 3), np.uint8)
    expected = preprocessing.pixels(Image.fromarray(image)).transpose(2, 0, 1)
    np.testing.assert_array_equal(session.run(None, {"images": image[None]})[0][0], expected)


def test_a_session_keeps_within_the_jobs_cpus(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    session = open_session(onnx_inputs.front(onnx_inputs.IMAGES, PLAIN).SerializeToString())
    assert session.get_session_options().intra_op_num_threads == 3
