"""Launches kernels/dn4_logits.py."""

from __future__ import annotations

import torch
from torch import Tensor

from fsl_fast.ops.dispatch import as_dtype
from fsl_fast.ops.dn4_logits import allocate
from fsl_fast.ops.gpu import obstacles
from fsl_fast.ops.gpu.launching import dense, gpu_kernel, slices

# Near the size of a large GPU's L2 cache, from which the packed descriptors are then read.
SCRATCH_BYTES = 48 * 2**20


@gpu_kernel(obstacles.with_atomic_sums(obstacles.to_triton))
def dn4_logits(
    descriptors: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int, k: int, keep_neighbours: bool
) -> tuple[Tensor, Tensor]:
    from fsl_fast.kernels import dn4_logits as kernels

    logits, neighbours = allocate(descriptors, support, labels, query, ways, k, keep_neighbours)
    if not logits.numel():
        return logits, neighbours
    bank, order = dense(descriptors), labels.argsort(dim=1, stable=True).contiguous()
    bounds = (labels.unsqueeze(1) < torch.arange(ways + 1, device=labels.device).unsqueeze(1)).sum(2, dtype=torch.int32)
    rows = torch.cat([support.gather(1, order), query], 1)
    numbers = bank.shape[1] * (rows.shape[1] * kernels.packed_channels(bank.shape[2]) + query.shape[1] * ways)
    for part in slices(len(rows), 4 * numbers, SCRATCH_BYTES):
        kept = neighbours[part] if keep_neighbours else None
        sums = kernels.nearest(kernels.pack(bank, rows[part]), bounds[part].contiguous(), order[part], k, kept)
        torch.sum(sums, 2, out=logits[part])
    return logits, neighbours


@gpu_kernel(obstacles.to_triton)
def dn4_logits_backward(grad: Tensor, descriptors: Tensor, *indices: Tensor) -> Tensor:
    from fsl_fast.kernels import dn4_logits as kernels

    if not grad.numel():
        return descriptors.new_zeros(descriptors.shape)
    bank, floor = descriptors.contiguous(), kernels.NORM_FLOOR.value
    norms = torch.linalg.vector_norm(bank, dim=2, keepdim=True, dtype=torch.float32).clamp_min_(floor)
    pulls = kernels.pull_units(grad.float().contiguous(), bank, norms, *[tensor.contiguous() for tensor in indices])
    # Normalising passes on what lies across the descriptor. A norm at its floor is a constant, and passes on all.
    unit = bank / norms
    along = (pulls * unit).sum(2, keepdim=True) * (norms > floor)
    return as_dtype(pulls.addcmul_(unit, along, value=-1).div_(norms), descriptors.dtype)
