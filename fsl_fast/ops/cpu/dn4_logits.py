"""Launches csrc/cpu/dn4_logits.h and its gradient."""

from __future__ import annotations

import torch
from torch import Tensor

from fsl_fast.ops import native
from fsl_fast.ops.cpu.launching import dense, floats, readable
from fsl_fast.ops.dispatch import kernel
from fsl_fast.ops.dn4_logits import allocate


@kernel("dn4_logits", "cpu")
def dn4_logits(
    descriptors: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int, k: int, keep_neighbours: bool
) -> tuple[Tensor, Tensor]:
    logits, neighbours = allocate(descriptors, support, labels, query, ways, k, keep_neighbours)
    (bank,), episodes = readable([descriptors], support, labels, query, ways)
    native.call("dn4_logits", bank, episodes, k, logits, neighbours)
    return logits, neighbours


@kernel("dn4_logits_backward", "cpu")
def dn4_logits_backward(grad: Tensor, descriptors: Tensor, *indices: Tensor) -> Tensor:
    gradient = descriptors.new_zeros(descriptors.shape, dtype=torch.float32)
    native.call("dn4_logits_backward", *floats(grad, descriptors), *map(dense, indices), gradient)
    return gradient.to(descriptors.dtype)
