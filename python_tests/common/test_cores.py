import os

import pytest

from fsl_fast.common import cores


@pytest.mark.parametrize(
    ("variables", "allowed", "limit"),
    [
        ({}, 64, None),
        ({}, 6, 6),
        ({"SLURM_CPUS_PER_TASK": "8"}, 64, 8),
        ({"SLURM_CPUS_PER_TASK": "8"}, 4, 4),
        ({"SLURM_CPUS_PER_TASK": "32", "LOCAL_WORLD_SIZE": "4"}, 64, 8),
        ({"SLURM_CPUS_PER_TASK": "2", "LOCAL_WORLD_SIZE": "4"}, 64, 1),
        ({"LOCAL_WORLD_SIZE": "4"}, 64, 16),
        ({"SLURM_CPUS_PER_TASK": "8", "OMP_NUM_THREADS": "12,2"}, 64, 12),
        ({"SLURM_CPUS_PER_TASK": "8", "OMP_NUM_THREADS": ""}, 64, 8),
        ({"SLURM_CPUS_PER_TASK": "many"}, 64, None),
    ],
)
def test_threads_on_a_machine_of_64_cpus(variables, allowed, limit, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)), raising=False)
    assert cores.thread_limit() == limit
    assert (cores.limited(1), cores.limited(32)) == (1, limit or 32)
