"""Random numbers as a function of (seed, stream, counter), equal bit for bit to those of csrc/draws.h.

Having no state, they are the same on every device and however the episodes are batched.
"""

from __future__ import annotations

import torch
from torch import Tensor

LOW_BITS = 0xFFFFFFFF


def _mix(x: Tensor) -> Tensor:
    """A bijection of 32-bit integers. Both multipliers are under 2^31, so int64 never overflows."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD & LOW_BITS
    x = (x ^ (x >> 15)) * 0x735A2D97 & LOW_BITS
    return x ^ (x >> 15)


def _bits(seeds: Tensor, streams: Tensor, count: int) -> Tensor:
    """[...,count] distinct 32-bit integers for each seed and stream, which broadcast."""
    key = _mix(_mix((seeds & LOW_BITS) ^ 0x9E3779B9) ^ (seeds >> 32 & LOW_BITS))
    key = _mix(key + streams & LOW_BITS)
    return _mix(_mix(torch.arange(count, device=seeds.device)) ^ key.unsqueeze(-1))


def draw_start(seeds: Tensor, labels: Tensor, ways: int, width: int, dtype: torch.dtype = torch.float64) -> Tensor:
    """[...,ways,width+1]: each class's weights and then its bias, from U(+-1/sqrt(width)) as in nn.Linear.

    A class draws from the stream of its first support item, so that renaming the classes only permutes the rows.
    """
    places = torch.arange(labels.shape[-1], device=labels.device).expand_as(labels)
    first = labels.new_zeros(*labels.shape[:-1], ways).scatter_reduce(-1, labels, places, "amin", include_self=False)
    return ((_bits(seeds.unsqueeze(-1), 2 * first, width + 1).to(dtype) + 0.5) / 2**31 - 1) / width**0.5


def draw_order(seeds: Tensor, epoch: int, items: int) -> Tensor:
    """[...,items]: the order in which one epoch visits the support."""
    return _bits(seeds, torch.full_like(seeds, 2 * epoch + 1), items).argsort(-1)
