"""The record of each time that the host would wait for the GPU."""

import inspect
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

import fsl_fast
from python_tests.gpu.pretend import graphs
from python_tests.gpu.pretend.tensors import poison

PACKAGE = f"{Path(fsl_fast.__file__).parent}/"


class Wait(NamedTuple):
    cause: str
    place: str  # the innermost line of fsl_fast, as in "heads/base.py:52"

    def __repr__(self):
        return f"{self.place} ({self.cause})"


_records = []
_downloads = []


@contextmanager
def recorded():
    """A list of the waits of all threads, which grows during the block."""
    _records.append(found := [])
    try:
        yield found
    finally:
        _records.pop()


def wait(cause):
    if graphs.capturing():
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing: {Wait(cause, place())}")
    for found in _records:
        found.append(Wait(cause, place()))
    finish_downloads()


def place():
    frame = inspect.currentframe()
    while frame and not frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.removeprefix(PACKAGE)}:{frame.f_lineno}" if frame else "outside fsl_fast"


def delay_download(target):
    """A copy to the host that nobody waited for arrives only with the next wait."""
    _downloads.append((target, target.clone()))
    poison(target)


def finish_downloads():
    with torch.inference_mode():
        while _downloads:
            target, values = _downloads.pop(0)
            target.data.copy_(values)
