"""`predict`: labels for new images. With an ONNX file it imports no torch."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from fsl_fast import runtime
from fsl_fast.errors import InputError
from fsl_fast.files import PathLike, atomic
from fsl_fast.image_files import find_images
from fsl_fast.jobs.outputs import output_file
from fsl_fast.predictor import Predictions, Predictor
from fsl_fast.progress import bar
from fsl_fast.reports.predictions import as_csv
from fsl_fast.sources import Source


def predict(
    file: PathLike,
    paths: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    transductive: bool = False,
    balanced: bool = False,
    bit_depth: int | None = None,
    overwrite: bool = False,
    device: str | None = None,
) -> Predictions:
    """Label the images that `paths` name or hold, with a fitted classifier or its ONNX export, and write a CSV `out`.

    Images that cannot be read are listed in the result's `unreadable`. `bit_depth` defaults to that of the fit.
    """
    images = find_images(paths if isinstance(paths, Sequence) and not isinstance(paths, str) else [paths])
    table = None if out is None else output_file(out, overwrite, [file, *images])
    classifier = _load(Path(file).expanduser(), transductive, balanced, device)
    if bit_depth is not None:
        classifier.bit_depth = bit_depth
    with bar("Labelling", len(images)) as advance:
        predictions = classifier.assess_readable([Source(path) for path in images], advance)
    if table:
        with atomic(table) as partial:
            partial.write_bytes(as_csv(predictions))
    return predictions


def _load(path: Path, transductive: bool, balanced: bool, device: str | None) -> Predictor:
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"  # its JSON header follows the header's length
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Pass a file that `fsl-fast fit` or `export` wrote.") from error
    if is_safetensors:
        if find_spec("torch") is None:
            raise InputError(f"{path} needs torch. Pass the ONNX file that `fsl-fast export` makes of it.")
        from fsl_fast.jobs.classifier import FewShotClassifier

        return FewShotClassifier.load(path, device=device).set_params(transductive=transductive, balanced=balanced)
    if transductive or device not in (None, "cpu"):
        raise InputError(
            "An ONNX file scores each image alone, on the CPU: pass the .safetensors file that it came from."
        )
    return runtime.Classifier(path)
