"""The engine beside PyTorch, onnxruntime and OpenVINO, in one run at equal threads.

    python benchmarks/transformers_speed.py [--jobs PHOTOS] [--before CHECKOUT]

PHOTOS is class folders with 300 images or more; with it, whole commands are timed in place of the networks. CHECKOUT is
a built clone of an earlier version, to set `fit` and `export` against.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import peers
import torch
from PIL import Image
from torch import Tensor, nn
from whole_jobs import OURS, process

from fsl_fast import backbones, heads
from fsl_fast.backbones import VECTOR
from fsl_fast.classifier.options import DEFAULT_MODEL
from fsl_fast.common.extension import engine_builds

# A title, the model, the side, the batch, and the head. A model without a tag has random weights, which take as long.
NETWORKS = [
    ("ViT-S/14, 8 images", DEFAULT_MODEL, 224, 8, None),
    ("ViT-S/14, 1 image", DEFAULT_MODEL, 224, 1, None),
    ("With mix-ridge's features, 8 images", DEFAULT_MODEL, 224, 8, "mix-ridge"),
    ("At 98 px, 8 images", DEFAULT_MODEL, 98, 8, None),
    ("At 448 px, 1 image", DEFAULT_MODEL, 448, 1, None),
    ("ViT-B/14, 2 images", "timm/vit_base_patch14_dinov2", 224, 2, None),
]
ROUNDS, TURNS = 15, 3
# What a user would write. It runs the bare network, and so does less than `predict`.
PLAIN_SCRIPT = """
import os, sys, numpy as np, onnxruntime
from PIL import Image
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
session = onnxruntime.InferenceSession(sys.argv[1], options)
paths = [entry.path for entry in os.scandir(sys.argv[2])]
for first in range(0, len(paths), 8):
    images = [Image.open(path).convert("RGB").resize((224, 224), Image.BILINEAR) for path in paths[first : first + 8]]
    session.run(None, {"x": (np.stack(images).transpose(0, 3, 1, 2) / np.float32(255) - 0.45) / 0.22})
"""


class Features(nn.Module):
    def __init__(self, backbone: backbones.Backbone, head: str | None) -> None:
        super().__init__()
        self.backbone, self.needs = backbone, heads.create(head).needs if head else (VECTOR,)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.backbone.extract(images, self.needs))


def export(network: nn.Module, images: Tensor, path: Path, any_batch: bool = False) -> Path:
    with warnings.catch_warnings(action="ignore"):
        shapes = ({0: torch.export.Dim.DYNAMIC},) if any_batch else None
        torch.onnx.export(
            network, (images,), path, input_names=["x"], dynamic_shapes=shapes, dynamo=True, verbose=False
        )
    return path


def median_seconds(runs: list[Callable[[], object]]) -> list[float]:
    """In turns, so that a shared host slows all alike. The first round warms up."""

    def seconds(run: Callable[[], object]) -> float:
        time.sleep(0.05)  # for the last one's threads to stop spinning
        started = time.perf_counter()
        run()
        return time.perf_counter() - started

    return np.median([[seconds(run) for run in runs] for _ in range(ROUNDS + 1)][1:], 0).tolist()


@torch.no_grad()
def networks(scratch: Path, cases: list[tuple[str, str, int, int, str | None]]) -> Iterator[str]:
    builds = [build for build in engine_builds() if build != "baseline"]
    yield f"| Work | Best float32 peer, ms | OpenVINO's default, ms | {' | '.join(f'`{one}`' for one in builds)} |"
    yield f"|---|--:|--:|{'--:|' * len(builds)}"
    for title, name, side, batch, head in cases:
        backbone = backbones.create(name, pretrained="." in name, size=side).eval()
        eager, images, ours = Features(backbone, head).eval(), torch.randn(batch, 3, side, side), []
        for build in builds:
            with mock.patch.dict(os.environ, FSL_FAST_ISA=build):
                frozen = backbones.freeze(backbone, "bfloat16" if "bfloat16" in build else "auto")
            assert frozen.native_pass
            ours.append(partial(Features(frozen, head), images))
        runtimes = peers.in_runtimes(export(eager, images, scratch / "network.onnx"), images.numpy())
        times = [1e3 * one / batch for one in median_seconds([partial(eager, images), *runtimes, *ours])]
        best, default, own = min(times[:3]), times[3], times[4:]
        cells = [f"{best / one:.2f}x, {default / one:.2f}x" for one in own]
        yield f"| {title} | {best:.1f} | {default:.1f} | {' | '.join(cells)} |"


def enlarged(paths: list[Path], folder: Path, size: tuple[int, int], suffix: str) -> Path:
    """With a sensor's grain, which is most of what a decoder spends its time on."""
    folder.mkdir()
    grain = np.random.default_rng(0).integers(-6, 7, (size[1], size[0], 1), np.int16)
    for number, path in enumerate(paths):
        pixels = (np.asarray(Image.open(path).convert("RGB").resize(size)) + grain).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}{suffix}", quality=90, compress_level=1)
    return folder


