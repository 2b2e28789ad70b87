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
    name = os.environ.get("FSL_FAST_ISA") or usable[0]
    if name not in usable:
        raise unknown("FSL_FAST_ISA", name, usable)
    return name
