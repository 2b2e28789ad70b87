"""Time our heads beside easyfsl's loop over episodes, on the same features and settings.

    python benchmarks/beside_easyfsl.py DATA

DATA is a folder of class folders. Prints a Markdown table, and exits 1 unless TIM and PT-MAP are ten times as fast.
"""

import argparse
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from easyfsl import methods

from fsl_fast import Episodes, heads
from fsl_fast.backbones import VECTOR
from fsl_fast.data import open_images, sample_episodes
from fsl_fast.features.embedding import Extractor
from fsl_fast.store.models import load_model

PAIRS = [
    ("simpleshot", {"centre": False}, methods.SimpleShot),
    ("bd-cspn", {}, methods.BDCSPN),
    ("laplacianshot", {}, methods.LaplacianShot),
    ("tim", {}, methods.TIM),
    ("pt-map", {"centre": False}, methods.PTMAP),
]
LEAST_SPEED_UPS = {"tim": 10, "pt-map": 10}


def loop(method: methods.FewShotClassifier, vectors: torch.Tensor, episodes: Episodes) -> torch.Tensor:
    scores = []
    for support, labels, query in zip(episodes.support, episodes.labels, episodes.query, strict=True):
        method.process_support_set(vectors[support], labels)
        scores.append(method(vectors[query]))
    return torch.stack(scores)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--episodes", type=int, default=600)
    parser.add_argument("--theirs", type=int, help="time easyfsl on only this many; its cost is the same for each")
    arguments = parser.parse_args()
    model, images = load_model("timm/resnet18.a1_in1k", 112), open_images(arguments.data)
    with Extractor(model).banks(images, range(len(images)), [(VECTOR,)], images.name, cached=True) as banks:
        (bank,) = banks.values()
        vectors = F.normalize(bank.features()[0][[bank.rows[digest] for digest in images.digests]])
    episodes = sample_episodes(images, way=5, shot=5, query=15, count=arguments.episodes, seed=0).episodes
    some = episodes[: arguments.theirs]

    print("| Head | Ours, ms an episode | easyfsl | Ratio | Same label |\n|---|--:|--:|--:|--:|")
    fast_enough = True
    for name, options, kind in PAIRS:
        head, method = heads.create(name, **options), kind()
        head([vectors], episodes[:2])  # first calls import and allocate
        loop(method, vectors, episodes[:1])
        start = time.perf_counter()
        ours = head([vectors], episodes)
        middle = time.perf_counter()
        theirs = loop(method, vectors, some)
        our_ms, their_ms = 1000 * (middle - start) / len(episodes), 1000 * (time.perf_counter() - middle) / len(some)
        same = (ours[: len(some)].argmax(2) == theirs.argmax(2)).double().mean()
        print(f"| `{name}` | {our_ms:.2f} | {their_ms:.2f} | {their_ms / our_ms:.1f}x | {same:.1%} |")
        fast_enough &= their_ms / our_ms >= LEAST_SPEED_UPS.get(name, 0)
    return 0 if fast_enough else 1


if __name__ == "__main__":
    sys.exit(main())
