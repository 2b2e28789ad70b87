"""A classifier's ONNX files beside PyTorch, on images that neither the fit nor `export --int8` has seen.

    python benchmarks/onnx_deployment.py SET [SET ...]

Each SET is a folder of class folders. Prints a Markdown table, and exits 1 if a float32 file differs from PyTorch by
more than 1e-4. With --latency, the table is of sizes and times, which need a quiet machine.
"""

import argparse
import shutil
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np

import fsl_fast
from fsl_fast.classifier.options import DEFAULT_MODEL
from fsl_fast.common.job_options import Decoding
from fsl_fast.deploy.summary import Exported
from fsl_fast.images.reading import read_image
from fsl_fast.runtime.onnx_model import open_session

WAYS = SHOTS = 5
FOR_INT8 = 40  # images of each class
PHOTOS = (1080, 1920), (3000, 4000)
ACCURACY = [f"{kind}: {what}" for kind in ("float32", "int8") for what in ("difference", "same label", "accuracy")]
LATENCY = ["float32", *(f"On {width} x {height}" for height, width in PHOTOS), "`--fixed-size`", "`--int8`"]


def prepare(folder: Path, model: str, queries: int, scratch: Path) -> tuple[fsl_fast.FewShotClassifier, list[Path]]:
    """Writes the classifier and the images for int8 into `scratch`, and returns further images."""
    classes = sorted(path for path in folder.iterdir() if path.is_dir())
    members = [sorted(one.iterdir()) for one in classes[:: len(classes) // WAYS][:WAYS]]
    support = [path for paths in members for path in paths[:SHOTS]]
    for label, paths in enumerate(members):
        (scratch / "images" / str(label)).mkdir(parents=True)
        for path in paths[SHOTS : SHOTS + FOR_INT8]:
            shutil.copy(path, scratch / "images" / str(label))
    classifier = fsl_fast.FewShotClassifier(model, precision="float32", device="cpu")
    classifier.fit(support, [path.parent.name for path in support])
    classifier.save(scratch / "fitted")
    return classifier, [path for paths in members for path in paths[SHOTS + FOR_INT8 :][:queries]]


def export_int8(scratch: Path) -> Exported | None:
    try:
        return fsl_fast.export(scratch / "fitted", scratch / "int8.onnx", int8=True, images=scratch / "images")
    except fsl_fast.InputError as refusal:
        print(refusal, file=sys.stderr)
        return None


def accuracy(classifier: fsl_fast.FewShotClassifier, others: list[Path], scratch: Path) -> tuple[list[str], float]:
    """The cells, and float32's largest difference."""
    # A new size for each, enlarged and reduced, goes into the graph as it is.
    sizes = np.random.default_rng(0).integers(64, 640, (len(others), 2)).tolist()
    images = [np.asarray(read_image(path, Decoding()).resize(size)) for path, size in zip(others, sizes, strict=True)]
    expected = classifier.predict_proba(images)
    cells, differences = [], []
    for exported in fsl_fast.export(scratch / "fitted", scratch / "float32.onnx"), export_int8(scratch):
        if exported is None:
            cells += ["refused", "", ""]
            continue
        session = open_session(exported.path, threads=1)
        got = np.concatenate([session.run(["probabilities"], {"images": image[None]})[0] for image in images])
        differences.append(np.abs(got - expected).max())
        right = np.mean(classifier.classes_[got.argmax(1)] == [path.parent.name for path in others])
        cells += [f"{differences[-1]:.1g}", f"{np.mean(got.argmax(1) == expected.argmax(1)):.0%}", f"{right:.0%}"]
    return cells, differences[0]


def latency(scratch: Path) -> list[str]:
    plain = fsl_fast.export(scratch / "fitted", scratch / "float32.onnx")
    fixed = fsl_fast.export(scratch / "fitted", scratch / "fixed.onnx", fixed_size=True)
    quantised = export_int8(scratch)
    session, photos = open_session(plain.path, threads=1), []
    for shape in PHOTOS:
        run = partial(session.run, None, {"images": np.random.default_rng(0).integers(0, 256, (1, *shape, 3), "u1")})
        photos.append(f"{np.median(timeit.repeat(run, number=1, repeat=9)) * 1e3:.0f} ms")
    first, *others = (
        f"{measured.size / 1e6:.1f} MB, {measured.seconds * 1e3:.0f} ms" if measured else "refused"
        for measured in (plain.float32, fixed.float32, quantised and quantised.int8)
    )
    return [first, *photos, *others]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--queries", type=int, default=40, help="of each class")
    parser.add_argument("--latency", action="store_true")
    options = parser.parse_args()
    columns, largest = LATENCY if options.latency else ACCURACY, 0.0
    print(f"| Model | Set | {' | '.join(columns)} |\n|---|---|{'--:|' * len(columns)}")
    for folder in options.sets:
        with tempfile.TemporaryDirectory() as name:
            classifier, others = prepare(folder, options.model, options.queries, scratch := Path(name))
            cells, difference = (latency(scratch), 0.0) if options.latency else accuracy(classifier, others, scratch)
        largest = np.maximum(largest, difference)
        print(f"| {options.model} | {folder.name} | {' | '.join(cells)} |", flush=True)
    sys.exit(0 if largest <= 1e-4 else 1)


if __name__ == "__main__":
    main()
