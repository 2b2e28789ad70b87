"""Peak memory, measured in a new process so that no freed block can hide it."""

import json
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from fsl_fast import ops
from python_tests.ops.calls import CALLS
from python_tests.ops.cases import make_episodes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")


def megabytes(run, *arguments):
    def peak():
        return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")  # lowers the peak to the present
    before = peak()
    run(*arguments)
    return peak() - before


def measure():
    torch.set_num_threads(2)
    peaks = {"control": megabytes(torch.ones, 25_000_000)}
    peaks["dn4_logits"] = megabytes(ops.dn4_logits, torch.randn(100, 441, 64), make_episodes([5] * 5, 75, 1, rows=100))
    many = make_episodes([5] * 5, 1, 1000)
    for name, call in CALLS.items():
        peaks[f"many episodes {name}"] = megabytes(call.run, torch.randn(31, *call.row_shape[:-1], 1000), many)

    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(27_000 * 30_976 * 4)  # sparse: it takes no disk
        rows = torch.from_numpy(np.memmap(file.name, np.float32, "r", shape=(27_000, 30_976)))
        few = make_episodes([1, 1], 1, 1, rows=27_000)
        for name, call in CALLS.items():
            bank = rows.view(-1, 121, 256) if name == "dn4_logits" else rows
            for backend in "native", "reference":
                with ops.backend(backend):
                    peaks[f"mapped {backend} {name}"] = megabytes(call.run, bank, few)
    return peaks


@pytest.mark.native
def test_peaks():
    output = subprocess.check_output(
        [sys.executable, "-m", "python_tests.ops.test_memory"], cwd=Path(__file__).parents[2]
    )
    peaks = json.loads(output)
    assert peaks.pop("control") > 90
    # DN4's similarities would take 1,460 MB, the many episodes' rows 104 MB, and the mapped bank 3,190 MB.
    assert {name: peak for name, peak in peaks.items() if peak > (300 if name.startswith("mapped") else 50)} == {}


if __name__ == "__main__":
    print(json.dumps(measure()))
