"""How many threads this process may keep busy. Imports no torch."""

from __future__ import annotations

import os


def thread_limit() -> int | None:
    """OMP_NUM_THREADS, or else this process's share of the CPUs that its job was given.

    None where it has the whole machine. Each library's own default is then the better one, as it counts physical cores.
    """
    if chosen := _count_in("OMP_NUM_THREADS"):
        return chosen
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine  # only Linux has it
    # Slurm need not bind a task to its CPUs. The processes that torchrun starts on a machine are all one task.
    share = min(allowed, _count_in("SLURM_CPUS_PER_TASK") or allowed) // (_count_in("LOCAL_WORLD_SIZE") or 1)
    return max(1, share) if share < machine else None


def usable_cores() -> int:
    return thread_limit() or os.cpu_count() or 1


def limited(threads: int) -> int:
    """`threads`, or as many of them as this process may keep busy."""
    return min(threads, thread_limit() or threads)


def _count_in(variable: str) -> int:
    """0 where it is unset or no number. OpenMP takes a list, whose first entry is for the outermost loops."""
    first = os.environ.get(variable, "").partition(",")[0].strip()
    return int(first) if first.isdecimal() else 0
