"""What each precision does to the default head's features, and to its accuracy on the same episodes.

python benchmarks/precision_accuracy.py FOLDER... [--model MODEL]
"""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

import torch

from fsl_fast import heads
from fsl_fast.classifier.options import DEFAULT_MODEL
from fsl_fast.data import open_images, sample_episodes
from fsl_fast.features.embedding import Extractor
from fsl_fast.store.models import load_model

PRECISIONS = ("float32", "auto", "bfloat16")
CLASSES, EACH, EPISODES = 7, 20, 600


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    options, head = parser.parse_args(), heads.create("mix-ridge")
    model = load_model(options.model)
    extractors = [Extractor(replace(model, precision=precision)) for precision in PRECISIONS]
    print("| Set | Images | `float32` | `auto` | Its errors | `bfloat16` | Its errors |\n|---|--:|--:|--:|--:|--:|--:|")
    for folder in options.folders:
        images = open_images(folder)
        names = [name for name, count in images.counts.items() if count >= EACH][:CLASSES]
        entries = [entry for name in names for entry in [one for one in images.entries if one.label == name][:EACH]]
        images = replace(images, entries=tuple(entries))
        tasks, cells = sample_episodes(images, way=5, shot=5, query=15, count=EPISODES, seed=0), []
        banks = [one.of_set(images, range(len(images)), head.needs, images.name, cached=True) for one in extractors]
        for bank in banks:
            cells.append(f"{100 * (head(bank, tasks.episodes).argmax(2) == tasks.answers).double().mean():.2f}")
            if bank is not banks[0]:
                pairs = zip(bank, banks[0], strict=True)
                vector, *others = (((x - exact).norm(dim=1) / exact.norm(dim=1)).max() for x, exact in pairs)
                cells.append(f"{vector:.1e}, {max(others):.1e}".replace("e-0", "e-"))
        print(f"| {images.name} | {len(images)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
