import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import CenterCrop, Resize

import fsl_fast
from fsl_fast import InputError
from fsl_fast.store.models import load_model
from python_tests.backbones.test_libfewshot import conv64f, saved, trained


def test_imported_weights_evaluate_and_start_a_run(stripes, train_small, tmp_path):
    weights, image, expected = trained(conv64f)
    path = fsl_fast.import_weights(saved(tmp_path, weights), tmp_path / "model.safetensors")
    torch.testing.assert_close(load_model(path).backbone(image), expected, rtol=1e-4, atol=1e-4)
    (row,) = fsl_fast.evaluate(path, stripes / "test", query=3, episodes=10)
    assert row["accuracy"] > 40
    run = train_small(tmp_path / "run", init=path, steps=0)
    assert load_model(run).backbone.digest() == load_model(path).backbone.digest()


def test_options_and_refusals(tmp_path):
    source, out = saved(tmp_path, trained(conv64f)[0]), tmp_path / "model.safetensors"
    with pytest.raises(InputError, match="holds a conv64f, not a resnet12"):
        fsl_fast.import_weights(source, out, backbone="resnet12")
    assert load_model(fsl_fast.import_weights(source, out, backbone="conv64f:pools=3")).backbone.options["pools"] == 3
    with pytest.raises(InputError, match="`overwrite=True`"):
        fsl_fast.import_weights(source, out)


@pytest.mark.parametrize(
    ("options", "resize", "size"),
    [({}, 96, 84), ({"image_size": 224}, 256, 224), ({"image_size": 80}, 92, 80), ({"test_resize": 84}, 84, 84)],
)
def test_images_are_prepared_as_libfewshot_or_its_fork_prepares_them(options, resize, size, tmp_path):
    path = fsl_fast.import_weights(saved(tmp_path, trained(conv64f)[0]), tmp_path / "model.safetensors", **options)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (130, 170, 3), dtype=np.uint8))
    expected = CenterCrop(size)(Resize((resize, resize))(image))
    assert np.array_equal(load_model(path).preprocessing.pixels(image), expected)


def test_a_resize_under_the_size_is_refused(tmp_path):
    with pytest.raises(InputError, match="`test_resize` must be 84 or more"):
        fsl_fast.import_weights(saved(tmp_path, trained(conv64f)[0]), tmp_path / "model.safetensors", test_resize=80)
