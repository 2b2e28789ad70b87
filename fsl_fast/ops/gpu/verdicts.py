"""What a trial found out about a GPU, kept in the cache for as long as the GPU, its driver and the software stay."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

import fsl_fast
from fsl_fast.common.files import atomic, cache_folder, trim
from fsl_fast.ops.gpu import library

CACHED_BYTES = 2**22
# The kernels, their launch code, and the references and trials that judge them.
SOURCE_FOLDERS = ("kernels", "ops")

_answers: dict[tuple[str | None, torch.device, str], str] = {}


def remembered(device: torch.device, question: str, trial: Callable[[], str]) -> str:
    """The answer that `trial` gave to `question` on this kind of GPU. It runs only if there is none yet.

    What it raises is passed on, and nothing is kept. So a trial should let an out-of-memory error through, which tells
    of the moment and not of the GPU.
    """
    key = os.environ.get("FSL_FAST_CACHE"), device, question
    if key not in _answers:
        subject = {**describe(device), "question": question}
        path = _path(subject)
        answer = _read(path, subject) if path else None
        if answer is None:
            answer = trial()
            if path:
                _write(path, subject, answer)
        _answers[key] = answer
    return _answers[key]


def folder() -> Path | None:
    """None where there is no cache: `platformdirs` is missing, or the user has no home."""
    try:
        return cache_folder() / "verdicts"
    except (ImportError, KeyError, OSError, RuntimeError):
        return None


def describe(device: torch.device) -> dict[str, str]:
    """Everything that a verdict depends on, apart from its question."""
    if device.type != "cuda":
        return {"device": device.type, **_software()}
    name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    return {"device": name, "capability": str(capability), "driver": _driver_version(), **_software()}


def _path(subject: dict[str, str]) -> Path | None:
    """A file for each answer, so that processes which write at once lose none and need no lock."""
    place = folder()
    return place / f"{hashlib.sha256(json.dumps(subject).encode()).hexdigest()}.json" if place else None


def _read(path: Path, subject: dict[str, str]) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):  # absent or damaged
        stored = json.loads(path.read_bytes())
        if stored["subject"] == subject and isinstance(stored["answer"], str):
            return stored["answer"]
    return None


def _write(path: Path, subject: dict[str, str], answer: str) -> None:
    with suppress(OSError), atomic(path, sync=False) as partial:  # the next process then runs the trial again
        partial.write_text(json.dumps({"subject": subject, "answer": answer}, indent=1))
    trim(path.parent, CACHED_BYTES)


@functools.cache
def _software() -> dict[str, str]:
    cudnn = triton = None
    with suppress(RuntimeError):  # torch refuses a cuDNN that it was not built for
        cudnn = torch.backends.cudnn.version()
    with suppress(Exception):  # a Triton that is absent or cannot load runs no kernel
        triton = importlib.import_module("triton").__version__
    versions = {"fsl_fast": fsl_fast.__version__, "torch": torch.__version__, "cudnn": cudnn, "triton": triton}
    return {name: str(version) for name, version in versions.items()} | {"kernels": _digest_of_kernels()}


def _digest_of_kernels() -> str:
    package, built = Path(fsl_fast.__file__).parent, library.find()
    files = [path for name in SOURCE_FOLDERS for path in sorted((package / name).rglob("*.py"))]
    digest = hashlib.sha256()
    for path in [*files, Path(built)] if built else files:
        with suppress(OSError):
            digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _driver_version() -> str:
    """torch does not tell it. NVML gives the release, and the driver itself only the newest CUDA that it can run."""
    with suppress(OSError, AttributeError):
        nvml, release = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.create_string_buffer(96)
        if nvml.nvmlInit_v2() == 0:
            failed = nvml.nvmlSystemGetDriverVersion(release, len(release))
            nvml.nvmlShutdown()
            if not failed:
                return release.value.decode()
    version = ctypes.c_int()
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return f"for CUDA {version.value}"
