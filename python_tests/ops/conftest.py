import os
import zlib

import pytest
import torch
from filelock import FileLock

from fsl_fast import ops
from fsl_fast.ops import native
from python_tests.ops import targets


@pytest.fixture(autouse=True)
def seeded_and_native():
    """Where the kernels are built, no test here can pass on a reference, unless it asks for one."""
    torch.manual_seed(0)
    with ops.backend("native" if native.extension else "auto"):
        yield


@pytest.fixture(params=["native", "reference"])
def each_backend(request, seeded_and_native):
    with ops.backend(request.param):
        yield request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """built(vector_bytes, flags) is the replay program, compiled once for all tests and workers."""
    base = tmp_path_factory.getbasetemp()
    root = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def build(vector_bytes, flags):
        folder = root / f"replay-{vector_bytes}-{zlib.crc32(flags.encode())}"
        with FileLock(folder.with_suffix(".lock")):
            return targets.build_replay(folder, vector_bytes, flags)

    return build
