"""How the compiled extension is called on tensors, with torch's threads."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from fsl_fast.common.extension import choose_instruction_set, extension
from fsl_fast.runtime.engine import Threads, own_threads


def _find_thread_pool() -> int:
    """The address of the function that starts torch's OpenMP team, or 0 where torch has none."""
    fork = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
    return ctypes.cast(fork, ctypes.c_void_p).value or 0


instruction_set = choose_instruction_set() if extension else ""
_thread_pool = _find_thread_pool() if extension else 0


def threads() -> int:
    return torch.get_num_threads() if _thread_pool else 1


def engine_threads() -> Threads:
    """torch's team where it has one, since that would spin beside any other."""
    return Threads(threads(), _thread_pool) if _thread_pool else own_threads(torch.get_num_threads())


def capsules(arguments: Sequence[Any]) -> list[Any]:
    """The arguments with each tensor among them, at any depth, replaced by a DLPack capsule."""
    return [
        to_dlpack(a) if isinstance(a, Tensor) else capsules(a) if type(a) in (list, tuple) else a for a in arguments
    ]


def call(name: str, *arguments: Any) -> None:
    """Run a kernel of csrc/cpu/kernels.h, which fills the tensors that come last."""
    getattr(getattr(extension, instruction_set), name)(threads(), _thread_pool, *capsules(arguments))
