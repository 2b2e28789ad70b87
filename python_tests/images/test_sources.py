import numpy as np
import pytest
import torch
from PIL import Image

from fsl_fast.common.errors import InputError
from fsl_fast.common.job_options import Decoding
from fsl_fast.images.sources import check_sources, list_sources
from python_tests.data.samples import noise, write

PIXELS = noise("one")
FORMS = {
    "PIL": Image.fromarray,
    "array": lambda x: x,
    "channels first": lambda x: x.transpose(2, 0, 1),
    "float array": lambda x: x / 255,
    "int64 array": lambda x: x.astype(np.int64),
    "opaque": lambda x: np.dstack([x, np.full(x.shape[:2], 255, np.uint8)]),
    "tensor": lambda x: torch.tensor(x).permute(2, 0, 1),
    "float tensor": lambda x: (torch.tensor(x).permute(2, 0, 1) / 255).requires_grad_(),
}


def read(images, bit_depth=None):
    return [np.asarray(source.read(Decoding(bit_depth=bit_depth))[0]) for source in list_sources(images)]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_the_same_image_alone_or_listed(form):
    image = FORMS[form](PIXELS)
    np.testing.assert_array_equal(read(image), [PIXELS])
    np.testing.assert_array_equal(read([image, image]), [PIXELS, PIXELS])


def test_stacks():
    stack = np.stack([noise(number) for number in range(4)])
    np.testing.assert_array_equal(read(stack), stack)
    np.testing.assert_array_equal(read(torch.tensor(stack).permute(0, 3, 1, 2)), stack)
    np.testing.assert_array_equal(read(stack[..., 0]), stack[..., [0, 0, 0]])


def test_paths_in_a_list_a_column_or_a_folder(tmp_path):
    paths = [write(tmp_path / "a.png"), write(tmp_path / "deep" / "b.png")]
    for litter in "labels.csv", "defects.onnx", "defects.safetensors", ".DS_Store":
        (tmp_path / litter).write_text("no image")
    for given in paths, np.array(paths)[:, None], tmp_path:
        np.testing.assert_array_equal(read(given), [noise("a.png"), noise("b.png")])


@pytest.mark.parametrize("form", ["PNG", "JPEG", "TIFF", "GIF", "BMP", "WEBP"])
@pytest.mark.parametrize("loaded", [False, True])
def test_a_pil_image_serves_after_its_with_block(tmp_path, form, loaded):
    Image.fromarray(PIXELS).save(tmp_path / "image", form)
    with Image.open(tmp_path / "image") as image:
        if loaded:
            image.load()
    np.testing.assert_array_equal(read([image, image]), read([tmp_path / "image"] * 2))


def test_a_closed_pil_image_keeps_its_page(tmp_path):
    Image.fromarray(noise("first")).save(tmp_path / "a.tif", save_all=True, append_images=[Image.fromarray(PIXELS)])
    with Image.open(tmp_path / "a.tif") as image:
        image.seek(1)
    np.testing.assert_array_equal(read(image), [PIXELS])


def test_a_closed_pil_image_whose_pixels_are_gone_is_named(tmp_path):
    images = []
    for name in "deleted.png", "replaced.png":
        with Image.open(write(tmp_path / name)) as image:
            images.append(image)
    (tmp_path / "deleted.png").unlink()
    Image.new("RGB", (3, 3)).save(tmp_path / "replaced.png")
    with write(tmp_path / "nameless.png").open("rb") as file:
        images.append(Image.open(file))
    images.append(Image.open(write(tmp_path / "drawn on.png")))
    images[-1].putpixel((0, 0), (1, 2, 3))
    images[-1].close()
    for image in images:
        with pytest.raises(InputError, match=r"image 0: .* closed.*image\.copy\(\)"):
            read(image)


def test_twelve_bits_in_memory_need_their_depth():
    grey = PIXELS[..., 0]
    deep = np.rint(grey / 255 * 4095).astype(np.uint16)
    with pytest.raises(InputError, match="`bit_depth=12`"):
        check_sources(list_sources(deep), Decoding())
    np.testing.assert_array_equal(read(deep, 12)[0][..., 0], grey)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (PIXELS / 127.5 - 1, "unnormalised"),
        (PIXELS.astype(np.float32), "unnormalised"),
        (np.full((6, 8), np.nan), "unnormalised"),
        ([np.zeros((6, 8, 7))], "not an image"),
        ([PIXELS, None], "image 1 is None"),
        ([{}], "not an image"),
        ("nowhere", "do not exist"),
    ],
)
def test_what_is_no_image_is_named(given, message):
    with pytest.raises(InputError, match=message):
        read(given)
