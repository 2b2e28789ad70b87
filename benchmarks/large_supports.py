"""What `fit` gives on over 1,000 images, beside its exact steps and the accuracy on images that it has not seen.

    python benchmarks/large_supports.py PHOTOS

PHOTOS is class folders, at least 10 of 250 images each.
"""

from __future__ import annotations

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np

from fsl_fast import FewShotClassifier
from fsl_fast.heads.base import LARGE_SUPPORT

SUPPORTS = {"10 classes of 120": [120] * 10, "10 classes of 10 to 170": [10, 30, 90, 120, 140, 150, 160, 170, 170, 170]}
FIRST_UNSEEN = 170


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    classes = [sorted(label.iterdir())[:250] for label in sorted(parser.parse_args().photos.iterdir())[:10]]
    unseen = [path for paths in classes for path in paths[FIRST_UNSEEN:]]
    users = [one for name, one in sys.modules.items() if name.startswith("fsl_fast.") and "LARGE_SUPPORT" in vars(one)]
    print("| Support | Steps | Estimate | On unseen images | Flagged |\n|---|---|--:|--:|--:|")
    for title, counts in SUPPORTS.items():
        support = [path for paths, count in zip(classes, counts, strict=True) for path in paths[:count]]
        for steps, limit in ("Exact", 10**9), ("For large sets", LARGE_SUPPORT):
            with ExitStack() as stack:
                for module in users:
                    stack.enter_context(mock.patch.object(module, "LARGE_SUPPORT", limit))
                fitted = FewShotClassifier("timm/resnet18.a1_in1k", image_size=64)
                found = fitted.fit(support, [path.parent.name for path in support]).assess(unseen)
            right = np.mean(found.labels == [path.parent.name for path in unseen])
            shares = fitted.estimate_.accuracy, right, found.unfamiliar.mean()
            print(f"| {title} | {steps} | {' | '.join(f'{share:.1%}' for share in shares)} |")


if __name__ == "__main__":
    main()
