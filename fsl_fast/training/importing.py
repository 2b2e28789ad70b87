"""`import-weights`: a backbone trained in LibFewShot, as a checkpoint."""

from __future__ import annotations

from pathlib import Path

from fsl_fast import backbones, heads
from fsl_fast.backbones.libfewshot import convert, libfewshot_resize
from fsl_fast.common.errors import InputError
from fsl_fast.common.files import PathLike
from fsl_fast.common.options import Count, checked, parse_spec
from fsl_fast.common.outputs import output_file
from fsl_fast.methods import Recipe
from fsl_fast.model import Model, fill
from fsl_fast.store.checkpoints import save_model


def import_weights(
    file: PathLike,
    out: PathLike,
    *,
    backbone: str | None = None,
    image_size: int = 84,
    test_resize: int | None = None,
    overwrite: bool = False,
) -> Path:
    """`backbone` gives the options that weights cannot show, as in "conv64f:slope=0.2,pools=3".

    Test images are resized to `test_resize` and centre-cropped to `image_size`. The default is LibFewShot's, 96 for 84.
    The projector paper's fork of it only resizes: for its weights, pass 84.
    """
    path = output_file(out, overwrite, [file])
    size, resize = checked("image_size", image_size, Count), checked("test_resize", test_resize, Count | None)
    if resize is not None and resize < size:
        raise InputError(f"Images are resized before they are cropped, so `test_resize` must be {size} or more.")
    preprocessing = Recipe(image_size=size, test_resize=resize or libfewshot_resize(size)).preprocessing()
    found, options, weights = convert(Path(file).expanduser())
    name, changes = parse_spec(backbone or found)
    if name != found:
        raise InputError(f"{file} holds a {found}, not a {name}.")
    network = backbones.create(name, **{**options, **changes})
    fill(network, weights, f"{file} does not fit {name}")
    save_model(path, Model(network, preprocessing, heads.create("prototype")))
    return path
