"""`import-weights`: a backbone trained in LibFewShot, as a checkpoint."""

from __future__ import annotations

from pathlib import Path

from fsl_fast import backbones, heads
from fsl_fast.backbones.libfewshot import convert, libfewshot_resize
from fsl_fast.common.errors import InputError
from fsl_fast.common.job_options import takes
from fsl_fast.common.options import parse_spec
from fsl_fast.common.outputs import output_file
from fsl_fast.methods import Recipe
from fsl_fast.model import Model, fill
from fsl_fast.store.checkpoints import save_model
from fsl_fast.training.options import ImportOptions


@takes(ImportOptions)
def import_weights(options: ImportOptions) -> Path:
    """Write a backbone that was trained in LibFewShot as a checkpoint, and return its path.

    The projector paper's fork of LibFewShot only resizes test images: for its weights, pass `test_resize=84`.

    Example:
        fsl_fast.import_weights("emb_func_best.pth", "imported.safetensors")
    """
    file, size, resize = options.file, options.image_size, options.test_resize
    path = output_file(options.out, options.overwrite, [file])
    if resize is not None and resize < size:
        raise InputError(f"Images are resized before they are cropped, so `test_resize` must be {size} or more.")
    preprocessing = Recipe(image_size=size, test_resize=resize or libfewshot_resize(size)).preprocessing()
    found, shown, weights = convert(Path(file).expanduser())
    name, changes = parse_spec(options.backbone or found)
    if name != found:
        raise InputError(f"{file} holds a {found}, not a {name}.")
    network = backbones.create(name, **{**shown, **changes})
    fill(network, weights, f"{file} does not fit {name}")
    save_model(path, Model(network, preprocessing, heads.create("prototype")))
    return path
