"""A new head: the nearest class median, which one mislabelled image moves less than a mean.

fsl-fast eval runs/rfs --data eurosat --plugin median_head.py --head median --head prototype --out results
"""

import torch
from torch import Tensor

import fsl_fast


@fsl_fast.register("median")
class Median(fsl_fast.Head):
    """Its keyword-only arguments are its options: --head median:power=2."""

    def __init__(self, *, power: float = 1.0) -> None:
        super().__init__()
        self.power = power

    def fit(self, support: list[Tensor], labels: Tensor, ways: int, seed: int = 0) -> dict[str, Tensor]:
        """`support` has a tensor for each feature in `needs`, by default the one vector [images, width]."""
        return {"medians": torch.stack([support[0][labels == label].quantile(0.5, dim=0) for label in range(ways)])}

    def score(self, fitted: dict[str, Tensor], queries: list[Tensor]) -> Tensor:
        """[queries, ways]: higher is likelier."""
        return -(queries[0][:, None] - fitted["medians"]).abs().pow(self.power).sum(-1)
