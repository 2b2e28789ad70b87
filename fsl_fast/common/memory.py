"""How much memory a GPU has to spare, and what to do when a call runs out of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch

from fsl_fast.common.errors import out_of_memory

R = TypeVar("R")

# The rest is for the job's own work, and for other jobs.
SHARE_FOR_RESIDENT_DATA = 0.25


def free_bytes(device: torch.device) -> int:
    """Of a GPU's memory, with what torch has set aside and does not use."""
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def fits_on(device: torch.device, size: int) -> bool:
    """Whether a GPU should keep this many bytes of data for a whole job."""
    return device.type == "cuda" and size <= SHARE_FOR_RESIDENT_DATA * free_bytes(device)


def in_halves(work: Callable[[int, int], R], start: int, stop: int) -> list[R]:
    """`work(start, stop)` or, if that runs out of memory, of each half in turn, down to single items."""
    try:
        return [work(start, stop)]
    except RuntimeError as error:
        if stop - start == 1 or not out_of_memory(error):
            raise
    middle = (start + stop) // 2
    return in_halves(work, start, middle) + in_halves(work, middle, stop)
