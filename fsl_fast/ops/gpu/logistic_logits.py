"""Launches csrc/cuda/logistic_logits.cuh."""

from __future__ import annotations

from torch import Tensor

from fsl_fast.ops.episodes import allocate_scores
from fsl_fast.ops.gpu import library, obstacles
from fsl_fast.ops.gpu.launching import dense, gpu_kernel


@gpu_kernel(obstacles.to_cuda)
def logistic_logits(features: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int, c: float) -> Tensor:
    logits = allocate_scores(features, support, labels, query, ways)
    library.call("logistic_logits", *map(dense, (features, support, labels, query)), ways, c, logits)
    return logits
