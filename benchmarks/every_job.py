"""Every backbone, head and verb beside its peer, in one run at equal threads. It needs `pip install ".[bench]"`.

    python benchmarks/every_job.py PHOTOS [--before CHECKOUT] [--only PART]...

PHOTOS is class folders, at least 20 of 250 images each (miniImageNet's train/). CHECKOUT is a built clone of an earlier
version, to set the slowest heads against.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import goals
import sweep
import torch
import transformers_speed

from fsl_fast import ops
from fsl_fast.common.extension import engine_builds

CONVNETS = [  # as `transformers_speed.NETWORKS`
    ("ResNet18, 8 images", "timm/resnet18.a1_in1k", 224, 8, None),
    ("ResNet50, 8 images", "timm/resnet50.a1_in1k", 224, 8, None),
    ("MobileNetV3-large, 8 images", "timm/mobilenetv3_large_100.ra_in1k", 224, 8, None),
    ("ResNet18, 1 image", "timm/resnet18.a1_in1k", 224, 1, None),
    ("MobileNetV3-large, 1 image", "timm/mobilenetv3_large_100.ra_in1k", 224, 1, None),
    ("ResNet18 at 96 px, 32 images", "timm/resnet18.a1_in1k", 96, 32, None),
    ("EfficientNet-B0 at 288 px, 4 images", "timm/efficientnet_b0", 288, 4, None),
    ("ConvNeXt-T, 4 images", "timm/convnext_tiny", 224, 4, None),
]
PARTS = ("convnets", "goals", "heads", "verbs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--before", type=Path, metavar="CHECKOUT")
    parser.add_argument("--only", action="append", choices=PARTS)
    options = parser.parse_args()
    machine = f"{ops.native.instruction_set}, engine {engine_builds()[0]}"
    print(f"{torch.get_num_threads()} thread(s), torch {torch.__version__}, {machine}")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        tables = {
            "convnets": transformers_speed.networks(scratch, CONVNETS),
            "goals": goals.table(options.photos, options.before, scratch),
            "heads": sweep.of_heads(),
            "verbs": sweep.of_verbs(options.photos, scratch),
        }
        for part in options.only or PARTS:
            print()
            for line in tables[part]:
                print(line, flush=True)


if __name__ == "__main__":
    main()
