"""What the launch code of every CPU op shares: tensors in the form that a kernel reads."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fsl_fast.ops.dispatch import as_dtype
from fsl_fast.ops.episodes import allocate_scores, rows_in_use

Indices = tuple[Tensor, Tensor, Tensor, int]  # support, labels, query, ways


def _has_dense_rows(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.stride(-1) == 1


def dense(tensor: Tensor) -> Tensor:
    return tensor if _has_dense_rows(tensor) else tensor.contiguous()


def floats(*tensors: Tensor) -> list[Tensor]:
    return [t if t.dtype is torch.float32 and t.is_contiguous() else dense(t.float()) for t in tensors]


def readable(
    banks: list[Tensor], support: Tensor, labels: Tensor, query: Tensor, ways: int
) -> tuple[list[Tensor], Indices]:
    """The banks as they are, or, if a kernel cannot read one in place, copies of just the rows in use."""
    if not all(bank.dtype == torch.float32 and _has_dense_rows(bank) for bank in banks):
        rows, support, query = rows_in_use(support, query)
        banks = floats(*[bank.index_select(0, rows) for bank in banks])
    return banks, (dense(support), dense(labels), dense(query), ways)


def prepare(features: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int) -> tuple[Any, ...]:
    """The bank and the episodes as a kernel takes them, and the scores for it to fill."""
    (bank,), episodes = readable([features], support, labels, query, ways)
    return bank, episodes, allocate_scores(features, support, labels, query, ways)


def pixels(maps: Tensor | None) -> Tensor:
    if maps is None:
        return torch.empty(0, 0, 0, 0, device="cpu", dtype=torch.float32)
    view = as_dtype(maps, torch.float32).permute(0, 2, 3, 1)
    return view if view.stride(-1) == 1 else view.contiguous()


def vector(values: Tensor | None) -> Tensor:
    if values is None:
        return torch.empty(0, device="cpu", dtype=torch.float32)
    return as_dtype(values, torch.float32).contiguous()
