"""Where a job runs."""

from __future__ import annotations

import torch

from fsl_fast.errors import InputError, out_of_memory


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device; by default the GPU, where there is one."""
    try:
        return torch.zeros(1, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on how torch was built
        if out_of_memory(error):  # other processes fill the GPU
            raise
        reason = str(error).splitlines()[0]
        raise InputError(f"The device '{name}' cannot be used ({reason}). Try --device cpu.") from error
