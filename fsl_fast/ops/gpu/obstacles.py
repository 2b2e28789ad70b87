"""Why a GPU, given by its number, cannot run the CUDA or the Triton kernels. The empty string means that it can.

Each is asked at an op's first call, since importing the package must not start CUDA.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable

import torch

from fsl_fast.ops.gpu import library

NO_LIBRARY = "not built: install again with nvcc 12 or later on the PATH"
NO_TRITON = "Triton is not installed"
NOT_NVIDIA = "the GPU is not NVIDIA's"
NOT_DETERMINISTIC = "its sums are atomic, and torch.use_deterministic_algorithms is on"


@functools.cache
def to_cuda(device: int) -> str:
    if library.find() is None:
        return NO_LIBRARY
    if torch.version.hip:
        return NOT_NVIDIA
    try:
        with torch.cuda.device(device):
            library.launch("probe", [device, 0])
    except (OSError, RuntimeError) as error:  # such as a driver that is older than nvcc was
        return f"the CUDA library cannot run here ({error})"
    return ""


@functools.cache
def to_triton(device: int) -> str:
    if importlib.util.find_spec("triton") is None:
        return NO_TRITON
    if torch.version.hip:
        return NOT_NVIDIA
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the Triton kernels need compute capability 8.0 or later"
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception as error:  # Triton compiles its driver here, and fails in many ways without cc or Python.h
        return f"Triton cannot start ({error})"
    return ""


def to_either(device: int) -> str:
    return to_cuda(device) or to_triton(device)


def with_atomic_sums(obstacle: Callable[[int], str]) -> Callable[[int], str]:
    """For an op whose kernels add in an order that changes from run to run."""
    return lambda device: NOT_DETERMINISTIC if torch.are_deterministic_algorithms_enabled() else obstacle(device)
