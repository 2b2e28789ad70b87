"""Launches csrc/cuda/sgd_logits.cuh."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fsl_fast.ops.episodes import allocate_scores
from fsl_fast.ops.gpu import library, obstacles
from fsl_fast.ops.gpu.launching import dense, gpu_kernel


@gpu_kernel(obstacles.to_cuda)
def sgd_logits(
    features: Tensor,
    support: Tensor,
    labels: Tensor,
    query: Tensor,
    ways: int,
    seeds: Tensor,
    start: Tensor | None,
    order: Tensor | None,
    *settings: Any,
) -> Tensor:
    logits, drawn = allocate_scores(features, support, labels, query, ways), seeds.new_empty(0, 0, 0)
    inputs = map(dense, (features, support, labels, query))
    draws = map(dense, (seeds, (drawn if start is None else start).double(), drawn if order is None else order))
    library.call("sgd_logits", *inputs, ways, *draws, *settings, logits)
    return logits
