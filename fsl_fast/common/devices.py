"""Where a job runs."""

from __future__ import annotations

import os
from functools import cache

import torch

from fsl_fast.common.cores import limited
from fsl_fast.common.errors import InputError, out_of_memory

# The compute capabilities of P100, V100, A100, H100 and B200. Other NVIDIA GPUs run float64 32 or 64 times slower.
FAST_FLOAT64 = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device; by default the GPU, where there is one."""
    _limit_threads()
    try:
        return torch.zeros(1, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on how torch was built
        if out_of_memory(error):  # other processes fill the GPU
            raise
        reason = str(error).splitlines()[0]
        raise InputError(f"The device '{name}' cannot be used ({reason}). Try `device='cpu'`.") from error


def solver_dtype(device: torch.device) -> torch.dtype:
    """The widest float that the device is good at. Apple's GPUs have no float64, and consumer cards a slow one."""
    if device.type != "cuda":
        return torch.float32 if device.type == "mps" else torch.float64
    capability = torch.cuda.get_device_capability(device)
    fast = capability[0] == 9 if torch.version.hip else capability in FAST_FLOAT64  # AMD's gfx9 is the Instinct line
    # A program that has turned TF32 on leaves float32 products 11 bits, which are too few to solve with.
    return torch.float64 if fast or torch.backends.cuda.matmul.fp32_precision == "tf32" else torch.float32


# torch.compile then calls it and does not trace it, as after torch.compiler.assume_constant_result.
solver_dtype._dynamo_marked_constant = True  # type: ignore[attr-defined]


@cache
def _limit_threads() -> None:
    """Once, so that a program's later choice stands. torch reads OMP_NUM_THREADS itself."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(limited(torch.get_num_threads()))
