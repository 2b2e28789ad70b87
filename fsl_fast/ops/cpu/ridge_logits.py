"""Launches csrc/cpu/ridge_logits.h."""

from __future__ import annotations

from torch import Tensor

from fsl_fast.ops import native
from fsl_fast.ops.cpu.launching import prepare
from fsl_fast.ops.dispatch import kernel


@kernel("ridge_logits", "cpu")
def ridge_logits(features: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int, penalty: float) -> Tensor:
    bank, episodes, logits = prepare(features, support, labels, query, ways)
    native.call("ridge_logits", bank, episodes, penalty, logits)
    return logits
