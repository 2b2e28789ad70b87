"""FRN (Wertheimer et al. 2021, "Few-Shot Classification with Feature Map Reconstruction Networks")."""

from __future__ import annotations

import torch
from torch import Tensor

from fsl_fast.backbones import MAP
from fsl_fast.common.options import Positive
from fsl_fast.heads.base import Features, Fitted, Head, unit


class FRN(Head):
    """Less the mean squared error when ridge regression rebuilds a query's descriptors from a class's.

    Descriptors have unit length, so that one `penalty`, in units of descriptors per channel, suits every backbone.
    """

    needs = (MAP,)

    def __init__(self, *, penalty: Positive = 1.0) -> None:
        super().__init__()
        self.penalty = penalty

    def basis(self, descriptors: Tensor) -> Tensor:
        """B [min(n,C),C] such that the error of q is |q|^2 - |Bq|^2, which spares the reconstruction itself.

        Along an axis of the descriptors with variance v, ridge regression leaves the share ridge / (v + ridge) of q.
        """
        count, channels = descriptors.shape
        rows, ridge = descriptors.double(), self.penalty * count / channels
        if count > channels:
            rows = torch.linalg.qr(rows, mode="r").R
        variances, axes = torch.linalg.eigh((rows @ rows.T).nan_to_num())
        variances = variances.clamp(min=0)
        return ((axes * (variances + 2 * ridge).sqrt() / (variances + ridge)).T @ rows).to(descriptors.dtype)

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        descriptors = unit(support[0])
        return {f"class{label}": self.basis(descriptors[labels == label].flatten(0, 2)) for label in range(ways)}

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        descriptors = unit(queries[0].flatten(1, 2))
        rebuilt = [(descriptors @ fitted[f"class{label}"].T).square().sum(2) for label in range(len(fitted))]
        return (torch.stack(rebuilt, 2) - descriptors.square().sum(2, keepdim=True)).mean(1)
