"""Launches csrc/cpu/sgd_logits.h."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fsl_fast.ops import native
from fsl_fast.ops.cpu.launching import dense, prepare
from fsl_fast.ops.dispatch import kernel


@kernel("sgd_logits", "cpu")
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
    bank, episodes, logits = prepare(features, support, labels, query, ways)
    drawn = seeds.new_empty(0, 0, 0)
    draws = seeds, (drawn if start is None else start).double(), drawn if order is None else order
    native.call("sgd_logits", bank, episodes, *map(dense, draws), *settings, logits)
    return logits