def jobs(photos: Path, before: Path | None, scratch: Path) -> Iterator[str]:
    def race(title: str, peer: str, ours: list[object], theirs: list[object]) -> str:
        turns = [(process(scratch, *ours), process(scratch, *theirs)) for _ in range(TURNS)]
        (seconds, megabytes), (their_seconds, their_megabytes) = np.median(turns, 0)
        ratio = statistics.median(other[0] / own[0] for own, other in turns)
        figures = f"{seconds:.2f} | {their_seconds:.2f} | {ratio:.2f} | {megabytes:,.0f} | {their_megabytes:,.0f}"
        return f"| {title} | {peer} | {figures} |"

    paths, support = sorted(photos.glob("*/*")), scratch / "support"
    for label in sorted({path.parent for path in paths})[:5]:
        (support / label.name).mkdir(parents=True)
        for path in sorted(label.iterdir())[:5]:
            shutil.copy(path, support / label.name)
    fitted, out = scratch / "fitted.safetensors", ["--out", scratch / "out" / "file"]
    process(scratch, *OURS, "fit", support, "--out", fitted)
    network = export(backbones.create(DEFAULT_MODEL).eval(), torch.zeros(2, 3, 224, 224), scratch / "bare.onnx", True)
    folders = {
        "300 JPEGs of 1024 x 768": enlarged(paths[:300], scratch / "new", (1024, 768), ".jpg"),
        "30 JPEGs of 12 megapixels": enlarged(paths[:30], scratch / "12", (4000, 3000), ".jpg"),
        "8 JPEGs of 48 megapixels": enlarged(paths[:8], scratch / "48", (8000, 6000), ".jpg"),
        "8 PNGs of 48 megapixels": enlarged(paths[:8], scratch / "png", (8000, 6000), ".png"),
    }

    yield "| Command | Peer | Ours, s | Theirs, s | Times as fast | Ours, MB | Theirs, MB |"
    yield "|---|---|--:|--:|--:|--:|--:|"
    predict, python = [*OURS, "predict", fitted], [sys.executable, "-c"]
    yield race("`predict`, 1 photo", "`import torch`", [*predict, paths[0]], [*python, "import torch"])
    for title, folder in folders.items():
        script = [*python, PLAIN_SCRIPT, network, folder]
        yield race(f"`predict`, {title}", "An onnxruntime script", [*predict, folder, *out], script)
    if before:
        earlier = ["env", f"--chdir={before}", *OURS]
        process(scratch, *earlier, "fit", support, "--out", theirs := scratch / "theirs.safetensors")
        yield race("`fit`, 25 photos", "Earlier", [*OURS, "fit", support, *out], [*earlier, "fit", support, *out])
        yield race("`export`", "Earlier", [*OURS, "export", fitted, *out], [*earlier, "export", theirs, *out])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=Path, metavar="PHOTOS")
    parser.add_argument("--before", type=Path, metavar="CHECKOUT")
    options = parser.parse_args()
    print(f"{torch.get_num_threads()} thread(s), torch {torch.__version__}, builds {', '.join(engine_builds())}\n")
    with tempfile.TemporaryDirectory() as scratch:
        lines = jobs(options.jobs, options.before, Path(scratch)) if options.jobs else networks(Path(scratch), NETWORKS)
        for line in lines:
            print(line, flush=True)


if __name__ == "__main__":
    main()
