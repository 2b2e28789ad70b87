"""The compiled extension: whether it is installed, and which instruction set it runs. Imports no torch."""

from __future__ import annotations

import importlib
import importlib.util
import os
from typing import Any

from fsl_fast.common.errors import unknown

# Absent after an install with FSL_FAST_NO_NATIVE=1. One that is present but cannot load is an error.
extension: Any = importlib.import_module("_fsl_fast") if importlib.util.find_spec("_fsl_fast") else None
# The instruction sets that are built and that this CPU has, the best first.
usable: tuple[str, ...] = extension.usable if extension else ()


def choose_instruction_set() -> str:
    """For the ops. The engine's further builds are all kinds of AVX-512."""
    name = _pinned() or usable[0]
    return name if name in usable else "avx512"


def engine_builds() -> list[str]:
    """Those that this CPU runs, the fastest first; with FSL_FAST_ISA, only those of that name."""
    if not extension:
        return []
    pinned = _pinned()
    return [build for build in extension.engines if not pinned or pinned in (build, build.partition("_")[0])]


def _pinned() -> str | None:
    name, known = os.environ.get("FSL_FAST_ISA"), dict.fromkeys([*usable, *extension.engines])
    if name and name not in known:
        raise unknown("FSL_FAST_ISA", name, known)
    return name
