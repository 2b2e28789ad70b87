"""Where a job runs."""

from __future__ import annotations

import os
from functools import cache

import torch

from fsl_fast.common.cores import limited
from fsl_fast.common.errors import InputError, out_of_memory


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device; by default the GPU, where there is one."""
    _limit_threads()
    try:
        return torch.zeros(1, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on how torch was built
        if out_of_memory(error):  # other processes fill the GPU
            raise
        reason = str(error).splitlines()[0]
        raise InputError(f"The device '{name}' cannot be used ({reason}). Try --device cpu.") from error


@cache
def _limit_threads() -> None:
    """Once, so that a program's later choice stands. torch reads OMP_NUM_THREADS itself."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(limited(torch.get_num_threads()))
