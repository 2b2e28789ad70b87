"""What the launch code of every GPU op shares."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fsl_fast.common.errors import InputError
from fsl_fast.ops.dispatch import kernel

Launcher = Callable[..., Any]

LAUNCHERS: dict[str, Launcher] = {}


def gpu_kernel(obstacle: Callable[[int], str]) -> Callable[[Launcher], Launcher]:
    """Register the decorated function for the operator of its name. Its tensors' GPU becomes the current one."""

    def register(launcher: Launcher) -> Launcher:
        @functools.wraps(launcher)
        def guarded(*arguments: Any) -> Any:
            with torch.cuda.device(_only_device(launcher.__name__, arguments)):
                return launcher(*arguments)

        LAUNCHERS[launcher.__name__] = kernel(launcher.__name__, "cuda", obstacle)(guarded)
        return launcher

    return register


def _only_device(name: str, arguments: tuple[Any, ...]) -> int:
    """A kernel that followed an address on another device would end the whole CUDA context."""
    tensors = [t for a in arguments for t in (a if type(a) is list else (a,)) if isinstance(t, Tensor)]
    if len({tensor.device for tensor in tensors}) > 1:
        devices = " and ".join(sorted({str(tensor.device) for tensor in tensors}))
        raise InputError(f"The tensors of {name} must be on one device, not on {devices}.")
    return tensors[0].get_device()


def dense(tensor: Tensor) -> Tensor:
    """With a last stride of 1."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def channels_last(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)


def slices(episodes: int, bytes_each: int, budget: int) -> list[slice]:
    """Runs of episodes whose scratch memory fits the budget, or single ones."""
    step = max(1, budget // bytes_each)
    return [slice(first, first + step) for first in range(0, episodes, step)]
