"""Copies between the host and a GPU for which neither waits."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A plain `to` would wait for all the work that the GPU has queued. A copy from pinned memory joins the queue."""
    if tensor.is_cpu and torch.device(device).type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def stack_on(device: torch.device, images: Sequence[np.ndarray]) -> Tensor:
    """One batch of uint8 arrays. A GPU copies it on a stream of its own, while it still works on the last batch."""
    if device.type != "cuda":
        return torch.from_numpy(np.stack(images)).to(device)
    pinned = torch.empty(len(images), *images[0].shape, dtype=torch.uint8, pin_memory=True)
    np.stack(images, out=pinned.numpy())
    working, copying = torch.cuda.current_stream(device), _copying_stream(device)
    with torch.cuda.stream(copying):
        batch = pinned.to(device, non_blocking=True)
    working.wait_stream(copying)
    batch.record_stream(working)
    return batch


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def on_host(batches: Iterable[Sequence[Tensor]], device: torch.device) -> Iterator[list[Tensor]]:
    """Each batch's tensors on the CPU. A GPU is given the next batch before the host waits for one."""
    if device.type != "cuda":
        yield from ([tensor.cpu() for tensor in batch] for batch in batches)
        return
    copies: deque[tuple[list[Tensor], torch.cuda.Event]] = deque()

    def oldest() -> list[Tensor]:
        tensors, copied = copies.popleft()
        copied.synchronize()
        return tensors

    for batch in batches:
        tensors = [tensor.to("cpu", non_blocking=True) for tensor in batch]
        copies.append((tensors, torch.cuda.current_stream(device).record_event()))
        if len(copies) > 1:
            yield oldest()
    if copies:
        yield oldest()
