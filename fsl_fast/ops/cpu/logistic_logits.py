"""Launches csrc/cpu/logistic_logits.h."""

from __future__ import annotations

from torch import Tensor

from fsl_fast.ops import native
from fsl_fast.ops.cpu.launching import prepare
from fsl_fast.ops.dispatch import kernel


@kernel("logistic_logits", "cpu")
def logistic_logits(features: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int, c: float) -> Tensor:
    bank, episodes, logits = prepare(features, support, labels, query, ways)
    native.call("logistic_logits", bank, episodes, c, logits)
    return logits
